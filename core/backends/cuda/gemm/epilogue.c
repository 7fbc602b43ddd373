/* The start of every epilogue: from the tensor cores' sum to the product's value. */
#include "backends/cuda/gemm/gemm.h"

#include <stdio.h>

bool tp_gemm_has_operand(const tp_gemm_traits *traits, tp_gemm_operand_kind kind) {
    for (int i = 0; i < traits->count; i++)
        if (traits->operands[i].kind == kind) return true;
    return false;
}

int tp_gemm_add_operand(tp_gemm_traits *traits, tp_gemm_operand operand, int64_t alignment) {
    if (traits->count == TP_GEMM_OPERANDS) return -1;
    if (operand.kind == TP_OPERAND_OUTPUT && traits->grouped & TP_GEMM_SYMMETRIC) operand.kind = TP_OPERAND_MIRRORED;
    if (tp_gemm_is_matrix(operand.kind)) traits->stageable &= alignment % 16 == 0;
    traits->paired &= alignment % (2LL * tp_dtype_size(operand.dtype)) == 0;
    traits->operands[traits->count] = operand;
    return traits->count++;
}

static const tp_array *scale_of(const tp_cuda_product *product, int i) {
    return (const tp_array *[TP_GEMM_SCALES]){product->a_scale, product->b_scale, product->factors}[i];
}

static int parts_of(const tp_epilogue *fused) { return fused ? fused->parts : 1; }
static bool is_stored(const tp_epilogue *fused) { return !fused || fused->keeps; }

/* Where a part of the result, or of the bias, starts in its row. */
static int64_t part_bytes(const tp_cuda_product *product, const tp_array *x, int part, int parts) {
    return product->out->shape[2] / parts * part * tp_dtype_size(x->dtype);
}

static void add_part(tp_gemm_epilogue *epilogue, const tp_cuda_product *product, int part, bool stored) {
    const tp_array *out = product->out, *bias = product->bias;
    if (bias) {
        int64_t alignment = bias->alignment | part_bytes(product, bias, part, epilogue->traits.parts);
        int operand = tp_gemm_add_operand(&epilogue->traits, (tp_gemm_operand){TP_OPERAND_VECTOR, .dtype = bias->dtype},
                                          alignment);
        const char *dtype = tp_dtype_name(bias->dtype);
        tp_print(&epilogue->apply, "        product%d += tp_decode_%s(operand%d[i]);\n", part, dtype, operand);
        if (epilogue->traits.swap)
            tp_print(&epilogue->apply, "        product1 += tp_decode_%s(operand%d.swapped(at, i));\n", dtype, operand);
    }
    if (stored) {
        int64_t alignment = out->alignment | out->strides[1] * tp_dtype_size(out->dtype) |
                            part_bytes(product, out, part, epilogue->traits.parts);
        int operand = tp_gemm_add_operand(&epilogue->traits, (tp_gemm_operand){TP_OPERAND_OUTPUT, .dtype = out->dtype},
                                          alignment);
        tp_print(&epilogue->apply, "        operand%d.set(i, product%d);\n", operand, part);
    }
}

tp_gemm_epilogue tp_gemm_epilogue_begin(const tp_cuda_product *product, const tp_epilogue *fused) {
    tp_gemm_traits traits = {.parts = parts_of(fused),
                             .swap = fused ? (int)fused->swap : 0,
                             .passes = fused ? fused->kernel->phases + 1 : 1,
                             .grouped = product->grouped,
                             .b_block_rows = product->b_block_rows,
                             .may_narrow = fused && !product->bias && tp_dtype_size(product->out->dtype) == 2,
                             .stageable = true,
                             .paired = product->out->shape[2] / parts_of(fused) % 2 == 0};
    for (int i = 0; i < TP_GEMM_SCALES && !traits.b_block_rows; i++) traits.scales |= !!scale_of(product, i) << i;
    tp_gemm_epilogue epilogue = {.traits = traits};
    snprintf(epilogue.name, sizeof epilogue.name, "%s%s", traits.parts > 1 ? "_gated" : "",
             product->bias ? "_bias" : "");
    for (int part = 0; part < traits.parts; part++) add_part(&epilogue, product, part, is_stored(fused));
    return epilogue;
}

int tp_gemm_epilogue_args(const tp_cuda_product *product, const tp_epilogue *fused, tp_long *args) {
    for (int i = 0; i < TP_GEMM_SCALES; i++)
        if (scale_of(product, i)) args[TP_GEMM_SCALE_ARG + i] = (intptr_t)scale_of(product, i)->data;
    const tp_array *own[] = {product->bias, is_stored(fused) ? product->out : NULL};
    int count = 0;
    for (int part = 0, parts = parts_of(fused); part < parts; part++) {
        for (int i = 0; i < TP_LENGTH(own); i++) {
            if (!own[i]) continue;
            *args++ = (intptr_t)own[i]->data + part_bytes(product, own[i], part, parts);
            *args++ = product->out->strides[1];
            count++;
        }
    }
    return count;
}

void tp_gemm_epilogue_free(tp_gemm_epilogue *epilogue) {
    free(epilogue->prelude.at);
    free(epilogue->members.at);
    free(epilogue->begin_row.at);
    free(epilogue->apply.at);
}
