/* A consumer warp's side of pipeline.h: taking jobs and steps, the two kinds of product, masks, and results.
 *
 * Of a step's 64 x STEP scores, a thread holds two rows, 8 apart, and STEP / 4 columns of each (see wgmma.h). */
#include "attention/pipeline.h"

constexpr int SCORES = STEP / 2;

TP_INLINE int row_of(int i) { return i / 2 % 2; }
TP_INLINE int column_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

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
    asm("cvt.rn." TP_ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* For each of a thread's two rows, a bit for each of its columns. */
struct Visible {
    unsigned bits[2] = {~0U, ~0U};

    TP_METHOD static unsigned bit_of(int i) { return 1U << (i / 4 * 2 + i % 2); }
    TP_METHOD bool has(int i) const { return bits[row_of(i)] & bit_of(i); }
    /* The bits of the thread's columns that are below `end`. */
    TP_METHOD static unsigned below(int end) {
        end -= lane() % 4 * 2;
        return __funnelshift_lc(~0U, 0, max(2 * (end >> 3) + min(end & 7, 2), 0));
    }
};

struct Consumer {
    const tp_attention_arguments &arguments;
    int warp;
    Job job;
    Step step;
    RingCursor<STAGES> cursor;
    unsigned job_parity = 0, slot = 0;

    /* ---- Jobs and steps ---- */

    TP_METHOD static void release(Channel &channel) {
        __syncwarp();
        if (lane() == 0) barrier_arrive(address_of(&channel.empty));
    }
    TP_METHOD void release(int operand) const { release(mailbox().streamed[cursor.stage][operand]); }
    TP_METHOD void await(int operand) const {
        barrier_wait(address_of(&mailbox().streamed[cursor.stage][operand].full), cursor.parity);
    }

    TP_METHOD bool next_job() {
        barrier_wait(address_of(&mailbox().kept.full), job_parity);
        job_parity ^= 1;
        job = mailbox().job;
        job.steps = uniform(job.steps);
        if (job.steps == 0) release(mailbox().kept);
        return job.steps >= 0;
    }

    TP_METHOD void begin_step() {
        await(0);
        step = mailbox().steps[cursor.stage];
        step.kind = uniform(step.kind);
    }

    /* Once a job's last scores are in registers, the next job's operands can load under the rest of its work. */
    TP_METHOD void scores_done() {
        if (--job.steps == 0) release(mailbox().kept);
    }

    /* ---- Products. Each starts one, and the caller commits and waits. ---- */

    /* scores = kept streamed', over the SIZE columns of both. */
    template <int SIZE> TP_METHOD void start_scores(float (&scores)[SCORES], int operand) const {
        tp_ulong a = mma_descriptor(kept_at(operand) + warp / 4 * 64 * ROW_BYTES, 64 * ROW_BYTES);
        tp_ulong b = mma_descriptor(streamed_at(cursor.stage, operand), 64 * ROW_BYTES);
#pragma unroll
        for (int k = 0; k < SIZE / 16; k++)
            mma(scores, a + (k / 4 * TILE * ROW_BYTES + k % 4 * 32) / 16,
                b + (k / 4 * STEP * ROW_BYTES + k % 4 * 32) / 16, k);
    }

    /* sums += weights streamed. */
    template <int SUMS>
    TP_METHOD void start_sums(float (&sums)[SUMS], const unsigned (&weights)[SCORES / 2], int operand) const {
        tp_ulong b = mma_descriptor(streamed_at(cursor.stage, operand), STEP * ROW_BYTES);
#pragma unroll
        for (int k = 0; k < STEP / 16; k++) mma_from_registers<1>(sums, weights + 4 * k, b + k * ROW_BYTES, 1);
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

    /* ---- Results ---- */

    /* Writes the warp's 16 rows, each times its factor, a panel at a time. The TMA clips them. */
    template <int SUMS> TP_METHOD void store(int result, const float (&sums)[SUMS], const float (&factors)[2]) {
#pragma unroll
        for (int panel = 0; panel < SUMS / 32; panel++, slot ^= 1) {
            unsigned from = address_of(shared) + SLOTS_AT + (2 * warp + slot) * SLOT_BYTES;
            stores_wait<1>();
            __syncwarp();
#pragma unroll
            for (int part = 0; part < 4; part++) {
                const float *eight = sums + 32 * panel + 8 * part;
                unsigned pairs[4];
#pragma unroll
                for (int i = 0; i < 4; i++)
                    pairs[i] = rounded_pair(eight[2 * i] * factors[i % 2], eight[2 * i + 1] * factors[i % 2]);
                matrices_store(from + lane() % 16 * ROW_BYTES + ((2 * part + lane() / 16) ^ lane() % 8) * 16, pairs);
            }
            copy_fence();
            __syncwarp();
            if (elected()) {
                box_store(arguments.results[result], 64 * panel, job.first + 16 * warp, job.head, job.batch, from);
                stores_commit();
            }
        }
    }
};
