/* What attention's passes share: a persistent block of two consumer warpgroups and one producer warp (kernel.h).
 *
 * A job is 128 rows of one head. The block keeps those rows' operands in shared memory, 64 rows for each consumer, and
 * streams the columns' operands past them, STEP columns at a time and leaving out the empty tiles:
 *
 *     pass               rows     kept   streamed  results
 *     forward            queries  Q      K, V      O
 *     queries' gradient  queries  Q, dO  K, V      dQ
 *     delta              queries  Q, dO  K, V      delta
 *     keys' gradient     keys     K, V   Q, dO     dK, dV     (BY_KEYS; it streams each query head of the group)
 *     all gradients      keys     K, V   Q, dO     dK, dV, dQ (BY_KEYS and ADDS_QUERIES)
 *
 * The producer alone decides what comes next, and posts a Job with the kept operands and a Step with the first streamed
 * one, so both sides always count the same steps. No result depends on which block took its job, but for
 * the order of atomic sums.
 *
 * An operand lies in panels of 64 columns, in swizzled rows of 128 bytes. The first of a pair is QK_SIZE wide and the
 * second V_SIZE; the TMA pads narrower heads with zeros. Shared memory: the kept operands, the stages, with
 * ADDS_QUERIES two buffers for dS, two slots a warp for results on their way out, and the Mailbox. */
#include "attention/positions.h"
#include "tile/barrier.h"
#include "tile/tma.h"
#include "tile/wgmma.h"

constexpr int WARPS = 8, ROW_BYTES = 128, SLOT_BYTES = 16 * ROW_BYTES;
constexpr int ELEMENT_BYTES = FP8 ? 1 : 2, QK_BYTES = ELEMENT_BYTES * QK_SIZE, V_BYTES = ELEMENT_BYTES * V_SIZE;
constexpr int KEPT_BYTES = TILE * (QK_BYTES + (FORWARD ? 0 : V_BYTES)), STAGE_BYTES = STEP * (QK_BYTES + V_BYTES);
constexpr int SLOPES_BYTES = ADDS_QUERIES ? 2 * TILE * STEP : 0;
constexpr int STAGES_AT = JOBS * KEPT_BYTES, SLOPES_AT = STAGES_AT + STAGES * STAGE_BYTES;
constexpr int SLOTS_AT = SLOPES_AT + 2 * SLOPES_BYTES, MAILBOX_AT = SLOTS_AT + 2 * WARPS * SLOT_BYTES;
constexpr float LOG2_E = 1.44269504F, LN_2 = 0.69314718F;

struct Job {
    int batch, head, first; /* of the rows */
    int steps;              /* negative: there are no more jobs */
};

struct Step {
    int head, first; /* the query head, and the first column */
    int kind;
};

/* Where a consumer's 64 x 64 share of dQ belongs. */
struct Share {
    int batch; /* negative: there are no more */
    int head, query, column;
};

/* The barriers of one operand's place in shared memory. */
struct Channel {
    tp_ulong full, empty;
};

struct Mailbox {
    float lse[STAGES][BY_KEYS ? STEP : 4], delta[STAGES][BY_KEYS ? STEP : 4]; /* of the columns */
    Channel kept[JOBS], streamed[STAGES][2];
    tp_ulong slopes;  /* the barrier at which every warp has stored its part of a step's dS */
    Channel slots[2]; /* between each consumer and its sender */
    Share shares[2];
    Job jobs[JOBS];
    Step steps[STAGES];
};
static_assert(MAILBOX_AT + sizeof(Mailbox) <= SHARED_BYTES, "the launch gives too little shared memory");

extern __shared__ __align__(1024) char shared[];

TP_INLINE unsigned address_of(const void *x) { return (unsigned)__cvta_generic_to_shared(x); }
TP_INLINE Mailbox &mailbox() { return *(Mailbox *)(shared + MAILBOX_AT); }
TP_INLINE unsigned kept_at(int stage, int operand) {
    return address_of(shared) + stage * KEPT_BYTES + operand * TILE * QK_BYTES;
}
TP_INLINE unsigned streamed_at(int stage, int operand) {
    return address_of(shared) + STAGES_AT + stage * STAGE_BYTES + operand * STEP * QK_BYTES;
}
TP_INLINE unsigned slot_at(int warp, int slot) {
    return address_of(shared) + SLOTS_AT + (2 * warp + slot) * SLOT_BYTES;
}

/* One lane arrives for its warp, after __syncwarp. racecheck does not follow that order, so for it they all do. */
constexpr int WARP_ARRIVALS = EVERY_LANE_ARRIVES ? 32 : 1;
TP_INLINE void warp_arrive(tp_ulong &barrier) {
    EVERY_LANE_ARRIVES ? barrier_arrive(address_of(&barrier)) : barrier_arrive_for_warp(address_of(&barrier));
}

/* The same value in every lane, which the compiler then knows. */
TP_INLINE int uniform(int x) { return __shfl_sync(~0U, x, 0); }

/* A row's log-sum-exp as backward subtracts it: to base 2, and such that a row with no keys gets weights of 0. */
TP_INLINE float binary_lse(float lse) { return lse == -TP_INFINITY ? TP_INFINITY : lse * LOG2_E; }

TP_INLINE tp_long row_index(const tp_attention_sizes &sizes, int batch, int head, int query) {
    return (tp_long)(batch * sizes.heads + head) * sizes.queries + query;
}

/* O is laid out by token. */
TP_INLINE const uint4 *out_row(const tp_attention_arguments &arguments, Job job, int query) {
    tp_attention_sizes sizes = sizes_of(arguments);
    tp_long token = (tp_long)job.batch * sizes.queries + min(query, sizes.queries - 1);
    return (const uint4 *)arguments.out + (token * sizes.heads + job.head) * arguments.out_vectors;
}

/* ---- The producer ---- */

/* Each block draws until it gets a number past the jobs, and the last draw wraps this to 0 for the next launch. */
__device__ unsigned jobs_drawn;

/* Within a section of heads, the jobs that are longest under a causal mask go first. By keys, a few of one head start
 * together, since the streamed operands of many heads and their dQ would not stay in L2. */
TP_INLINE bool draw_job(const tp_attention_sizes &sizes, Job &job) {
    unsigned heads = BY_KEYS ? sizes.key_heads : sizes.heads, tiles = tiles_in(BY_KEYS ? sizes.keys : sizes.queries);
    unsigned planes = sizes.batch * heads, jobs = planes * tiles;
    unsigned number = uniform(lane() == 0 ? atomicInc(&jobs_drawn, jobs + gridDim.x - 1) : 0);
    if (number >= jobs) return false;
    unsigned last = planes - sizes.last_section;
    unsigned top = number < last * tiles ? number / (sizes.section * tiles) * sizes.section : last;
    unsigned height = top < last ? min(sizes.section, last - top) : sizes.last_section;
    constexpr unsigned RUN_OF_JOBS = BY_KEYS ? 4 : 1;
    unsigned within = number - top * tiles, first = within / (height * RUN_OF_JOBS) * RUN_OF_JOBS;
    unsigned run = min(RUN_OF_JOBS, tiles - first), place = within - first * height;
    unsigned plane = top + place / run, rank = first + place % run;
    job = {int(plane / heads), int(plane % heads), int(BY_KEYS ? rank : tiles - 1 - rank) * TILE, 0};
    return true;
}

/* A job's tile number `index`, or an empty one past its last. By keys, they run back from the last queries through all
 * the heads of the group, so that jobs which start together find the same operands in L2. */
TP_INLINE Step tile_of(const tp_attention_arguments &arguments, Job job, int index) {
    tp_attention_sizes sizes = sizes_of(arguments);
    int group = BY_KEYS ? sizes.heads / sizes.key_heads : 1, count = tiles_in(BY_KEYS ? sizes.queries : sizes.keys);
    int head = job.head * group + index % group, row = job.first / TILE;
    int column = BY_KEYS ? count - 1 - index / group : index;
    if (index >= group * count) return {head, 0, EMPTY};
    return {head, column * TILE, kind_of(arguments, job.batch, head, BY_KEYS ? column : row, BY_KEYS ? row : column)};
}

/* Calls visit(tile) for each 32 of a job's tiles, one to a lane. */
template <class Visit> TP_INLINE void each_32_tiles(const tp_attention_arguments &arguments, Job job, Visit visit) {
    tp_attention_sizes sizes = sizes_of(arguments);
    int count = BY_KEYS ? sizes.heads / sizes.key_heads * tiles_in(sizes.queries) : tiles_in(sizes.keys);
#pragma unroll 1
    for (int first = 0; first < count; first += 32) visit(tile_of(arguments, job, first + lane()));
}

template <int ROWS, int SIZE>
TP_INLINE void load_rows(unsigned to, const tp_tensor_map &map, int batch, int head, int first, Channel &channel) {
#pragma unroll
    for (int x = 0; x < SIZE; x += ROW_BYTES / ELEMENT_BYTES)
        box_load(to + x * ELEMENT_BYTES * ROWS, map, x, first, head, batch, address_of(&channel.full));
}

/* Brings what the consumers will read of a job's rows into L2. */
TP_INLINE void prefetch_rows(const tp_attention_arguments &arguments, Job job) {
    tp_attention_sizes sizes = sizes_of(arguments);
    auto prefetch = [](const void *x) { asm volatile("prefetch.global.L2 [%0];" ::"l"(x)); };
    prefetch(arguments.lse + row_index(sizes, job.batch, job.head, min(job.first + 4 * lane(), sizes.queries - 1)));
#pragma unroll 1
    for (int query = job.first + lane(); FINDS_DELTA && query < job.first + TILE; query += 32)
        for (int vector = 0; vector < arguments.out_vectors; vector += 8)
            prefetch(out_row(arguments, job, query) + vector);
}

TP_INLINE void post_job(const tp_attention_arguments &arguments, Job job, RingCursor<JOBS> cursor) {
    Channel &channel = mailbox().kept[cursor.stage];
    barrier_wait(address_of(&channel.empty), cursor.parity ^ 1);
    __syncwarp();
    if (!elected()) return;
    mailbox().jobs[cursor.stage] = job;
    if (job.steps <= 0) return barrier_arrive(address_of(&channel.full));
    barrier_expect(address_of(&channel.full), KEPT_BYTES);
    load_rows<TILE, QK_SIZE>(kept_at(cursor.stage, 0), arguments.kept[0], job.batch, job.head, job.first, channel);
    if (!FORWARD)
        load_rows<TILE, V_SIZE>(kept_at(cursor.stage, 1), arguments.kept[1], job.batch, job.head, job.first, channel);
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
    if (EVERY_LANE_ARRIVES) warp_arrive(channels[0].full);
    __syncwarp();
    if (elected()) {
        mailbox().steps[cursor.stage] = step;
        barrier_expect(address_of(&channels[0].full), STEP * QK_BYTES);
        load_rows<STEP, QK_SIZE>(streamed_at(cursor.stage, 0), arguments.streamed[0], batch, head, step.first,
                                 channels[0]);
        barrier_wait(address_of(&channels[1].empty), cursor.parity ^ 1);
        barrier_expect(address_of(&channels[1].full), STEP * V_BYTES);
        if (FP8) /* V is transposed */
            box_load(streamed_at(cursor.stage, 1), arguments.streamed[1], step.first, 0, head, batch,
                     address_of(&channels[1].full));
        else
            load_rows<STEP, V_SIZE>(streamed_at(cursor.stage, 1), arguments.streamed[1], batch, head, step.first,
                                    channels[1]);
    }
    __syncwarp();
}

TP_INLINE void produce(const tp_attention_arguments &arguments) {
    RingCursor<STAGES> cursor;
    RingCursor<JOBS> job_cursor;
    for (Job job; draw_job(sizes_of(arguments), job); job_cursor.advance()) {
        each_32_tiles(arguments, job,
                      [&](Step tile) { job.steps += __popc(__ballot_sync(~0U, tile.kind != EMPTY)) * (TILE / STEP); });
        if (!FORWARD && !BY_KEYS) prefetch_rows(arguments, job);
        /* With room for one job, its first step goes ahead of it, since a stage is free sooner. */
        bool late = JOBS == 1 && !FORWARD && job.steps;
        if (!late) post_job(arguments, job, job_cursor);
        each_32_tiles(arguments, job, [&](Step tile) {
            for (unsigned left = __ballot_sync(~0U, tile.kind != EMPTY); left; left &= left - 1) {
                auto next = [&](int field) { return __shfl_sync(~0U, field, __ffs(left) - 1); };
                Step step = {next(tile.head), next(tile.first), next(tile.kind)};
#pragma unroll 1
                for (int part = 0; part < TILE / STEP; part++, step.first += STEP, cursor.advance()) {
                    post_step(arguments, job.batch, step, cursor);
                    if (late) post_job(arguments, job, job_cursor), late = false;
                }
            }
        });
    }
    post_job(arguments, {0, 0, 0, -1}, job_cursor);
}
