/* NVTX is all in its header: it loads a profiler's library by itself, and needs no driver. */
#include "base/base.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

void tp_range_push(const char *name) { nvtxRangePushA(name); }
void tp_range_pop(void) { nvtxRangePop(); }
void tp_range_mark(const char *name) { nvtxMarkA(name); }
#else
void tp_range_push(const char *name) { (void)name; }
void tp_range_pop(void) {}
void tp_range_mark(const char *name) { (void)name; }
#endif
