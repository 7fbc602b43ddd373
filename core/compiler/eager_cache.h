/* The cache of eager work. Working out how to run a small op or a fused region costs more than running it, so the
 * answer is kept: a pointwise op's launch, or a region's plan. A key covers all that the answer depends on. Addresses
 * and the numbers in constants are left out, and filled in on each run. */
#ifndef TP_EAGER_CACHE_H
#define TP_EAGER_CACHE_H

#include "compiler/plan.h"

enum { TP_CACHED_ARGUMENTS = 32 };

/* The low byte of a key's first word, which keeps the kinds of key apart. */
enum { TP_KEY_OP, TP_KEY_NODE, TP_KEY_REGION };

/* An argument of a launch that is filled in from an operand. */
typedef struct {
    int argument, operand;
    tp_dtype given, computed; /* a constant's */
    tp_element number;        /* that it had when the launch was added */
} tp_patch;

/* The launch of one pointwise node. */
typedef struct {
    tp_device device;
    const tp_module *module;
    int64_t blocks;
    int argument_count, address_count, constant_count;
    tp_patch addresses[TP_MAX_ARITY + 1], constants[TP_MAX_ARITY];
    int64_t arguments[TP_CACHED_ARGUMENTS]; /* an address counts from the start of its operand's storage */
    tp_layout result;                       /* if it was added under a tp_op_key */
} tp_cached_launch;

/* An op may key its launch by its own operands. It can then find it before it has checked them or made a node. */
typedef struct {
    tp_hash hash;
    const tp_layout *result;
} tp_op_key;

/* For a pointwise node whose operands name storages that have memory. */
tp_hash tp_node_key(tp_device device, const tp_node *node);
/* NULL if absent. It is valid until something is added to the cache. */
const tp_cached_launch *tp_cached_launch_find(tp_hash key);
/* `function` must be permanent. A kernel with too many arguments is left out. */
tp_status tp_cached_launch_add(const tp_op_key *key, const tp_node *node, const tp_function *function,
                               const tp_kernel *kernel);
/* Operand i has the storage that starts at data[i], or is numbers[i]. With no `numbers`, constants stay as they were.
 */
tp_status tp_cached_launch_run(const tp_cached_launch *launch, char *const *data, const tp_element *numbers);

/* Runs one node whose operands name storages, giving memory to those that it makes (eager.c). A `key`, which is
 * optional, must not be in the cache. */
tp_status tp_run_node(tp_device device, const tp_node *node, const tp_op_key *key);
/* Plans a fused region, or finds the plan of one like it, and runs that. Its wanted slots must have memory. */
tp_status tp_run_region(const tp_graph *graph);

#endif
