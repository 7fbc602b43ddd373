/* The CUDA backend of a build that had no toolkit headers. */
#include "jit/backend.h"

static int count(void) {
    tp_set_error(TP_UNAVAILABLE, "cuda: this build has no CUDA support, because cuda.h was not found. "
                                 "Install the CUDA Toolkit 12 or 13, set CUDA_HOME, and run make again");
    return 0;
}

const tp_backend tp_cuda_backend = {.type = "cuda", .count = count};
