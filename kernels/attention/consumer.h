/* A consumer warp's side of pipeline.h: taking jobs and steps, the two kinds of product, masks, and results.
 *
 * Of a step's 64 x STEP scores, a thread holds two rows, 8 apart, and STEP / 4 columns of each (see wgmma.h). */
#include "attention/kernel.h"

constexpr int SCORES = STEP / 2, WEIGHTS = SCORES * ELEMENT_BYTES / 4; /* registers */
/* A thread's columns come in runs of this many. FP8 keys are stored in an order that makes it four, which is how the
 * next product wants its weights. */
constexpr int ADJACENT = FP8 ? 4 : 2;

TP_INLINE int row_of(int i) { return i / 2 % 2; }
TP_INLINE int rank_of(int i) { return i / 4 * 2 + i % 2; } /* among the thread's columns */
TP_INLINE int column_of(int i) { return (rank_of(i) / ADJACENT * 4 + lane() % 4) * ADJACENT + rank_of(i) % ADJACENT; }

/* Over the four lanes that share a row. */
TP_INLINE float row_sum(float x) {
    x += __shfl_xor_sync(~0U, x, 1);
    return x + __shfl_xor_sync(~0U, x, 2);
}
TP_INLINE float row_maximum(float x) {
    x = fmaxf(x, __shfl_xor_sync(~0U, x, 1));
    return fmaxf(x, __shfl_xor_sync(~0U, x, 2));
}

TP_INLINE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Rounded before anything is subtracted from it, so that a huge score cancels exactly. */
TP_INLINE float to_base_2(float score) { return __fmul_rn(score, LOG2_E); }

TP_INLINE unsigned rounded_pair(float low, float high) {
    unsigned pair;
    TP_ROUND_PAIR(TP_ELEMENT, pair, low, high);
    return pair;
}

/* Stores a warp's 16 x 64 elements in swizzled rows. */
TP_INLINE void store_panel(unsigned to, const unsigned *pairs) {
#pragma unroll
    for (int part = 0; part < 4; part++)
        matrices_store(to + lane() % 16 * ROW_BYTES + ((2 * part + lane() / 16) ^ lane() % 8) * 16, pairs + 4 * part);
}

/* For each of a thread's two rows, a bit for each of its columns. */
struct Visible {
    unsigned bits[2] = {~0U, ~0U};

    TP_METHOD static unsigned bit_of(int i) { return 1U << rank_of(i); }
    TP_METHOD bool has(int i) const { return bits[row_of(i)] & bit_of(i); }
    /* The bits of the thread's columns that are below `end`. */
    TP_METHOD static unsigned below(int end) {
        end = max(end - lane() % 4 * ADJACENT, 0);
        return __funnelshift_lc(~0U, 0, end / (4 * ADJACENT) * ADJACENT + min(end % (4 * ADJACENT), ADJACENT));
    }
};

/* The consumers take turns to start their products, which keeps them half a step apart. */
TP_INLINE void take_turn(int warp) { asm volatile("bar.sync %0, 256;" ::"r"(1 + warp / 4) : "memory"); }
TP_INLINE void pass_turn(int warp) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - warp / 4) : "memory"); }

struct Nothing {
    TP_METHOD void operator()(int = 0) const {}
};

struct Consumer {
    const tp_attention_arguments &arguments;
    int warp;
    Job job;
    Step step;
    RingCursor<STAGES> cursor;
    unsigned job_number = ~0U, slot = 0;

    /* ---- Jobs and steps ---- */

    TP_METHOD static void release(Channel &channel) { warp_arrive(channel.empty); }
    TP_METHOD void release(int operand) const { release(mailbox().streamed[cursor.stage][operand]); }
    TP_METHOD void await(int operand) const {
        barrier_wait(address_of(&mailbox().streamed[cursor.stage][operand].full), cursor.parity);
    }

    TP_METHOD Channel &kept() const { return mailbox().kept[job_number % JOBS]; }

    TP_METHOD bool next_job() {
        job_number++;
        barrier_wait(address_of(&kept().full), job_number / JOBS % 2);
        job = mailbox().jobs[job_number % JOBS];
        job = {uniform(job.batch), uniform(job.head), uniform(job.first), uniform(job.steps)};
        if (job.steps == 0) release(kept());
        return job.steps >= 0;
    }

    TP_METHOD void begin_step() {
        await(0);
        step = mailbox().steps[cursor.stage];
        step.kind = uniform(step.kind);
    }

    /* Once a job's last scores are in registers, the next job's operands can load under the rest of its work. */
    TP_METHOD void scores_done() {
        if (--job.steps == 0) release(kept());
    }

    /* Keeps ptxas from lifting the next mma_wait above the work on `x`. The operand has arrived, so it cannot block. */
    TP_METHOD void hold_back_wait(float (&x)[SCORES], int operand) const { mma_pin(x), await(operand); }

    /* ---- Products. Each starts one, calling `after(k)` after instruction k. The caller commits and waits. ---- */

    /* scores = kept streamed', over the SIZE columns of both. */
    template <int SIZE, class After = Nothing>
    TP_METHOD void start_scores(float (&scores)[SCORES], int operand, After after = {}) const {
        tp_ulong a = mma_descriptor(kept_at(job_number % JOBS, operand) + warp / 4 * 64 * ROW_BYTES, 64 * ROW_BYTES);
        tp_ulong b = mma_descriptor(streamed_at(cursor.stage, operand), 64 * ROW_BYTES);
#pragma unroll
        for (int k = 0; k < SIZE * ELEMENT_BYTES / 32; k++) {
            mma(scores, a + (k / 4 * TILE * ROW_BYTES + k % 4 * 32) / 16,
                b + (k / 4 * STEP * ROW_BYTES + k % 4 * 32) / 16, k);
            after(k);
        }
    }

    /* sums += weights streamed. */
    template <int SUMS, class After = Nothing>
    TP_METHOD void start_sums(float (&sums)[SUMS], const unsigned (&weights)[WEIGHTS], int operand,
                              After after = {}) const {
        tp_ulong b = mma_descriptor(streamed_at(cursor.stage, operand), STEP * ROW_BYTES);
#pragma unroll
        for (int k = 0; k < WEIGHTS / 4; k++) {
            if constexpr (FP8)
                mma_fp8_from_registers(sums, weights + 4 * k, b + k * 32 / 16, 1);
            else
                mma_from_registers<1>(sums, weights + 4 * k, b + k * ROW_BYTES, 1);
            after(k);
        }
    }

    /* ---- Positions ---- */

    TP_METHOD int row(int which) const { return job.first + 16 * warp + lane() / 4 + 8 * which; }

    /* The thread's two rows of an array (batch, heads, queries), where rows are queries. */
    TP_METHOD void read_rows(const float *array, float (&rows)[2]) const {
        tp_attention_sizes sizes = sizes_of(arguments);
#pragma unroll
        for (int which = 0; which < 2; which++)
            rows[which] = __ldg(array + row_index(sizes, job.batch, job.head, min(row(which), sizes.queries - 1)));
    }

    TP_METHOD void write_row(float *array, int which, float value) const {
        tp_attention_sizes sizes = sizes_of(arguments);
        if (lane() % 4 == 0 && row(which) < sizes.queries)
            array[row_index(sizes, job.batch, job.head, row(which))] = value;
    }

    TP_METHOD Position at(int i) const {
        int down = row(row_of(i)), across = step.first + column_of(i);
        return position(sizes_of(arguments), job.batch, BY_KEYS ? step.head : job.head, BY_KEYS ? across : down,
                        BY_KEYS ? down : across);
    }

    /* It needs no scores, so it runs while the tensor cores make them. tiles.cu has reported the mask's faults. */
    TP_METHOD Visible visible() const {
        tp_attention_sizes sizes = sizes_of(arguments);
        Visible visible;
        if (step.kind & CUT_BY_BAND) {
#pragma unroll
            for (int which = 0; which < 2; which++) {
                int first = row(which) - (BY_KEYS ? sizes.ahead : sizes.behind);
                int end =
                    min(row(which) + (BY_KEYS ? sizes.behind : sizes.ahead) + 1, BY_KEYS ? sizes.queries : sizes.keys);
                if (SOURCES && row(which) >= sizes.queries) end = 0; /* no other result takes in a row of padding */
                visible.bits[which] = Visible::below(end - step.first) & ~Visible::below(first - step.first);
            }
        }
        if (MASKED && step.kind & CUT_BY_MASK) {
            Faults ignored;
#pragma unroll
            for (int i = 0; i < SCORES; i++)
                if (!user_mask(arguments.words, ignored.flags, at(i))) visible.bits[row_of(i)] &= ~Visible::bit_of(i);
        }
        return visible;
    }

    /* The probability of score `i` again, from its product and its row's binary_lse. Forward has reported any fault. */
    TP_METHOD float probability(int i, float product, float lse) const {
        Faults ignored;
        if (!SCORED) return power_of_two(fmaf(product, arguments.scale * LOG2_E, -lse));
        return power_of_two(to_base_2(user_score(arguments.words, ignored.flags, at(i), product * arguments.scale)) -
                            lse);
    }

    /* ---- Results ---- */

    /* Writes the warp's 16 rows, each times its factor, in panels that pass through its slots. The TMA clips them. */
    template <int SUMS> TP_METHOD void store(int result, const float (&sums)[SUMS], const float (&factors)[2]) {
        constexpr int COUNT = SUMS % 64 ? 1 : 2; /* at a time */
#pragma unroll
        for (int first = 0; first < SUMS / 32; first += COUNT, slot ^= COUNT % 2) {
            stores_wait<2 - COUNT>();
            __syncwarp();
#pragma unroll
            for (int panel = 0; panel < COUNT; panel++) {
                unsigned pairs[16];
#pragma unroll
                for (int i = 0; i < 16; i++) {
                    const float *two = sums + 32 * (first + panel) + 2 * i;
                    pairs[i] = rounded_pair(two[0] * factors[i % 2], two[1] * factors[i % 2]);
                }
                store_panel(slot_at(warp, slot ^ panel), pairs);
            }
            copy_fence();
            __syncwarp();
            if (elected()) {
#pragma unroll
                for (int panel = 0; panel < COUNT; panel++) {
                    box_store(arguments.results[result], 64 * (first + panel), job.first + 16 * warp, job.head,
                              job.batch, slot_at(warp, slot ^ panel));
                    stores_commit();
                }
            }
            __syncwarp();
        }
    }
};
