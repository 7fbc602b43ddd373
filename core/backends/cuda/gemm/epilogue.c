/* The start of every epilogue: from the tensor cores' sum to the product's value. */
#include "backends/cuda/gemm/gemm.h"

#include <stdio.h>

int tp_gemm_add_operand(tp_gemm_epilogue *epilogue, tp_gemm_operand_kind kind, tp_dtype dtype, int64_t alignment) {
    if (epilogue->count == TP_GEMM_OPERANDS) return -1;
    if (kind == TP_OPERAND_INPUT || kind == TP_OPERAND_OUTPUT) epilogue->stageable &= alignment % 16 == 0;
    epilogue->paired &= alignment % (2LL * tp_dtype_size(dtype)) == 0;
    epilogue->operands[epilogue->count] = (struct tp_gemm_operand){kind, dtype};
    return epilogue->count++;
}

static const tp_array *scale_of(const tp_cuda_product *product, int i) {
    return (const tp_array *[TP_GEMM_SCALES]){product->a_scale, product->b_scale, product->factors}[i];
}

tp_gemm_epilogue tp_gemm_epilogue_begin(const tp_cuda_product *product, bool keeps) {
    const tp_array *out = product->out, *bias = product->bias;
    tp_gemm_epilogue epilogue = {.stageable = true, .paired = out->shape[2] % 2 == 0};
    epilogue.block_scaled = product->a_block_rows;
    if (!epilogue.block_scaled && (product->a_scale || product->b_scale || product->factors)) {
        tp_print(&epilogue.members, "    float scale;\n");
        tp_print(&epilogue.prepare, "        scale = 1;\n");
        for (int i = 0; i < TP_GEMM_SCALES; i++)
            if (scale_of(product, i))
                tp_print(&epilogue.prepare, "        scale *= __ldg((float *)args[%d]);\n", TP_GEMM_SCALE_ARG + i);
        tp_print(&epilogue.apply, "        product *= scale;\n");
    }
    if (bias) {
        int operand = tp_gemm_add_operand(&epilogue, TP_OPERAND_VECTOR, bias->dtype, bias->alignment);
        tp_print(&epilogue.apply, "        product += tp_decode_%s(operand%d[i]);\n", tp_dtype_name(bias->dtype),
                 operand);
        snprintf(epilogue.name, sizeof epilogue.name, "_bias");
    }
    if (keeps) {
        int64_t alignment = out->alignment | out->strides[1] * tp_dtype_size(out->dtype);
        int operand = tp_gemm_add_operand(&epilogue, TP_OPERAND_OUTPUT, out->dtype, alignment);
        tp_print(&epilogue.apply, "        operand%d.set(i, product);\n", operand);
    }
    return epilogue;
}

int tp_gemm_epilogue_args(const tp_cuda_product *product, bool keeps, tp_long *args) {
    for (int i = 0; i < TP_GEMM_SCALES; i++)
        if (scale_of(product, i)) args[TP_GEMM_SCALE_ARG + i] = (intptr_t)scale_of(product, i)->data;
    if (product->bias) {
        args[0] = (intptr_t)product->bias->data;
        args += 2;
    }
    if (keeps) {
        args[0] = (intptr_t)product->out->data;
        args[1] = product->out->strides[1];
    }
    return (product->bias != NULL) + keeps;
}

void tp_gemm_epilogue_free(tp_gemm_epilogue *epilogue) {
    free(epilogue->prelude.at);
    free(epilogue->members.at);
    free(epilogue->prepare.at);
    free(epilogue->apply.at);
}
