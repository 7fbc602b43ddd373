/* The caching allocator. Each device keeps the segments that it got from its backend, cut into blocks; free blocks
 * merge with their neighbours and wait in bins by size. Small and large requests use separate segments, so that a
 * long-lived scalar cannot pin a gigabyte. */
#include "runtime/device.h"
#include "runtime/free_list.h"

enum { ALIGNMENT = 512, MIB = 1 << 20, SMALL = MIB, BINS = 64 };
static const int64_t FIRST_SOFT_LIMIT = 256LL * MIB;

struct tp_block {
    tp_device device;
    bool free, small;
    char *data;
    int64_t bytes;
    tp_block *left, *right;    /* neighbours in the segment */
    tp_block *previous, *next; /* in its bin, while free */
};

typedef struct {
    tp_memory_stats stats;
    int64_t limit, soft_limit;
    tp_block *bins[2][BINS]; /* by `small`, then by the size's leading bit */
} Pool;

static Pool pools[TP_DEVICE_LIMIT];
static tp_free_list free_blocks;
static int64_t until_failure = -1;
static bool pressed;

static tp_block **bin_of(const tp_block *block) {
    return &pools[block->device].bins[block->small][63 - __builtin_clzll((uint64_t)block->bytes)];
}

static void shelve(tp_block *block) {
    tp_block **bin = bin_of(block);
    block->free = true;
    block->previous = NULL;
    block->next = *bin;
    if (*bin) (*bin)->previous = block;
    *bin = block;
}

static void unshelve(tp_block *block) {
    block->free = false;
    *(block->previous ? &block->previous->next : bin_of(block)) = block->next;
    if (block->next) block->next->previous = block->previous;
}

/* The best fit among the first few blocks of the first bin that has any. */
static tp_block *find(const tp_block *wanted) {
    tp_block **end = pools[wanted->device].bins[wanted->small] + BINS;
    for (tp_block **bin = bin_of(wanted); bin < end; bin++) {
        tp_block *best = NULL;
        int seen = 0;
        for (tp_block *block = *bin; block && seen < 64; block = block->next, seen++) {
            if (block->bytes == wanted->bytes) return block;
            if (block->bytes > wanted->bytes && (!best || block->bytes < best->bytes)) best = block;
        }
        if (best) return best;
    }
    return NULL;
}

void tp_memory_trim(tp_device device) {
    for (int i = 0; i < 2 * BINS; i++) {
        for (tp_block *block = pools[device].bins[i / BINS][i % BINS], *next; block; block = next) {
            next = block->next;
            if (block->left || block->right) continue;
            unshelve(block);
            tp_device_api_of(device)->free(device, block->data);
            pools[device].stats.reserved -= block->bytes;
            free(block);
        }
    }
}

static tp_block *new_segment(const tp_block *wanted) {
    const tp_device_api *api = tp_device_api_of(wanted->device);
    tp_block *block = tp_calloc(1, sizeof *block);
    if (!block) return NULL;
    *block = *wanted;
    block->bytes = tp_round_up(wanted->bytes, 2LL * MIB);
    void *data = NULL;
    tp_status status = api->allocate(block->device, block->bytes, &data);
    if (status == TP_OUT_OF_MEMORY) {
        tp_memory_trim(block->device);
        status = api->allocate(block->device, block->bytes, &data);
    }
    if (status) {
        free(block);
        return NULL;
    }
    block->data = data;
    pools[block->device].stats.reserved += block->bytes;
    return block;
}

/* Leaves `block` with `bytes` if the rest is worth keeping apart. */
static void cut(tp_block *block, int64_t bytes) {
    if (block->bytes - bytes < (block->small ? ALIGNMENT : SMALL)) return;
    tp_block *rest = tp_free_list_pop(&free_blocks, sizeof *rest);
    if (!rest) return;
    *rest = *block;
    rest->data += bytes;
    rest->bytes -= bytes;
    rest->left = block;
    if (block->right) block->right->left = rest;
    block->right = rest;
    block->bytes = bytes;
    shelve(rest);
}

static const char *size_text(int64_t bytes) {
    if (bytes < MIB) return tp_brief("%d bytes", (int)bytes);
    return bytes < 1024LL * MIB ? tp_brief("%.1f MiB", (double)bytes / MIB)
                                : tp_brief("%.2f GiB", (double)bytes / MIB / 1024);
}

static tp_block *out_of_memory(tp_device device, int64_t bytes) {
    const Pool *pool = &pools[device];
    tp_set_error(TP_OUT_OF_MEMORY, "out of memory on %s: %s asked for, with %s in use%s", tp_device_name(device),
                 size_text(bytes), size_text(pool->stats.live),
                 pool->limit ? tp_brief(" and a limit of %s", size_text(pool->limit)) : "");
    return NULL;
}

tp_block *tp_allocate(tp_device device, int64_t bytes) {
    Pool *pool = &pools[device];
    tp_block wanted = {.device = device, .small = bytes < SMALL, .bytes = tp_round_up(tp_max(bytes, 1), ALIGNMENT)};
    if (until_failure >= 0 && until_failure-- == 0) return out_of_memory(device, bytes);
    if (pool->limit && pool->stats.live + wanted.bytes > pool->limit) return out_of_memory(device, bytes);

    tp_block *block = find(&wanted);
    if (block) unshelve(block);
    if (!block) block = new_segment(&wanted);
    if (!block) return tp_last_status() == TP_OUT_OF_MEMORY ? out_of_memory(device, bytes) : NULL;
    cut(block, wanted.bytes);
    pool->stats.live += block->bytes;
    pool->stats.peak = tp_max(pool->stats.peak, pool->stats.live);
    pressed |= pool->stats.live > tp_max(pool->soft_limit, FIRST_SOFT_LIMIT);
    return block;
}

static void absorb_right(tp_block *block) {
    tp_block *right = block->right;
    block->bytes += right->bytes;
    block->right = right->right;
    if (block->right) block->right->left = block;
    tp_free_list_push(&free_blocks, right);
}

void tp_deallocate(tp_block *block) {
    if (!block) return;
    pools[block->device].stats.live -= block->bytes;
    if (block->right && block->right->free) {
        unshelve(block->right);
        absorb_right(block);
    }
    if (block->left && block->left->free) {
        block = block->left;
        unshelve(block);
        absorb_right(block);
    }
    shelve(block);
}

char *tp_block_data(const tp_block *block) { return block->data; }
bool tp_memory_pressed(void) { return pressed; }

void tp_memory_collected(void) {
    pressed = false;
    for (int device = 0; device < TP_DEVICE_LIMIT; device++)
        pools[device].soft_limit = pools[device].stats.live / 5 * 7;
}

void tp_memory(tp_device device, tp_memory_stats *stats) { *stats = pools[device].stats; }
void tp_memory_reset_peak(tp_device device) { pools[device].stats.peak = pools[device].stats.live; }
void tp_memory_set_limit(tp_device device, int64_t bytes) { pools[device].limit = bytes; }
void tp_memory_fail_after(int64_t count) { until_failure = count; }
