/* Attention's forward pass, with the running softmax of FlashAttention (Dao et al., 2022). As in FlashAttention-3 (Shah
 * et al., 2024), a step's softmax runs under the last step's product with V, and under the other consumer's products.
 * That step may be the last job's. */
#include "attention/consumer.h"

/* Of a thread's two rows, to base 2: the level that is subtracted from the scores, and the thread's share of the sum of
 * the weights. The level is the largest score so far. If the weights are to be rounded, it is the next whole number, so
 * that only their exponents depend on it. */
struct Softmax {
    float gain; /* takes a score to base 2 */
    float lift; /* the logarithm of a factor of all weights */
    float level[2] = {-TP_INFINITY, -TP_INFINITY}, total[2] = {0, 0}, shrink[2];

    /* Raises the level to the scores, and sets the factors that bring the earlier sums to it. Gives the logarithms of
     * the weights, perhaps in the scores' place. */
    TP_METHOD void subtract_level(const float (&scores)[SCORES], float (&logarithms)[SCORES]) {
        float peaks[4] = {scores[0], scores[1], scores[2], scores[3]}, shift[2];
#pragma unroll
        for (int i = 4; i < SCORES; i++) peaks[i % 4] = fmaxf(peaks[i % 4], scores[i]);
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float next = row_maximum(fmaxf(peaks[2 * row], peaks[2 * row + 1])) * gain;
            next = fmaxf(level[row], RUN ? ceilf(next) : next);
            shift[row] = next == -TP_INFINITY ? 0 : next;
            shrink[row] = power_of_two(level[row] - shift[row]);
            level[row] = next, total[row] *= shrink[row];
            if (FP8) shift[row] -= lift;
        }
#pragma unroll
        for (int i = 0; i < SCORES; i++) logarithms[i] = fmaf(scores[i], gain, -shift[row_of(i)]);
    }

    TP_METHOD void exponentiate(float (&logarithms)[SCORES], int first = 0, int end = SCORES) {
#pragma unroll
        for (int i = 0; i < SCORES; i++)
            if (i >= first && i < end) total[row_of(i)] += logarithms[i] = power_of_two(logarithms[i]);
    }

    /* A whole number seldom moves. */
    TP_METHOD void rescale(float (&sums)[V_SIZE / 2]) const {
        if (RUN && __all_sync(~0U, shrink[0] == 1 && shrink[1] == 1)) return;
#pragma unroll
        for (int i = 0; i < V_SIZE / 2; i++) sums[i] *= shrink[row_of(i)];
    }
};

/* Rounds each weight by the largest of its RUN keys, of which a thread holds a quarter. */
TP_INLINE void round_weights(const Consumer &self, float (&scores)[SCORES]) {
    constexpr int HELD = RUN > 1 ? RUN / 2 : 4;
    Faults ignored;
#pragma unroll
    for (int first = 0; first < SCORES; first += HELD) {
        float amax[2] = {0, 0};
#pragma unroll
        for (int i = first; i < first + HELD; i++) amax[row_of(i)] = fmaxf(amax[row_of(i)], scores[i]);
        if (RUN > 1) amax[0] = row_maximum(amax[0]), amax[1] = row_maximum(amax[1]);
#pragma unroll
        for (int i = first; i < first + HELD; i++)
            scores[i] = user_rounding(self.arguments.words, ignored.flags, self.at(i), scores[i], amax[row_of(i)]);
    }
}

/* From the product of Q and K to the scores that the softmax takes. */
TP_INLINE void adjust(const Consumer &self, float (&scores)[SCORES], Visible visible, float scale, Faults &faults) {
#pragma unroll
    for (int i = 0; SCORED && i < SCORES; i++)
        scores[i] = to_base_2(user_score(self.arguments.words, faults.flags, self.at(i), scores[i] * scale));
    if (self.step.kind == VISITED) return;
#pragma unroll
    for (int i = 0; i < SCORES; i++) scores[i] = visible.has(i) ? scores[i] : -TP_INFINITY;
}

TP_INLINE void round_and_drop(const Consumer &self, float (&weights)[SCORES], Faults &faults) {
    if (RUN) round_weights(self, weights);
#pragma unroll
    for (int i = 0; DROPS && i < SCORES; i++)
        weights[i] *= user_dropout(self.arguments.words, faults.flags, self.at(i));
}

TP_INLINE unsigned rounded_to_e4m3(float a, float b, float c, float d) {
    unsigned short low, high;
    TP_SATURATE_PAIR("e4m3", low, a, b);
    TP_SATURATE_PAIR("e4m3", high, c, d);
    unsigned four;
    asm("mov.b32 %0, {%1, %2};" : "=r"(four) : "h"(low), "h"(high));
    return four;
}

TP_INLINE void pack(const float (&scores)[SCORES], unsigned (&weights)[WEIGHTS]) {
#pragma unroll
    for (int i = 0; i < WEIGHTS; i++) {
        const float *x = scores + (FP8 ? i / 2 * 8 + i % 2 * 2 : 2 * i);
        weights[i] = FP8 ? rounded_to_e4m3(x[0], x[1], x[4], x[5]) : rounded_pair(x[0], x[1]);
    }
}

/* Steps, in rounds. A round may be `scoring` one step, `weighing` one and `summing` the one before that. */
struct Rounds {
    Consumer &self;
    Faults &faults;
    float scale, factor; /* of the scores, and of the result */
    Softmax softmax;
    float sums[V_SIZE / 2] = {};
    RingCursor<STAGES> values = self.cursor; /* the stage of the next step to be summed */
    float scores[SCORES], logarithms[SCORES];
    unsigned packed[WEIGHTS];

    TP_METHOD Rounds(Consumer &self, Faults &faults, float scale, float factor, float lift)
        : self(self), faults(faults), scale(scale), factor(factor), softmax{SCORED ? 1 : scale * LOG2_E, lift} {}

    /* Waits for the operands. Gives the consumer as it was at the step to be summed. */
    TP_METHOD Consumer begin(bool scoring, bool summing) {
        Consumer behind = self;
        behind.cursor = values;
        if (scoring) self.begin_step();
        if (summing) behind.await(1);
        return behind;
    }

    TP_METHOD void take_scores(Visible visible, float (&to)[SCORES]) {
        mma_pin(scores);
        self.release(0), self.scores_done(), self.cursor.advance();
        adjust(self, scores, visible, scale, faults);
        softmax.subtract_level(scores, to);
    }

    template <class Task = Nothing>
    TP_METHOD void end(const Consumer &behind, const float (&weights)[SCORES], bool weighing, bool summing,
                       Task summed = {}) {
        mma_wait<0>();
        mma_pin(sums), mma_pin(packed);
        if (summing) behind.release(1), values.advance(), summed();
        if (weighing) softmax.rescale(sums), pack(weights, packed);
    }

    /* Weighs the step that it scores. `summed` runs once the sums have the step before. */
    template <class Task = Nothing> TP_METHOD void in_turn(bool scoring, bool summing, Task summed = {}) {
        Consumer behind = begin(scoring, summing);
        take_turn(self.warp);
        mma_pin(packed), mma_pin(sums), mma_pin(scores);
        if (scoring) mma_begin(), self.start_scores<QK_SIZE>(scores, 0), mma_commit();
        if (summing) mma_begin(), behind.start_sums(sums, packed, 1), mma_commit();
        pass_turn(self.warp);
        if (scoring) {
            Visible visible = self.visible();
            summing ? mma_wait<1>() : mma_wait<0>();
            take_scores(visible, scores);
            softmax.exponentiate(scores);
            round_and_drop(self, scores, faults);
            if (summing) behind.hold_back_wait(scores, 1);
        }
        end(behind, scores, scoring, summing, summed);
    }

    /* FP8's products are too short to hide a softmax, so this scores a step ahead of the one that it weighs. A warp
     * stalls while it starts products: if `mixed`, a part of the exponentials follows each instruction. */
    TP_METHOD void ahead(bool scoring, bool weighing, bool summing, bool mixed) {
        constexpr int OF_SCORES = QK_BYTES / 32, PARTS = OF_SCORES + WEIGHTS / 4;
        auto part = [&](int k) __attribute__((always_inline)) {
            if (mixed) softmax.exponentiate(logarithms, k * SCORES / PARTS, (k + 1) * SCORES / PARTS);
        };
        auto later_part = [&](int k) __attribute__((always_inline)) { part(OF_SCORES + k); };
        Consumer behind = begin(scoring, summing);
        mma_pin(packed), mma_pin(sums), mma_pin(scores);
        if (scoring) mma_begin(), self.start_scores<QK_SIZE>(scores, 0, part), mma_commit();
        if (summing) mma_begin(), behind.start_sums(sums, packed, 1, later_part), mma_commit();
        if (mixed) behind.hold_back_wait(logarithms, 1);
        if (weighing && !mixed) softmax.exponentiate(logarithms);
        end(behind, logarithms, weighing, summing);
        if (scoring) take_scores(self.visible(), logarithms);
    }

    /* Writes a job's results, and clears the sums. */
    TP_METHOD void finish(Job job, const Softmax &softmax) {
        Consumer done = self;
        done.job = job;
        float factors[2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float total = row_sum(softmax.total[row]);
            factors[row] = total == 0 ? 0 : __fdividef(factor, total);
            done.write_row(self.arguments.lse, row, (softmax.level[row] + (__log2f(total) - softmax.lift)) * LN_2);
        }
        done.store(0, sums, factors);
        self.slot = done.slot;
#pragma unroll
        for (float &sum : sums) sum = 0;
    }

    /* Runs the consumer's job, and those after it until one has no steps. Returns whether there is such a one. */
    TP_METHOD bool run_in_turns() {
        in_turn(true, false);
        for (;;) {
            while (self.job.steps) in_turn(true, true);
            Job job = self.job;
            Softmax last = softmax;
            auto finish_last = [&]() __attribute__((always_inline)) { finish(job, last); };
            softmax = {softmax.gain, softmax.lift};
            bool more = self.next_job();
            if (self.job.steps <= 0) return in_turn(false, true, finish_last), more;
            in_turn(true, true, finish_last);
        }
    }

    /* Runs at least the consumer's job, and returns whether it has another. */
    TP_METHOD bool run() {
        int steps = self.job.steps;
        if (!FP8 && steps) return run_in_turns();
        for (int i = -1; FP8 && i <= steps; i++) {
            for (; i > 0 && i + 1 < steps; i++) ahead(true, true, true, true);
            ahead(i + 1 < steps, i >= 0 && i<steps, i> 0, false);
        }
        finish(self.job, softmax);
        return self.next_job();
    }
};

TP_INLINE void consume(const tp_attention_arguments &arguments, int warp) {
    Consumer self = {arguments, warp};
    Faults faults;
    float scale = arguments.scale, factor = 1, lift = 0;
    if (FP8)
        scale *= __ldg(arguments.factors), factor = __ldg(arguments.factors + 1), lift = __ldg(arguments.factors + 2);
    if (!FP8 && warp >= 4) pass_turn(warp);
    for (bool more = self.next_job(); more;) more = Rounds(self, faults, scale, factor, lift).run();
    if (!FP8 && warp < 4) take_turn(warp);
    faults.report(arguments.flags);
    stores_wait<0>();
}
