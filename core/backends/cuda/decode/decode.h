/* decode/ has the routines of generation, whose kernels (kernels/decode/) read much and compute little. Their sources
 * depend on no length. It may use driver/ and libraries/. This header needs no toolkit. */
#ifndef TP_CUDA_DECODE_H
#define TP_CUDA_DECODE_H

#include "backends/cuda/driver/code.h"
#include "backends/cuda/libraries/cublaslt.h"
#include "dtypes.h"

#include "decode/arguments.h"

/* The entries of the backend's table. */
extern const tp_routine tp_cuda_store_rows, tp_cuda_decode_attention;

/* A product of a few rows with a large matrix: whether it is one, and the two halves of its routine. */
bool tp_matvec_suits(tp_device device, const tp_cuda_product *product);
tp_status tp_matvec_prepare(tp_call *call, const tp_cuda_product *product);
tp_status tp_matvec_run(const tp_call *call, const tp_cuda_product *product);

/* ---- What they share ---- */

/* tp_cuda_builtin for a kernel that overlaps. */
static inline tp_module *tp_decode_builtin(tp_device device, const char *source, const char *name, int threads) {
    tp_module *module = (tp_module *)tp_cuda_builtin(device, source, name, threads);
    if (module) module->overlaps = true;
    return module;
}

/* The definitions of TP_ELEMENT, TP_ENCODE and TP_DECODE for a 16-bit dtype. */
static inline const char *tp_decode_element(tp_dtype dtype) {
    return tp_brief("#define TP_ELEMENT \"%s\"\n#define TP_ENCODE tp_encode_%s\n#define TP_DECODE tp_decode_%s\n",
                    dtype == TP_BFLOAT16 ? "bf16" : "f16", tp_dtype_name(dtype), tp_dtype_name(dtype));
}

static inline tp_rows tp_rows_of(const tp_array *x) {
    int64_t size = tp_dtype_size(x->dtype);
    return (tp_rows){x->data, x->strides[0] * size, x->strides[1] * size, x->strides[2] * size};
}

#define TP_DECODE_LAUNCH(call, module, blocks, arguments)                                                              \
    tp_cuda_launch_module((call)->device, module, blocks, (const int64_t *)&(arguments),                               \
                          sizeof(arguments) / sizeof(int64_t))

#endif
