/* Stands for cuda/nccl.c in a build without CUDA. */
#include "dist/dist.h"

static tp_status refuse(tp_device device) {
    return tp_fail(TP_UNAVAILABLE, "collectives on %s need a build with CUDA", tp_device_name(device));
}

const tp_transport tp_nccl_transport = {refuse, NULL, NULL};
