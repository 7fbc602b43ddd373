/* The routines for factorisations and solves. */
#include "backends/cuda/libraries/cusolver.h"
#include "backends/cuda/routines.h"

static tp_status prepare(tp_call *call) {
    return call->device == TP_CUDA_OFFLINE || call->device == TP_CPU ? TP_OK : tp_cusolver_prepare(call);
}

const tp_routine *tp_cuda_linalg(tp_linalg_kind kind) {
    static const tp_routine ROUTINES[] = TP_LINALG_ROUTINES(prepare, tp_cusolver_run);
    if (tp_tracing() && (kind == TP_EIGH || kind == TP_SVD))
        return tp_refuse("%s: on a GPU it waits for the device, so it cannot be part of a compiled function; call it "
                         "between the steps",
                         ROUTINES[kind].name);
    return &ROUTINES[kind];
}
