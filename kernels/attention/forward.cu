/* Attention's forward pass, with the running softmax of FlashAttention (Dao et al., 2022). One consumer's softmax runs
 * under the other's products.
 *
 * With a RUN it is the second pass, which has each row's log-sum-exp from the first and rounds the probabilities. */
#include "attention/consumer.h"

/* Of a thread's two rows: the largest score so far, and the thread's share of the sum of exp(score - that). */
struct Softmax {
    float gain; /* takes a score to base 2 */
    float peak[2] = {-TP_INFINITY, -TP_INFINITY}, total[2] = {0, 0};

    /* Turns scores into weights, and brings the earlier sums to their scale. */
    TP_METHOD void weigh(float (&scores)[SCORES], float (&sums)[V_SIZE / 2]) {
        float next[2] = {peak[0], peak[1]}, shift[2], shrink[2];
#pragma unroll
        for (int i = 0; i < SCORES; i++) next[row_of(i)] = fmaxf(next[row_of(i)], scores[i]);
#pragma unroll
        for (int row = 0; row < 2; row++) {
            next[row] = row_maximum(next[row]);
            float level = next[row] == -TP_INFINITY ? 0 : next[row];
            shrink[row] = power_of_two((peak[row] - level) * gain);
            peak[row] = next[row], shift[row] = level * gain, total[row] *= shrink[row];
        }
#pragma unroll
        for (int i = 0; i < SCORES; i++) {
            scores[i] = power_of_two(fmaf(scores[i], gain, -shift[row_of(i)]));
            total[row_of(i)] += scores[i];
        }
#pragma unroll
        for (int i = 0; i < V_SIZE / 2; i++) sums[i] *= shrink[row_of(i)];
    }
};

/* Turns scores into probabilities, and rounds each by the largest of its RUN keys, of which a thread holds a quarter.
 */
TP_INLINE void weigh_rounded(const Consumer &self, float (&scores)[SCORES], float gain, const float (&lse)[2]) {
    constexpr int HELD = RUN > 1 ? RUN / 2 : 4;
    Faults ignored;
#pragma unroll
    for (int first = 0; first < SCORES; first += HELD) {
        float amax[2] = {0, 0};
#pragma unroll
        for (int i = first; i < first + HELD; i++) {
            scores[i] = power_of_two(fmaf(scores[i], gain, -lse[row_of(i)]));
            amax[row_of(i)] = fmaxf(amax[row_of(i)], scores[i]);
        }
        if (RUN > 1) amax[0] = row_maximum(amax[0]), amax[1] = row_maximum(amax[1]);
#pragma unroll
        for (int i = first; i < first + HELD; i++)
            scores[i] = user_rounding(self.arguments.words, ignored.flags, self.at(i), scores[i], amax[row_of(i)]);
    }
}

TP_INLINE void adjust(const Consumer &self, float (&scores)[SCORES], Visible visible, Faults &faults) {
#pragma unroll
    for (int i = 0; SCORED && i < SCORES; i++)
        scores[i] =
            to_base_2(user_score(self.arguments.words, faults.flags, self.at(i), scores[i] * self.arguments.scale));
    if (self.step.kind == VISITED) return;
#pragma unroll
    for (int i = 0; i < SCORES; i++) scores[i] = visible.has(i) ? scores[i] : -TP_INFINITY;
}

TP_INLINE void finish(Consumer &self, const Softmax &softmax, const float (&sums)[V_SIZE / 2]) {
    tp_attention_sizes sizes = sizes_of(self.arguments);
    float factors[2];
#pragma unroll
    for (int row = 0; row < 2; row++) {
        float total = row_sum(softmax.total[row]);
        factors[row] = total == 0 ? 0 : __fdividef(1, total);
        if (lane() % 4 == 0 && self.row(row) < sizes.queries)
            self.arguments.lse[row_index(sizes, self.job.batch, self.job.head, self.row(row))] =
                (softmax.peak[row] * softmax.gain + __log2f(total)) * LN_2;
    }
    self.store(0, sums, factors);
}

TP_INLINE void consume(const tp_attention_arguments &arguments, int warp) {
    Consumer self = {arguments, warp};
    Faults faults;
    while (self.next_job()) {
        Softmax softmax = {SCORED ? 1 : arguments.scale * LOG2_E};
        float sums[V_SIZE / 2] = {}, lse[2];
        if (RUN) self.read_rows(arguments.lse, lse), lse[0] = binary_lse(lse[0]), lse[1] = binary_lse(lse[1]);
        for (; self.job.steps; self.cursor.advance()) {
            float scores[SCORES];
            self.begin_step();
            mma_begin();
            self.start_scores<QK_SIZE>(scores, 0);
            mma_commit();
            Visible visible = self.visible();
            mma_wait<0>();
            mma_pin(scores);
            self.release(0);
            self.scores_done();

            adjust(self, scores, visible, faults);
            if (RUN)
                weigh_rounded(self, scores, softmax.gain, lse);
            else
                softmax.weigh(scores, sums);
            unsigned weights[SCORES / 2];
#pragma unroll
            for (int i = 0; i < SCORES; i++) {
                if (DROPS) scores[i] *= user_dropout(arguments.words, faults.flags, self.at(i));
                if (i % 2) weights[i / 2] = rounded_pair(scores[i - 1], scores[i]);
            }

            self.await(1);
            mma_pin(weights), mma_pin(sums);
            mma_begin();
            self.start_sums(sums, weights, 1);
            mma_commit();
            mma_wait<0>();
            mma_pin(sums);
            self.release(1);
        }
        if (RUN)
            self.store(0, sums, {1, 1});
        else
            finish(self, softmax, sums);
    }
    faults.report(arguments.flags);
    stores_wait<0>();
}
