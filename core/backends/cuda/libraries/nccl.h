/* Collectives between GPUs. */
#ifndef TP_NCCL_H
#define TP_NCCL_H

#include "ir/backend.h"

extern const tp_transport tp_nccl_transport;

#endif
