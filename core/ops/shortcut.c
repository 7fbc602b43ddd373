#include "ops/shortcut.h"

#include "compiler/cache.h"
#include "ops/ops.h"

enum { PLACES = 512 };

static tp_shortcut places[PLACES];

bool tp_shortcut_key(int op, int arity, tp_tensor *const *operands, tp_hash *key) {
    if (!tp_emit_is_plain()) return false;
    tp_hash hash = tp_hash_of((uint64_t)op << 1 | tp_cross_compiling());
    for (int i = 0; i < arity; i++) {
        const tp_tensor *x = operands[i];
        const tp_layout *layout = &x->layout;
        if (x->storage && x->storage->deferred) return false;
        uint64_t misalignment = x->storage ? (uintptr_t)x->storage->data % 16 : UINT8_MAX;
        tp_hash_word(&hash, (uint64_t)layout->device << 32 | (uint64_t)layout->dtype << 24 |
                                (uint64_t)layout->stored << 16 | (uint64_t)layout->rank << 8 | misalignment);
        tp_hash_word(&hash, (uint64_t)(x->storage ? layout->offset : x->number.whole));
        for (int d = 0; d < layout->rank; d++) {
            tp_hash_word(&hash, (uint64_t)layout->shape[d]);
            tp_hash_word(&hash, (uint64_t)layout->strides[d]);
        }
    }
    *key = hash;
    return true;
}

const tp_shortcut *tp_shortcut_find(tp_hash key) {
    return tp_hash_equal(places[key.high % PLACES].key, key) ? &places[key.high % PLACES] : NULL;
}

void tp_shortcut_add(tp_hash key, const tp_node *node, const tp_layout *result) {
    const tp_recent *launch = tp_recent_find(result->device, node);
    if (launch) places[key.high % PLACES] = (tp_shortcut){key, *result, *launch};
}

tp_tensor *tp_shortcut_take(const tp_shortcut *shortcut, int arity, tp_tensor *const *operands) {
    tp_tensor *y = tp_result(&shortcut->result);
    if (!y || tp_storage_allocate(y->storage)) return NULL;
    char *data[TP_MAX_ARITY + 1];
    for (int i = 0; i < arity; i++) data[i] = operands[i]->storage ? operands[i]->storage->data : NULL;
    data[arity] = y->storage->data;
    return tp_emit_again(&shortcut->launch, data) ? NULL : y;
}
