/* What fused.c and fused_source.c share: how a generated kernel's instructions run in an epilogue. */
#ifndef TP_GEMM_FUSED_H
#define TP_GEMM_FUSED_H

#include "backends/cuda/gemm/gemm.h"

/* How an instruction reaches memory: through an operand of some kind, or as one of these. What does not change along a
 * row is HELD: each lane reads it for its own rows, by any map, and works on it while the product runs. */
enum { UNFIT = -1, PRODUCT = -2, HELD = -3, POSITION = -4, COMPUTED = -5 };
int tp_gemm_route(const tp_epilogue *fused, const tp_instruction *x);

/* A row's reduction that the kernel itself reads. */
static inline bool is_statistic(const tp_instruction *x) { return x->kind == TP_DO_REDUCE && !tp_is_side_output(x); }

static inline bool is_held(const tp_instruction *x) {
    return (x->kind < TP_DO_REDUCE || is_statistic(x)) && x->kind != TP_DO_CONSTANT && !(x->level & TP_BY_COL);
}

/* Which of the kernel's loads of the product the instruction is, or -1. */
static inline int part_loaded(const tp_epilogue *fused, const tp_instruction *x) {
    for (int part = 0; part < tp_epilogue_loads(fused); part++)
        if (x->access == fused->accesses[part]) return part;
    return -1;
}

/* Adds the kernel's text to the epilogue, whose operands from `first_operand` on are the kernel's. */
tp_status tp_gemm_print_fused(tp_gemm_epilogue *epilogue, const tp_epilogue *fused, int first_operand);

#endif
