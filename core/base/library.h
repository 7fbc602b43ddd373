/* Shared libraries that are opened when first needed. */
#ifndef TP_LIBRARY_H
#define TP_LIBRARY_H

#include "base/base.h"

/* Opens the first of `names` (NULL ends the list) that the loader finds, or that lies among the packages unpacked
 * beside this library. On failure, sets TP_UNAVAILABLE with `advice` on how to get it. */
void *tp_library_open(const char *const *names, const char *advice);
/* Stores the symbol in the function pointer at `target`. */
tp_status tp_library_symbol(void *library, const char *name, void *target);

#endif
