# The core's calls of these go through heap.c, which can count them and fail them.
HEAP_CALLS := malloc calloc realloc aligned_alloc posix_memalign strdup strndup free
LIBS += $(HEAP_CALLS:%=-Wl,--wrap=%)

# The pool's threads run this library's code until the process ends, so it must never be unloaded.
LIBS += -Wl,-z,nodelete

# xxHash is inlined from its header, so nothing is linked.
PACKAGES += libxxhash-dev

PACKAGES += libutf8proc2 libutf8proc-dev
LIBS += -lutf8proc
