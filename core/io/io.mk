# libcurl is opened at the first download. Debian keeps its header in the architecture's own folder.
PACKAGES += libcurl4-openssl-dev
TP_CFLAGS += -isystem $(DEPS)/usr/include/$(shell $(CC) -print-multiarch)
