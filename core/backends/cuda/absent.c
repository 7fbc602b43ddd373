/* The CUDA backend of a build that had no toolkit headers. It can still compile for TP_CUDA_OFFLINE. */
#include "backends/cuda/driver/toolkit.h"
#include "backends/cuda/routines.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

/* NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter) */
tp_status tp_cublas_version(int version[3]) { return tp_cuda_ready(TP_CUDA); }
tp_status tp_cuda_product_prepare(tp_call *call, const tp_cuda_product *product) { return TP_OK; }
tp_status tp_cuda_product_run(const tp_call *call, const tp_cuda_product *product) { return tp_cuda_ready(TP_CUDA); }
/* NOLINTEND(misc-unused-parameters, readability-non-const-parameter) */

static int count(void) { return tp_cuda_ready(TP_CUDA), 0; }

static const tp_backend BACKEND = {.api = {.type = "cuda", .count = count}, TP_CUDA_COMPILING};

TP_ON_LOAD static void install(void) { tp_register_backend(TP_CUDA, &BACKEND); }
