/* The libraries that move tensors between ranks. */
#ifndef TP_DIST_H
#define TP_DIST_H

#include "jit/backend.h"

typedef struct {
    int collective, argument;
} tp_collective;

typedef struct {
    /* Joins the other ranks, the first time. All ranks call it together. */
    tp_status (*open)(tp_device device);
    /* `buffer` has one dimension. Both may be captured. */
    tp_status (*start)(tp_device device, const tp_collective *request, const tp_array *buffer);
    tp_status (*wait)(tp_device device);
} tp_transport;

extern const tp_transport tp_mpi_transport, tp_nccl_transport;

static inline bool tp_collective_reduces(int collective) {
    return collective == TP_ALL_REDUCE || collective == TP_REDUCE_SCATTER;
}

#endif
