/* Shortcuts for eager pointwise ops. Operands like those of a recent call have passed the same checks, and give the
 * same layout and the same launch. So the op goes straight there, without promoting, broadcasting or making a node. */
#ifndef TP_SHORTCUT_H
#define TP_SHORTCUT_H

#include "compiler/recent.h"

typedef struct {
    tp_hash key;
    tp_layout result;
    tp_recent launch;
} tp_shortcut;

/* Hashes all that the call depends on but addresses. False if it must make its node, as when that is recorded. */
bool tp_shortcut_key(int op, int arity, tp_tensor *const *operands, tp_hash *key);
const tp_shortcut *tp_shortcut_find(tp_hash key);
/* Notes what the node that has just run for `key` came to, if that was one launch. */
void tp_shortcut_add(tp_hash key, const tp_node *node, const tp_layout *result);
/* The result, with no history yet. */
tp_tensor *tp_shortcut_take(const tp_shortcut *shortcut, int arity, tp_tensor *const *operands);

#endif
