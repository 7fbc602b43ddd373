/* Tracing CPU tensors as a GPU would have them traced, to explain a function for a GPU that is not there. */
#include "base/base.h"

static bool imitating;

void tp_imitate_gpu(bool on) { imitating = on; }

tp_device tp_imitated(tp_device device) {
    return imitating && device == TP_CPU && tp_tracing() ? TP_CUDA_OFFLINE : device;
}
