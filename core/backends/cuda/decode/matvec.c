/* Products of a few rows with a large matrix, as in generation: kernels/decode/matvec.cu. */
#include "backends/cuda/decode/decode.h"

/* cuBLASLt is faster with more rows, and it splits k where the columns are too few to fill the device. */
enum { MOST_ROWS = 4, FEWEST_COLUMNS = 256, MOST_K_PER_COLUMN = 16, MOST_WARPS = 16, VECTOR = 8 };

static bool has_aligned_rows(const tp_array *x, int rows, int depth) {
    return x->alignment >= 16 && x->strides[depth] == 1 && (x->shape[rows] == 1 || x->strides[rows] % VECTOR == 0);
}

bool tp_matvec_suits(tp_device device, const tp_cuda_product *product) {
    const tp_array *a = product->a, *b = product->b, *out = product->out;
    int64_t m = out->shape[1], n = out->shape[2], k = a->shape[2];
    if (device == TP_CPU) return false; /* such a trace can be explained */
    if (m > MOST_ROWS || tp_cuda_target_of(device)->arch != 90) return false;
    return !product->factors && tp_dtype_size(a->dtype) == 2 && out->dtype == a->dtype && out->shape[0] == 1 &&
           n >= FEWEST_COLUMNS && n < 1 << 26 && k <= MOST_K_PER_COLUMN * n && k % VECTOR == 0 &&
           has_aligned_rows(a, 1, 2) && has_aligned_rows(b, 2, 1);
}

tp_status tp_matvec_prepare(tp_call *call, const tp_cuda_product *product) {
    int64_t k = product->a->shape[2], chunks = tp_ceil_div(k, TP_MATVEC_CHUNK);
    int warps = (int)tp_ceil_div(chunks, tp_ceil_div(chunks, MOST_WARPS));
    bool ragged = k % ((int64_t)warps * TP_MATVEC_CHUNK);
    const char *source = tp_brief("%sconstexpr int WARPS = %d, ROWS = %d, RAGGED = %d;\n#include \"decode/matvec.cu\"",
                                  tp_decode_element(product->a->dtype), warps, (int)product->a->shape[1], ragged);
    call->plan = tp_decode_builtin(call->device, source, "matvec", 32 * warps);
    return call->plan ? TP_OK : tp_failure();
}

tp_status tp_matvec_run(const tp_call *call, const tp_cuda_product *product) {
    const tp_array *a = product->a, *b = product->b;
    tp_matvec_arguments arguments = {.x = (void *)a->data,
                                     .matrix = (void *)b->data,
                                     .bias = product->bias ? (void *)product->bias->data : NULL,
                                     .result = (void *)product->out->data,
                                     .x_stride = a->strides[1],
                                     .matrix_stride = b->strides[2],
                                     .n = (int)b->shape[2],
                                     .k = (int)a->shape[2],
                                     .constant = b->constant};
    return TP_DECODE_LAUNCH(call, call->plan, tp_ceil_div(arguments.n, TP_MATVEC_ROWS), arguments);
}
