/* libFuzzer: the input is the choices of a GEMM, as saved tuning holds them. They must be refused, or give a design
 * that a Hopper card can launch. */
#include "backends/cuda/gemm/gemm.h"

#include <assert.h>

enum { SHARED_BYTES = 227 * 1024, REGISTERS = 65536, SMALL = 1 };

typedef struct {
    uint8_t flags, a, b, out;
    int32_t tile[3], stages, cluster[3], schedule, epilogue_schedule, tile_scheduler;
} request;

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    request saved = {0};
    memcpy(&saved, data, size < sizeof saved ? size : sizeof saved);
    tp_gemm_config config = {.arch = 90,
                             .a = saved.a,
                             .b = saved.b,
                             .out = saved.out,
                             .stages = saved.stages,
                             .schedule = saved.schedule,
                             .epilogue_schedule = saved.epilogue_schedule,
                             .tile_scheduler = saved.tile_scheduler,
                             .a_column_major = saved.flags & 2,
                             .b_column_major = saved.flags & 4,
                             .fast_accumulation = saved.flags & 8};
    for (int d = 0; d < 3; d++) {
        config.tile[d] = saved.flags & SMALL ? 32 * (saved.tile[d] & 15) : saved.tile[d];
        config.cluster[d] = saved.flags & SMALL ? 1 + (saved.cluster[d] & 7) : saved.cluster[d];
    }
    tp_gemm_epilogue epilogue = {.count = 1, .stageable = saved.flags & 16};
    epilogue.operands[0] = (struct tp_gemm_operand){.kind = TP_OPERAND_OUTPUT, .dtype = config.out};
    tp_gemm_design design;
    tp_status status = tp_gemm_design_make(&config, &epilogue, &design);
    assert(!status || status == TP_INVALID);
    if (status) return 0;
    assert(design.config.stages >= 2 && design.shared_bytes > 0 && design.shared_bytes <= SHARED_BYTES);
    assert(design.threads <= 1024 && tp_gemm_cluster_size(&design.config) <= 8);
    assert(128 * (design.producer_registers + design.groups * design.consumer_registers) <= REGISTERS);
    return 0;
}
