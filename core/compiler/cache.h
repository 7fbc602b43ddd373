/* What compiling needs on any backend: whole sources, the disk cache, and threads. */
#ifndef TP_CACHE_H
#define TP_CACHE_H

#include "base/base.h"

/* `source` with each line `#include "x.h"` that names a file of kernels/ replaced by that file, once each. Compilers
 * still report the original files and lines. The caller frees it; NULL on failure. */
char *tp_source_expand(const char *source);
/* Fails with the compiler's log and the source, its lines numbered. */
tp_status tp_source_rejected(const char *compiler, const char *name, const char *log, const char *source);

/* Calls task(context, i) for each i below `count` on all threads, and reports the first failure. It opens the disk
 * cache first. */
tp_status tp_compile_each(int count, tp_status (*task)(void *context, int index), void *context);

/* Whether tp_rehearse is on. */
bool tp_cross_compiling(void);

/* ---- The disk cache. An entry is its contents, then a checksum of them and of its key. ---- */

/* Finds or makes the folder, and refuses one that others can write to. The rest may then be called on any thread. */
tp_status tp_cache_open(void);
/* The contents, followed by a zero byte, for the caller to free. NULL if the entry is absent or damaged. */
char *tp_cache_load(tp_hash key, size_t *bytes);
/* False, with one warning per process, if the entry could not be written. */
bool tp_cache_store(tp_hash key, const void *contents, size_t bytes);
/* Writes the entry's path into `path`, which holds PATH_MAX bytes. */
void tp_cache_path(tp_hash key, char *path);

/* A whole file, followed by a zero byte, for the caller to free. NULL if it cannot be read or others could change it.
 */
char *tp_private_file_read(const char *path, size_t *bytes);

#endif
