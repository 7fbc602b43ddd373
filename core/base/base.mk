# The core's calls of these go through heap.c, which can count them and fail them.
HEAP_CALLS := malloc calloc realloc aligned_alloc posix_memalign strdup strndup free
LIBS += $(HEAP_CALLS:%=-Wl,--wrap=%)
