/* Recent launches of lone pointwise nodes. Lowering a small one again would cost more than launching it. */
#ifndef TP_RECENT_H
#define TP_RECENT_H

#include "ir/backend.h"

enum { TP_RECENT_WORDS = 32 };

/* A launch, with its addresses left open. */
typedef struct {
    tp_device device;
    int argument_count;
    const tp_module *module;
    int64_t blocks;
    signed char operands[TP_RECENT_WORDS]; /* the one whose address each argument counts from, or -1 */
    int64_t arguments[TP_RECENT_WORDS];
} tp_recent;

/* The operands of these nodes name storages that have memory. In `data`, each has the start of its storage. */

/* That of a node with the same kernel and arguments but for addresses, or NULL. It holds until the next tp_recent_add.
 */
const tp_recent *tp_recent_find(tp_device device, const tp_node *node);
/* `function` must last as long as the process. */
void tp_recent_add(tp_device device, const tp_node *node, const tp_function *function, const tp_kernel *kernel,
                   char *const *data);
tp_status tp_recent_launch(const tp_recent *recent, char *const *data);

#endif
