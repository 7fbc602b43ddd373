/* Plain products: by the chosen kernel for `matmul`, or by a given config for tp_gemm_matmul. */
#include "gemm/product.h"

#include "gemm/gemm.h"
#include "ops/ops.h"

/* ---- Routines ---- */

static tp_status prepare_config(tp_call *call, const tp_cuda_product *product, const tp_gemm_config *config) {
    tp_gemm_epilogue epilogue = tp_gemm_epilogue_begin(product, true);
    tp_gemm_design design;
    tp_status status = tp_gemm_design_make(config, &epilogue, &design);
    if (!status) status = tp_gemm_kernel_prepare(call, tp_gemm_function_for(call->device, &design, &epilogue), product);
    tp_gemm_epilogue_free(&epilogue);
    return status;
}

tp_status tp_gemm_product_prepare(tp_call *call, const tp_cuda_product *product) {
    if (call->epilogue) return tp_gemm_kernel_prepare(call, call->epilogue->function, product);
    tp_gemm_config config;
    bool ours = false;
    if (call->device != TP_CUDA_OFFLINE && tp_gemm_can_read(call->device, product))
        TP_TRY(tp_gemm_choose_plain(call, product, &config, &ours));
    return ours ? prepare_config(call, product, &config) : tp_cuda_product_prepare(call, product);
}

tp_status tp_gemm_product_run(const tp_call *call, const tp_cuda_product *product) {
    if (!tp_gemm_is_kernel(call->plan)) return tp_cuda_product_run(call, product);
    tp_gemm_arguments arguments = {0};
    int ports = tp_gemm_epilogue_words(product, !call->epilogue || call->epilogue->keeps, arguments.words);
    if (call->epilogue) tp_gemm_fused_words(call->epilogue, ports, arguments.words);
    return tp_gemm_kernel_run(call, product, &arguments);
}

static tp_cuda_product product_of(const tp_call *call, bool tf32) {
    const tp_array *bias = call->input_count > 2 ? &call->inputs[2] : NULL;
    return (tp_cuda_product){
        .a = call->inputs, .b = call->inputs + 1, .out = call->outputs, .bias = bias, .tf32 = tf32};
}

static tp_cuda_product tuned_product(const tp_call *call) {
    return product_of(call, ((const tp_matmul_settings *)call->settings)->tf32);
}

static tp_status prepare_tuned(tp_call *call) {
    tp_cuda_product product = tuned_product(call);
    return tp_gemm_product_prepare(call, &product);
}

static tp_status run_tuned(const tp_call *call) {
    tp_cuda_product product = tuned_product(call);
    return tp_gemm_product_run(call, &product);
}

static tp_status take_tuned(tp_call *call) {
    tp_cuda_product product = tuned_product(call);
    return tp_gemm_product_take(call, &product);
}

const tp_routine tp_gemm_tuned_matmul = {"matmul", prepare_tuned, .run = run_tuned, .take = take_tuned};

/* The settings of the other two routines are a config. */
_Static_assert(sizeof(tp_gemm_config) <= TP_SETTINGS_BYTES, "a config must fit a call's settings");

static tp_cuda_product given_product(const tp_call *call) {
    tp_cuda_product product = product_of(call, false);
    product.fast_accumulation = ((const tp_gemm_config *)call->settings)->fast_accumulation;
    return product;
}

static tp_status prepare_given(tp_call *call) {
    tp_cuda_product product = given_product(call);
    if (!tp_gemm_can_read(call->device, &product))
        return tp_fail(TP_INVALID, "gemm.matmul: needs sizes below 2^30, and operands aligned to 16 bytes");
    return prepare_config(call, &product, call->settings);
}

static tp_status prepare_library(tp_call *call) {
    tp_cuda_product product = given_product(call);
    return tp_cuda_product_prepare(call, &product);
}

static tp_status run_given(const tp_call *call) {
    tp_cuda_product product = given_product(call);
    return tp_gemm_product_run(call, &product);
}

static const tp_routine given_matmul = {"gemm", prepare_given, .run = run_given};
static const tp_routine library_matmul = {"cublaslt", prepare_library, .run = run_given};

/* ---- The op ---- */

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
    tp_call_request request = {library ? &library_matmul : &given_matmul, bias ? 3 : 2, 1, inputs, &y, config,
                               .settings_bytes = sizeof *config};
    return y && !tp_emit_call(&request) ? tp_view(tp_contiguous(y), 2, shape + 1) : NULL;
}
