/* What attention's three passes share: a persistent block of two consumer warpgroups and one producer warp.
 *
 * A job is 128 rows of one head. The block keeps those rows' operands in shared memory, 64 rows for each consumer, and
 * streams the columns' operands past them, STEP columns at a time and leaving out the empty tiles:
 *
 *     pass               rows     kept   streamed  results
 *     forward            queries  Q      K, V      O
 *     queries' gradient  queries  Q, dO  K, V      dQ
 *     keys' gradient     keys     K, V   Q, dO     dK, dV     (BY_KEYS; it streams each query head of the group)
 *
 * The producer alone decides what comes next, and posts a Job with the kept operands and a Step with the first streamed
 * one, so both sides always count the same steps. No result depends on which block took its job.
 *
 * An operand lies in panels of 64 columns, in swizzled rows of 128 bytes. The first of a pair is QK_SIZE wide and the
 * second V_SIZE; the TMA pads narrower heads with zeros. Shared memory: the kept operands, the stages, two slots a warp
 * for results on their way out, and the Mailbox. */
#include "attention/positions.h"
#include "tile/barrier.h"
#include "tile/tma.h"
#include "tile/wgmma.h"

constexpr int WARPS = 8, ROW_BYTES = 128, SLOT_BYTES = 16 * ROW_BYTES;
constexpr int KEPT_BYTES = 2 * TILE * (QK_SIZE + (FORWARD ? 0 : V_SIZE)), STAGE_BYTES = 2 * STEP * (QK_SIZE + V_SIZE);
constexpr int SLOTS_AT = KEPT_BYTES + STAGES * STAGE_BYTES, MAILBOX_AT = SLOTS_AT + 2 * WARPS * SLOT_BYTES;
constexpr float LOG2_E = 1.44269504F, LN_2 = 0.69314718F;

struct Job {
    int batch, head, first; /* of the rows */
    int steps;              /* negative: there are no more jobs */
};

struct Step {
    int head, first; /* the query head, and the first column */
    int kind;
};

/* The barriers of one operand's place in shared memory. */
struct Channel {
    tp_ulong full, empty;
};

struct Mailbox {
    float lse[STAGES][BY_KEYS ? STEP : 4], delta[STAGES][BY_KEYS ? STEP : 4]; /* of the columns */
    Channel kept, streamed[STAGES][2];
    Job job;
    Step steps[STAGES];
};
static_assert(MAILBOX_AT + sizeof(Mailbox) <= SHARED_BYTES, "the launch gives too little shared memory");

extern __shared__ __align__(1024) char shared[];

TP_INLINE unsigned address_of(const void *x) { return (unsigned)__cvta_generic_to_shared(x); }
TP_INLINE Mailbox &mailbox() { return *(Mailbox *)(shared + MAILBOX_AT); }
TP_INLINE unsigned kept_at(int operand) { return address_of(shared) + operand * 2 * TILE * QK_SIZE; }
TP_INLINE unsigned streamed_at(int stage, int operand) {
    return address_of(shared) + KEPT_BYTES + stage * STAGE_BYTES + operand * 2 * STEP * QK_SIZE;
}

/* The same value in every lane, which the compiler then knows. */
TP_INLINE int uniform(int x) { return __shfl_sync(~0U, x, 0); }

/* A row's log-sum-exp as backward subtracts it: to base 2, and such that a row with no keys gets weights of 0. */
TP_INLINE float binary_lse(float lse) { return lse == -TP_INFINITY ? TP_INFINITY : lse * LOG2_E; }

TP_INLINE tp_long row_index(const tp_attention_sizes &sizes, int batch, int head, int query) {
    return (tp_long)(batch * sizes.heads + head) * sizes.queries + query;
}

/* ---- The producer ---- */

/* Each block draws until it gets a number past the jobs, and the last draw wraps this to 0 for the next launch. */
__device__ unsigned jobs_drawn;

/* Within a section of heads, the jobs that are longest under a causal mask go first. */
TP_INLINE bool draw_job(const tp_attention_sizes &sizes, Job &job) {
    unsigned heads = BY_KEYS ? sizes.key_heads : sizes.heads, tiles = tiles_in(BY_KEYS ? sizes.keys : sizes.queries);
    unsigned planes = sizes.batch * heads, jobs = planes * tiles;
    unsigned number = uniform(lane() == 0 ? atomicInc(&jobs_drawn, jobs + gridDim.x - 1) : 0);
    if (number >= jobs) return false;
    unsigned top = number / (sizes.section * tiles) * sizes.section, within = number - top * tiles;
    unsigned height = min(sizes.section, planes - top), plane = top + within % height, rank = within / height;
    job = {int(plane / heads), int(plane % heads), int(BY_KEYS ? rank : tiles - 1 - rank) * TILE, 0};
    return true;
}

/* Calls visit(query head, first, kind) for each 32 of a job's tiles, with the kind of tile `first + lane()`. */
template <class Visit> TP_INLINE void each_32_tiles(const tp_attention_arguments &arguments, Job job, Visit visit) {
    tp_attention_sizes sizes = sizes_of(arguments);
    int group = BY_KEYS ? sizes.heads / sizes.key_heads : 1, count = tiles_in(BY_KEYS ? sizes.queries : sizes.keys);
#pragma unroll 1
    for (int head = job.head * group; head < (job.head + 1) * group; head++) {
#pragma unroll 1
        for (int first = 0; first < count; first += 32) {
            int row = job.first / TILE, column = first + lane(), kind = EMPTY;
            if (column < count)
                kind = kind_of(arguments, job.batch, head, BY_KEYS ? column : row, BY_KEYS ? row : column);
            visit(head, first, kind);
        }
    }
}

template <int ROWS, int SIZE>
TP_INLINE void load_rows(unsigned to, const tp_tensor_map &map, int batch, int head, int first, Channel &channel) {
#pragma unroll
    for (int x = 0; x < SIZE; x += 64)
        box_load(to + x / 64 * ROWS * ROW_BYTES, map, x, first, head, batch, address_of(&channel.full));
}

TP_INLINE void post_job(const tp_attention_arguments &arguments, Job job, unsigned parity) {
    Channel &channel = mailbox().kept;
    barrier_wait(address_of(&channel.empty), parity ^ 1);
    __syncwarp();
    if (!elected()) return;
    mailbox().job = job;
    if (job.steps <= 0) return barrier_arrive(address_of(&channel.full));
    barrier_expect(address_of(&channel.full), KEPT_BYTES);
    load_rows<TILE, QK_SIZE>(kept_at(0), arguments.kept[0], job.batch, job.head, job.first, channel);
    if (!FORWARD) load_rows<TILE, V_SIZE>(kept_at(1), arguments.kept[1], job.batch, job.head, job.first, channel);
}

TP_INLINE void post_step(const tp_attention_arguments &arguments, int batch, Step step, RingCursor<STAGES> cursor) {
    tp_attention_sizes sizes = sizes_of(arguments);
    Channel *channels = mailbox().streamed[cursor.stage];
    float lse[STEP / 32], delta[STEP / 32];
#pragma unroll
    for (int i = 0; BY_KEYS && i < STEP / 32; i++) {
        tp_long row = row_index(sizes, batch, step.head, min(step.first + 32 * i + lane(), sizes.queries - 1));
        lse[i] = __ldg(arguments.lse + row), delta[i] = __ldg(arguments.delta + row);
    }
    int head = BY_KEYS ? step.head : step.head / (sizes.heads / sizes.key_heads);
    barrier_wait(address_of(&channels[0].empty), cursor.parity ^ 1);
#pragma unroll
    for (int i = 0; BY_KEYS && i < STEP / 32; i++) {
        mailbox().lse[cursor.stage][32 * i + lane()] = binary_lse(lse[i]);
        mailbox().delta[cursor.stage][32 * i + lane()] = delta[i];
    }
    __syncwarp();
    if (elected()) {
        mailbox().steps[cursor.stage] = step;
        barrier_expect(address_of(&channels[0].full), 2 * STEP * QK_SIZE);
        load_rows<STEP, QK_SIZE>(streamed_at(cursor.stage, 0), arguments.streamed[0], batch, head, step.first,
                                 channels[0]);
        barrier_wait(address_of(&channels[1].empty), cursor.parity ^ 1);
        barrier_expect(address_of(&channels[1].full), 2 * STEP * V_SIZE);
        load_rows<STEP, V_SIZE>(streamed_at(cursor.stage, 1), arguments.streamed[1], batch, head, step.first,
                                channels[1]);
    }
    __syncwarp();
}

TP_INLINE void produce(const tp_attention_arguments &arguments) {
    RingCursor<STAGES> cursor;
    unsigned parity = 0;
    for (Job job; draw_job(sizes_of(arguments), job); parity ^= 1) {
        each_32_tiles(arguments, job, [&](int, int, int kind) {
            job.steps += __popc(__ballot_sync(~0U, kind != EMPTY)) * (TILE / STEP);
        });
        post_job(arguments, job, parity);
        each_32_tiles(arguments, job, [&](int head, int first, int kind) {
            for (unsigned left = __ballot_sync(~0U, kind != EMPTY); left; left &= left - 1) {
                int tile = __ffs(left) - 1;
                Step step = {head, (first + tile) * TILE, __shfl_sync(~0U, kind, tile)};
#pragma unroll 1
                for (int part = 0; part < TILE / STEP; part++, step.first += STEP, cursor.advance())
                    post_step(arguments, job.batch, step, cursor);
            }
        });
    }
    post_job(arguments, {0, 0, 0, -1}, parity);
}

/* ---- The kernel, around the pass's own `consume` ---- */

TP_INLINE void consume(const tp_attention_arguments &arguments, int warp);

TP_INLINE void open_channel(Channel &channel) {
    barrier_init(address_of(&channel.full), 1);
    barrier_init(address_of(&channel.empty), WARPS);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
    TP_ATTENTION_NAME(const __grid_constant__ tp_attention_arguments arguments) {
    int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) {
        open_channel(mailbox().kept);
        for (int i = 0; i < 2 * STAGES; i++) open_channel(mailbox().streamed[i / 2][i % 2]);
        copy_fence();
    }
    __syncthreads();
    if (warp >= WARPS) {
        registers_shrink<40>();
        if (warp == WARPS) produce(arguments);
    } else {
        registers_grow<232>();
        consume(arguments, warp);
    }
}
