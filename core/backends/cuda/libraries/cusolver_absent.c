/* Factorisations in a build that had no cuSOLVER headers. */
#include "backends/cuda/libraries/cusolver.h"

tp_status tp_cusolver_run(const tp_call *call) {
    return tp_fail(TP_UNAVAILABLE,
                   "%s: this build has no cuSOLVER support, because cusolverDn.h was not found. Install cuSOLVER and "
                   "cuBLAS with their headers, and run make again",
                   call->routine->name);
}

tp_status tp_cusolver_prepare(tp_call *call) { return tp_cusolver_run(call); }
