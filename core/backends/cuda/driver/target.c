#include "backends/cuda/driver/target.h"

enum { KIB = 1024, RESERVED_SHARED = KIB, REGISTERS_PER_SM = 65536, MOST_BLOCKS = 32, WARP = 32 };

static tp_cuda_target targets[TP_DEVICES_PER_TYPE];

/* The data-centre architectures hold more threads and shared memory than their desktop relatives. */
static bool is_large(int arch) { return arch == 80 || (arch >= 90 && arch < 120); }

tp_status tp_cuda_set_offline_target(int arch) {
    if (arch < 80) return tp_fail(TP_INVALID, "cuda: the compute capability must be 80 (8.0) or more, not %d", arch);
    int shared = KIB * (!is_large(arch) ? 100 : arch == 80 ? 164 : 228);
    int sm_count = !is_large(arch) ? 84 : arch == 80 ? 108 : 132; /* as on an A40, an A100 and an H100 */
    tp_cuda_set_target(TP_CUDA_OFFLINE, (tp_cuda_target){arch, sm_count, shared - RESERVED_SHARED, shared});
    return TP_OK;
}

void tp_cuda_set_target(tp_device device, tp_cuda_target target) { targets[device - TP_CUDA] = target; }

const tp_cuda_target *tp_cuda_target_of(tp_device device) {
    if (device == TP_CUDA_OFFLINE && !targets[device - TP_CUDA].arch) tp_cuda_set_offline_target(90);
    return &targets[device - TP_CUDA];
}

int tp_cuda_estimate_occupancy(const tp_cuda_target *target, int threads, int registers, int shared_bytes) {
    int64_t padded = tp_round_up(tp_max(threads, 1), WARP);
    int64_t by_threads = (is_large(target->arch) ? 2048 : 1536) / padded;
    int64_t by_registers = REGISTERS_PER_SM / (padded * tp_round_up(tp_max(registers, 1), 8));
    int64_t by_shared = target->shared_per_sm / (shared_bytes + RESERVED_SHARED);
    return (int)tp_min(tp_min(by_threads, by_registers), tp_min(by_shared, MOST_BLOCKS));
}
