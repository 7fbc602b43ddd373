/* Attention's gradients: of the queries, or with BY_KEYS of the keys and values, for which every matrix is transposed.
 *
 *     P = exp(Q K' - lse)    dP = dO V'    dS = P (dP - delta)    dQ = dS K    dK = dS' Q    dV = P' dO
 *
 * Both passes make P and dP, which costs seven products for five. In return each sum stays in one thread's registers:
 * there are no atomics, and the bits repeat. */
#include "attention/consumer.h"

struct Statistics {
    float lse[2], delta[2]; /* of a thread's rows, if those are queries */
};

TP_INLINE Statistics statistics_of(const Consumer &self) {
    Statistics rows = {};
    if (BY_KEYS) return rows;
    self.read_rows(self.arguments.lse, rows.lse), self.read_rows(self.arguments.delta, rows.delta);
    rows.lse[0] = binary_lse(rows.lse[0]), rows.lse[1] = binary_lse(rows.lse[1]);
    return rows;
}

/* The gradients of the tensors that the score function reads, which the queries' pass adds up with atomics. Where the
 * element does not depend on the key, a row is summed in registers first. */
struct SourceGradients {
    float rows[SOURCES + 1][2] = {};

    template <int SOURCE = 0> TP_METHOD void add(const Consumer &self, int i, float score, float gradient) {
        if constexpr (SOURCE < SOURCES) {
            Faults ignored;
            float gain = user_source_gradient<SOURCE>(self.arguments.words, ignored.flags, self.at(i), score, gradient);
            if (SOURCES_BY_KEY >> SOURCE & 1)
                atomicAdd(element<SOURCE>(self, i, score), gain);
            else
                rows[SOURCE][row_of(i)] += gain;
            add<SOURCE + 1>(self, i, score, gradient);
        }
    }

    template <int SOURCE = 0> TP_METHOD void finish(const Consumer &self) const {
        if constexpr (SOURCE < SOURCES) {
#pragma unroll
            for (int row = 0; !(SOURCES_BY_KEY >> SOURCE & 1) && row < 2; row++) {
                float sum = row_sum(rows[SOURCE][row]);
                if (lane() % 4 == 0 && sum != 0) atomicAdd(element<SOURCE>(self, 2 * row, 0), sum);
            }
            finish<SOURCE + 1>(self);
        }
    }

    template <int SOURCE> TP_METHOD static float *element(const Consumer &self, int i, float score) {
        Faults ignored;
        return self.arguments.source_gradients[SOURCE] +
               user_source_position<SOURCE>(self.arguments.words, ignored.flags, self.at(i), score);
    }
};

/* From the scores and dP to P and dS, rounded for the tensor cores. The forward pass has reported any fault. */
template <bool CUT>
TP_INLINE void differentiate(const Consumer &self, const Statistics &rows, Visible visible,
                             const float (&scores)[SCORES], const float (&grads)[SCORES],
                             unsigned (&weights)[SCORES / 2], unsigned (&slopes)[SCORES / 2],
                             SourceGradients &sources) {
    const tp_long *words = self.arguments.words;
    float scale = self.arguments.scale, p[2], ds[2];
    Faults ignored;
#pragma unroll
    for (int i = 0; i < SCORES; i++) {
        float lse = BY_KEYS ? mailbox().lse[self.cursor.stage][column_of(i)] : rows.lse[row_of(i)];
        float delta = BY_KEYS ? mailbox().delta[self.cursor.stage][column_of(i)] : rows.delta[row_of(i)];
        float kept = DROPS ? user_dropout(words, ignored.flags, self.at(i)) : 1;
        float weight =
            power_of_two(SCORED ? to_base_2(user_score(words, ignored.flags, self.at(i), scores[i] * scale)) - lse
                                : fmaf(scores[i], scale * LOG2_E, -lse));
        if (CUT && !visible.has(i)) weight = 0;
        float slope = weight * (grads[i] * kept - delta);
        if (!CUT || visible.has(i)) sources.add(self, i, scores[i] * scale, slope);
        if (SCORED) slope = user_score_gradient(words, ignored.flags, self.at(i), scores[i] * scale, slope);
        if (SCORED && CUT && !visible.has(i)) slope = 0;
        p[i % 2] = weight * kept, ds[i % 2] = slope;
        if (i % 2) weights[i / 2] = rounded_pair(p[0], p[1]), slopes[i / 2] = rounded_pair(ds[0], ds[1]);
    }
}

TP_INLINE void consume(const tp_attention_arguments &arguments, int warp) {
    Consumer self = {arguments, warp};
    while (self.next_job()) {
        Statistics rows = statistics_of(self);
        SourceGradients sources;
        float sums[QK_SIZE / 2] = {}, value_sums[V_SIZE / 2] = {};
        for (; self.job.steps; self.cursor.advance()) {
            float scores[SCORES], grads[SCORES];
            self.begin_step();
            self.await(1);
            mma_begin();
            self.start_scores<QK_SIZE>(scores, 0);
            self.start_scores<V_SIZE>(grads, 1);
            mma_commit();
            Visible visible = self.visible();
            mma_wait<0>();
            mma_pin(scores), mma_pin(grads);
            if (!BY_KEYS) self.release(1);
            self.scores_done();

            unsigned weights[SCORES / 2], slopes[SCORES / 2];
            if (self.step.kind == VISITED)
                differentiate<false>(self, rows, visible, scores, grads, weights, slopes, sources);
            else
                differentiate<true>(self, rows, visible, scores, grads, weights, slopes, sources);

            mma_pin(slopes), mma_pin(sums);
            if (BY_KEYS) mma_pin(weights), mma_pin(value_sums);
            mma_begin();
            self.start_sums(sums, slopes, 0);
            if (BY_KEYS) self.start_sums(value_sums, weights, 1);
            mma_commit();
            mma_wait<0>();
            mma_pin(sums);
            self.release(0);
            if (BY_KEYS) mma_pin(value_sums), self.release(1);
        }
        sources.finish(self);
        self.store(0, sums, {arguments.scale, arguments.scale});
        if (BY_KEYS) self.store(1, value_sums, {1, 1});
    }
    stores_wait<0>();
}
