/* Packs buffers with known lives into one arena. */
#ifndef TP_PACKING_H
#define TP_PACKING_H

#include "compiler/passes.h"

typedef struct {
    int64_t bytes, offset;
    int first, last;  /* the steps that need it */
    int64_t headroom; /* the bytes at the end of the arena that it must stay out of */
} tp_tenant;

/* Sets each offset so that tenants that share a step do not overlap, and gives the arena's size. */
tp_status tp_pack_tenants(tp_tenant *tenants, int count, int64_t *arena_bytes);

#endif
