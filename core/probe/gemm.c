/* The core of tp.gemm: multiplies with a given config, and times several configs against each other. */
#include "backends/cuda/driver/target.h"
#include "backends/cuda/gemm/product.h"
#include "backends/cuda/libraries/tune.h"
#include "ops/ops.h"

/* The strides of a (1, rows, columns) matrix whose rows or columns are padded to multiples of 16 bytes. */
static tp_layout padded(tp_layout layout, bool column_major) {
    int fine = column_major ? 1 : 2;
    layout.offset = 0;
    layout.strides[fine] = 1;
    layout.strides[3 - fine] = tp_round_up(layout.shape[fine], 16 / tp_dtype_size(layout.dtype));
    layout.strides[0] = layout.strides[3 - fine] * layout.shape[3 - fine];
    return layout;
}

/* A view with that layout of a new result. */
static tp_tensor *padded_result(const tp_layout *layout) {
    tp_layout flat;
    if (tp_layout_make(&flat, 1, layout->strides, layout->dtype, layout->device)) return NULL;
    tp_tensor *whole = tp_result(&flat);
    return whole ? tp_alias(whole, layout) : NULL;
}

static tp_tensor *as_operand(tp_tensor *matrix, bool column_major) {
    tp_tensor *x = tp_unsqueeze(tp_detach(matrix), 0);
    if (!x) return NULL;
    const tp_layout *layout = &x->layout;
    int64_t size = tp_dtype_size(layout->stored), fine = column_major ? 1 : 2, stride = layout->strides[3 - fine];
    if (layout->stored == layout->dtype && layout->strides[fine] == 1 && stride >= layout->shape[fine] &&
        ((intptr_t)x->storage->data | layout->offset * size | stride * size) % 16 == 0)
        return x;
    tp_layout wanted = padded(tp_layout_dense(layout, layout->dtype), column_major);
    tp_tensor *copy = padded_result(&wanted);
    return copy && !tp_write(copy, x, false) ? copy : NULL;
}

static tp_status check_tensors(tp_tensor *a, tp_tensor *b, tp_tensor *bias, const tp_gemm_config *config) {
    const char *op = "gemm.matmul";
    if (!tp_given(op, a) || !tp_given(op, b) || !tp_same_device(op, a, b)) return tp_failure();
    if (bias && (!tp_given(op, bias) || !tp_same_device(op, a, bias))) return tp_failure();
    if (a->layout.rank != 2 || b->layout.rank != 2 || a->layout.shape[1] != b->layout.shape[0])
        return tp_fail(TP_INVALID, "%s: needs (m, k) and (k, n), got %s and %s", op, TP_SHAPE_TEXT(a),
                       TP_SHAPE_TEXT(b));
    if (bias && (bias->layout.rank != 1 || bias->layout.shape[0] != b->layout.shape[1]))
        return tp_fail(TP_INVALID, "%s: bias %s does not fit b %s", op, TP_SHAPE_TEXT(bias), TP_SHAPE_TEXT(b));
    if (a->layout.dtype != config->a || b->layout.dtype != config->b)
        return tp_fail(TP_INVALID, "%s: the config is for %s and %s, and the operands are %s and %s", op,
                       tp_dtype_name(config->a), tp_dtype_name(config->b), tp_dtype_name(a->layout.dtype),
                       tp_dtype_name(b->layout.dtype));
    if (tp_mode.grad && (tp_requires_grad(a) || tp_requires_grad(b) || (bias && tp_requires_grad(bias))))
        return tp_fail(TP_INVALID, "%s: has no gradient; call it under tp.no_grad, or tune and use matmul", op);
    tp_device device = a->layout.device;
    if (device < TP_CUDA) return tp_fail(TP_INVALID, "%s: runs on a GPU, and the operands are on the cpu", op);
    if (tp_cuda_target_of(device)->arch == config->arch) return TP_OK;
    return tp_fail(TP_INVALID, "%s: the config is for a device of %d, and %s is of %d", op, config->arch,
                   tp_device_name(device), tp_cuda_target_of(device)->arch);
}

tp_tensor *tp_gemm_matmul(tp_tensor *a, tp_tensor *b, tp_tensor *bias, const tp_gemm_config *config, bool library) {
    if (!library && tp_gemm_builds(config)) return tp_refuse("gemm.matmul: %s", tp_last_error());
    if (check_tensors(a, b, bias, config)) return NULL;
    tp_layout layout;
    int64_t shape[] = {1, a->layout.shape[0], b->layout.shape[1]};
    if (tp_layout_make(&layout, 3, shape, config->out, a->layout.device)) return NULL;
    tp_tensor *added = bias ? tp_contiguous(tp_cast(tp_detach(bias), config->out)) : NULL, *y = NULL;
    if (bias && !added) return NULL;
    if (!tp_numel(a) || !tp_numel(b)) {
        y = tp_full_like(&layout, 0, layout.dtype);
        return tp_view(added ? tp_binary(add, y, added) : y, 2, shape + 1);
    }
    if (!library && config->epilogue_schedule == TP_GEMM_EPILOGUE_TMA) layout = padded(layout, false);
    tp_tensor *inputs[] = {as_operand(a, config->a_column_major), as_operand(b, config->b_column_major), added};
    y = inputs[0] && inputs[1] ? padded_result(&layout) : NULL;
    tp_call_request request = {library ? &tp_gemm_with_cublaslt : &tp_gemm_with_config,
                               bias ? 3 : 2,
                               1,
                               inputs,
                               &y,
                               config,
                               .settings_bytes = sizeof *config};
    return y && !tp_emit_call(&request) ? tp_view(tp_contiguous(y), 2, shape + 1) : NULL;
}

typedef struct {
    tp_tensor *a, *b, *bias;
    const tp_gemm_config *configs;
} Trial;

static tp_status try_config(void *context, int index) {
    const Trial *trial = context;
    size_t scope = tp_scope_begin();
    tp_status status = tp_made(tp_gemm_matmul(trial->a, trial->b, trial->bias, &trial->configs[index], index == 0));
    tp_scope_end(scope);
    return status;
}

tp_status tp_gemm_race(tp_tensor *a, tp_tensor *b, tp_tensor *bias, int count, const tp_gemm_config *configs,
                       double seconds, tp_gemm_timing *ranking) {
    if (count < 1 || !(seconds > 0)) return tp_fail(TP_INVALID, "gemm.tune: needs a config and a positive time");
    TP_TRY(check_tensors(a, b, bias, configs));
    Trial trial = {a, b, bias, configs};
    return tp_cuda_run_race(&(tp_cuda_race){a->layout.device, count, seconds, try_config, &trial}, ranking);
}
