/* Each row's delta = rowsum(P dP), in float32 throughout.
 *
 * It is also rowsum(dO O), which is far cheaper, but O has been rounded. That error is the same along a row, so it adds
 * up in the gradient of a tensor that many of the row's scores read, while their true shares nearly cancel. */
#include "attention/consumer.h"

TP_INLINE void consume(const tp_attention_arguments &arguments, int warp) {
    Consumer self = {arguments, warp};
    Faults ignored;
    while (self.next_job()) {
        float lse[2], delta[2] = {0, 0};
        self.read_rows(arguments.lse, lse);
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
            self.release(0), self.release(1), self.scores_done();
#pragma unroll
            for (int i = 0; i < SCORES; i++) {
                float weight = self.probability(i, scores[i], binary_lse(lse[row_of(i)]));
                if (DROPS) weight *= user_dropout(arguments.words, ignored.flags, self.at(i));
                if (visible.has(i)) delta[row_of(i)] += weight * grads[i];
            }
        }
#pragma unroll
        for (int row = 0; row < 2; row++) self.write_row(arguments.delta, row, row_sum(delta[row]));
    }
}
