/* How the pass by keys makes each step's share of dQ = dS K, which the TMA adds to float32 sums in device memory.
 *
 * The consumers exchange dS' through two buffers, and each then makes 64 x 64 of the share from all 128 keys. A warp
 * writes a buffer again only after it has waited for the next step's dS, which the others store after they have
 * finished with this one's. The share leaves through the consumer's slots and its sender (kernel.h). */
#include "attention/consumer.h"

struct QueryGradient {
    static constexpr bool BY_COLUMNS = QK_SIZE > 64; /* or the consumers split it by queries */
    unsigned parity = 1;

    TP_METHOD unsigned buffer() const { return address_of(shared) + SLOPES_AT + parity * SLOPES_BYTES; }

    TP_METHOD void exchange(const Consumer &self, const unsigned (&slopes)[SCORES / 2]) {
        parity ^= 1;
#pragma unroll
        for (int panel = 0; panel < STEP / 64; panel++)
            store_panel(buffer() + (panel * TILE + 16 * self.warp) * ROW_BYTES, slopes + 16 * panel);
        warp_arrive(mailbox().slopes);
    }

    TP_METHOD void start(const Consumer &self, float (&sums)[32]) const {
        unsigned own = self.warp / 4 * TILE * ROW_BYTES;
        tp_ulong a = mma_descriptor(buffer() + (BY_COLUMNS ? 0 : own), TILE * ROW_BYTES);
        tp_ulong b = mma_descriptor(kept_at(self.job_number % JOBS, 0) + (BY_COLUMNS ? own : 0), TILE * ROW_BYTES);
        barrier_wait(address_of(&mailbox().slopes), parity);
        copy_fence(); /* here, and not after the stores, since other products are running by now */
        mma_begin();
#pragma unroll
        for (int k = 0; k < TILE / 16; k++) mma_transposed(sums, a + k * ROW_BYTES, b + k * ROW_BYTES, k);
        mma_commit();
    }

    /* Odd rows store their columns in another order, which spreads a store over all the banks. */
    TP_METHOD static void fill(unsigned to, const float *sums) {
        int row = lane() / 4, odd = row % 2;
        to += row * ROW_BYTES + ((4 * odd + lane() % 4 / 2) ^ row) * 16 + lane() % 2 * 8;
#pragma unroll
        for (int i = 0; i < 16; i += 2)
            asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"((to ^ i / 4 * 32) + row_of(i) * 8 * ROW_BYTES),
                         "f"(odd ? sums[i ^ 8] : sums[i]), "f"(odd ? sums[i + 1 ^ 8] : sums[i + 1])
                         : "memory");
    }

    TP_METHOD static void post(const Consumer &self, Share share) {
        if (threadIdx.x % 128 == 0) mailbox().shares[self.warp / 4] = share;
        warp_arrive(mailbox().slots[self.warp / 4].full);
    }

    /* Waits until the share of this step has left the slots, or that of one step `ago`. */
    TP_METHOD void await_sender(const Consumer &self, unsigned ago = 0) const {
        barrier_wait(address_of(&mailbox().slots[self.warp / 4].empty), parity ^ ago);
    }

    TP_METHOD void add(const Consumer &self, const float (&sums)[32]) const {
        await_sender(self, 1);
        stores_wait<0>(); /* the last job's results */
        __syncwarp();
        fill(slot_at(self.warp, 0), sums), fill(slot_at(self.warp, 1), sums + 16);
        int own = self.warp / 4 * 64;
        post(self, {self.job.batch, self.step.head, self.step.first + (BY_COLUMNS ? 0 : own), BY_COLUMNS ? own : 0});
    }

    TP_METHOD static void dismiss_sender(const Consumer &self) { post(self, {-1}); }
};
