/* Attention's gradients: of the queries, or with BY_KEYS of the keys and values, for which every matrix is transposed.
 *
 *     P = exp(Q K' - lse)    dP = dO V'    dS = P (dP - delta)    dQ = dS K    dK = dS' Q    dV = P' dO
 *
 * As two passes, both make P and dP, which costs seven products for five. In return each sum stays in one thread's
 * registers, and the bits repeat. With ADDS_QUERIES the pass by keys is the only one; see query_gradient.h.
 * Its consumers then take turns, or the exchange of dS would leave both off the tensor cores at once. */
#include "attention/query_gradient.h"

struct RowStatistics {
    float lse[2], delta[2]; /* of a thread's rows, if those are queries */
};

/* Of eight pairs of elements. */
TP_INLINE float dot_product(uint4 a, uint4 b) {
    const unsigned x[] = {a.x, a.y, a.z, a.w}, y[] = {b.x, b.y, b.z, b.w};
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4; i++)
        asm("{ .reg .b16 a<2>, b<2>; .reg .f32 x, y; mov.b32 {a0, a1}, %1; mov.b32 {b0, b1}, %2;"
            "  cvt.f32." TP_ELEMENT " x, a0; cvt.f32." TP_ELEMENT " y, b0; fma.rn.f32 %0, x, y, %0;"
            "  cvt.f32." TP_ELEMENT " x, a1; cvt.f32." TP_ELEMENT " y, b1; fma.rn.f32 %0, x, y, %0; }"
            : "+f"(sum)
            : "r"(x[i]), "r"(y[i]));
    return sum;
}

/* delta = rowsum(dO O), from the dO that the job keeps. The keys' pass reads it later. */
TP_INLINE void find_delta(const Consumer &self, float (&delta)[2]) {
    const char *kept = shared + (kept_at(self.job_number % JOBS, 1) - address_of(shared));
#pragma unroll
    for (int which = 0; which < 2; which++) {
        const uint4 *out = out_row(self.arguments, self.job, self.row(which));
        int row = self.row(which) - self.job.first;
        float sum = 0;
#pragma unroll
        for (int i = 0; i < V_SIZE / 32; i++) {
            int vector = 4 * i + lane() % 4, at = (vector / 8 * TILE + row) * ROW_BYTES + (vector ^ row) % 8 * 16;
            sum += dot_product(*(const uint4 *)(kept + at), __ldg(out + min(vector, self.arguments.out_vectors - 1)));
        }
        delta[which] = row_sum(sum);
    }
    self.write_row(self.arguments.delta, 0, delta[0]), self.write_row(self.arguments.delta, 1, delta[1]);
}

TP_INLINE RowStatistics statistics_of(const Consumer &self) {
    RowStatistics rows = {};
    if (BY_KEYS || !self.job.steps) return rows;
    self.read_rows(self.arguments.lse, rows.lse);
    FINDS_DELTA ? find_delta(self, rows.delta) : self.read_rows(self.arguments.delta, rows.delta);
    rows.lse[0] = binary_lse(rows.lse[0]), rows.lse[1] = binary_lse(rows.lse[1]);
    return rows;
}

/* The lse or the delta of each of a thread's scores. Shared memory answers slowly while products run, so by keys those
 * of the first columns are read ahead of their use. */
struct OfScores {
    static constexpr int AHEAD = BY_KEYS && !SCORED ? 16 : 0; /* a score function needs the registers */
    const float (&of_rows)[2], *of_columns;
    float ahead[AHEAD + 1];

    TP_METHOD OfScores(const float (&of_rows)[2], const float *of_columns) : of_rows(of_rows), of_columns(of_columns) {
#pragma unroll
        for (int i = 0; i < 2 * AHEAD; i++) ahead[rank_of(i)] = of_columns[column_of(i)];
    }
    TP_METHOD float operator[](int i) const {
        return !BY_KEYS ? of_rows[row_of(i)] : rank_of(i) < AHEAD ? ahead[rank_of(i)] : of_columns[column_of(i)];
    }
};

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

/* From the scores or P, and dP, to P and dS rounded for the tensor cores. The forward pass has reported any fault. */
template <bool CUT>
TP_INLINE void differentiate(const Consumer &self, const OfScores &lse, const OfScores &delta, Visible visible,
                             const float (&scores)[SCORES], const float (&grads)[SCORES],
                             unsigned (&weights)[SCORES / 2], unsigned (&slopes)[SCORES / 2],
                             SourceGradients &sources) {
    const tp_long *words = self.arguments.words;
    float scale = self.arguments.scale, p[2], ds[2];
    Faults ignored;
#pragma unroll
    for (int i = 0; i < SCORES; i++) {
        float kept = DROPS ? user_dropout(words, ignored.flags, self.at(i)) : 1;
        float weight = SCORED ? self.probability(i, scores[i], lse[i]) : scores[i];
        if (CUT && !visible.has(i)) weight = 0;
        float slope = weight * (grads[i] * kept - delta[i]);
        if (!CUT || visible.has(i)) sources.add(self, i, scores[i] * scale, slope);
        if (SCORED) slope = user_score_gradient(words, ignored.flags, self.at(i), scores[i] * scale, slope);
        if (SCORED && CUT && !visible.has(i)) slope = 0;
        p[i % 2] = weight * kept, ds[i % 2] = slope;
        if (i % 2) weights[i / 2] = rounded_pair(p[0], p[1]), slopes[i / 2] = rounded_pair(ds[0], ds[1]);
    }
}

/* Starts S and dP. */
TP_INLINE void start_products(const Consumer &self, float (&scores)[SCORES], float (&grads)[SCORES]) {
    if (ADDS_QUERIES) take_turn(self.warp);
    mma_begin();
    self.start_scores<QK_SIZE>(scores, 0);
    mma_commit();
    self.await(1);
    mma_begin();
    self.start_scores<V_SIZE>(grads, 1);
    mma_commit();
    if (ADDS_QUERIES) pass_turn(self.warp);
}

/* With no score function, P can take the scores' place while dP is made. */
TP_INLINE void weigh_early(const Consumer &self, const OfScores &lse, float (&scores)[SCORES]) {
    mma_wait<1>();
    mma_pin(scores);
#pragma unroll
    for (int i = 0; i < SCORES; i++) scores[i] = self.probability(i, scores[i], lse[i]);
}

/* dV += P' dO and dK += dS' Q, or dQ += dS K. A share of dQ comes last, when the other consumer has its dS. */
TP_INLINE void add_products(Consumer &self, QueryGradient &queries, unsigned (&weights)[WEIGHTS],
                            unsigned (&slopes)[WEIGHTS], float (&sums)[QK_SIZE / 2], float (&value_sums)[V_SIZE / 2]) {
    float share[32];
    if (ADDS_QUERIES) queries.exchange(self, slopes);
    mma_pin(slopes), mma_pin(sums);
    if (BY_KEYS) mma_pin(weights), mma_pin(value_sums);
    if (ADDS_QUERIES) take_turn(self.warp);
    mma_begin();
    if (BY_KEYS) self.start_sums(value_sums, weights, 1);
    self.start_sums(sums, slopes, 0);
    mma_commit();
    if (ADDS_QUERIES) queries.start(self, share), pass_turn(self.warp);
    mma_wait<ADDS_QUERIES>();
    mma_pin(sums), self.release(0);
    if (BY_KEYS) mma_pin(value_sums), self.release(1);
    if (!ADDS_QUERIES) return;
    mma_wait<0>();
    mma_pin(share), self.scores_done();
    queries.add(self, share);
}

TP_INLINE void consume(const tp_attention_arguments &arguments, int warp) {
    Consumer self = {arguments, warp};
    QueryGradient queries;
    if (ADDS_QUERIES && warp >= 4) pass_turn(warp);
    while (self.next_job()) {
        RowStatistics rows = statistics_of(self);
        SourceGradients sources;
        float sums[QK_SIZE / 2] = {}, value_sums[V_SIZE / 2] = {};
        for (; self.job.steps; self.cursor.advance()) {
            float scores[SCORES], grads[SCORES];
            self.begin_step();
            start_products(self, scores, grads);
            Visible visible = self.visible();
            OfScores lse(rows.lse, mailbox().lse[self.cursor.stage]);
            if (!SCORED) weigh_early(self, lse, scores);
            OfScores delta(rows.delta, mailbox().delta[self.cursor.stage]);
            if (!SCORED) self.hold_back_wait(scores, 1);
            mma_wait<0>();
            mma_pin(scores), mma_pin(grads);
            if (!BY_KEYS) self.release(1);
            if (!ADDS_QUERIES) self.scores_done();

            unsigned weights[WEIGHTS], slopes[WEIGHTS];
            if (self.step.kind == VISITED)
                differentiate<false>(self, lse, delta, visible, scores, grads, weights, slopes, sources);
            else
                differentiate<true>(self, lse, delta, visible, scores, grads, weights, slopes, sources);
            add_products(self, queries, weights, slopes, sums, value_sums);
        }
        sources.finish(self);
        if (ADDS_QUERIES) queries.await_sender(self);
        if (BY_KEYS) self.store(1, value_sums, {1, 1});
        self.store(0, sums, {arguments.scale, arguments.scale});
    }
    if (ADDS_QUERIES && warp < 4) take_turn(warp);
    if (ADDS_QUERIES) queries.dismiss_sender(self);
    stores_wait<0>();
}
