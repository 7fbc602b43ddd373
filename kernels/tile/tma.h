/* The Tensor Memory Accelerator (TMA). A tensor map describes a matrix in device memory and the box that one copy
 * moves. `x` runs along its contiguous axis. Loads fill in zeros past the edge, and stores clip. */
#include "dtypes.h"
#include "tensor_map.h"
#include "warp.h"

TP_INLINE void map_prefetch(const tp_tensor_map &map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

TP_INLINE void box_load(unsigned to, const tp_tensor_map &map, int x, int y, unsigned barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(&map), "r"(x), "r"(y), "r"(barrier)
                 : "memory");
}

/* Writes the box, and signals the barrier, at the same offsets in each block of the mask. */
TP_INLINE void box_multicast(unsigned to, const tp_tensor_map &map, int x, int y, unsigned barrier, unsigned blocks) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                 "l"(&map), "r"(x), "r"(y), "r"(barrier), "h"((unsigned short)blocks)
                 : "memory");
}

/* Copies a run of bytes, with no map. Both addresses and the size are multiples of 16. */
TP_INLINE void bulk_load(unsigned to, const void *from, int bytes, unsigned barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier)
                 : "memory");
}

TP_INLINE void box_prefetch(const tp_tensor_map &map, int x, int y) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x), "r"(y));
}

TP_INLINE void box_store(const tp_tensor_map &map, int x, int y, unsigned from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(x),
                 "r"(y), "r"(from)
                 : "memory");
}

/* The same for a map of four dimensions. */
TP_INLINE void box_load(unsigned to, const tp_tensor_map &map, int x, int y, int z, int w, unsigned barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
                 "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier)
                 : "memory");
}

TP_INLINE void box_store(const tp_tensor_map &map, int x, int y, int z, int w, unsigned from) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
                 "r"(x), "r"(y), "r"(z), "r"(w), "r"(from)
                 : "memory");
}

/* Adds a box of float32 to device memory, each element atomically. It counts as a store. */
TP_INLINE void box_add(const tp_tensor_map &map, int x, int y, int z, int w, unsigned from) {
    asm volatile("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
                 :
                 : "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(from)
                 : "memory");
}

TP_INLINE void stores_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/* Waits until all but the latest PENDING groups of this thread's stores have left shared memory. */
template <int PENDING> TP_INLINE void stores_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

/* Orders this thread's accesses to shared memory before the TMA's. */
TP_INLINE void copy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
