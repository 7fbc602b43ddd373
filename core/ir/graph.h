/* The intermediate representation: the graph, its index maps (map.h), the op table (op.h), the routines (routines.h)
 * and the interface of a backend (backend.h). This folder uses base/ and runtime/, and runs no kernel.
 *
 * The graph is functional. A value is one version of a storage's bytes; a node reads values through index maps and
 * makes new ones. Nodes are in an order in which they could run. */
#ifndef TP_GRAPH_H
#define TP_GRAPH_H

#include "ir/map.h"

typedef enum {
    TP_BUFFER,  /* element map(i) of a value */
    TP_INDEX,   /* the int64 map(i) itself */
    TP_CONSTANT /* `number`, of dtype int64 or float64 */
} tp_operand_kind;

typedef struct {
    tp_operand_kind kind;
    tp_dtype dtype; /* how the bytes are read or written */
    int value;
    tp_storage *storage; /* stands for `value` until the node is recorded */
    tp_element number;
    tp_map map;
} tp_operand;

typedef enum {
    TP_MAP,      /* out(i) = op(inputs(i)) */
    TP_GATHER,   /* out(i) = element map(i) + pitch * inputs[1](i) of inputs[0] */
    TP_SCATTER,  /* element map(i) + pitch * inputs[1](i) of out takes inputs[0](i); rows may collide, columns not */
    TP_REDUCE,   /* folds inputs[0] along `axis` */
    TP_HADAMARD, /* each run of `cols` positions of inputs[0], times Sylvester's matrix */
    TP_CALL      /* a routine of the backend; its maps are views, dimension for dimension */
} tp_node_kind;

/* What a reduction over rows x cols leaves. */
typedef enum { TP_PER_ROW, TP_PER_COLUMN, TP_TOTAL } tp_axis;

enum { TP_OVERWRITE = -1 }; /* as a scatter's `op`, beside TP_SUM */

typedef struct tp_routine tp_routine;
enum { TP_SETTINGS_BYTES = 88 };

typedef struct {
    tp_node_kind kind;
    int op;           /* a row of the op table, or a reducer */
    tp_dtype compute; /* what the inputs are converted to */
    int64_t count;    /* positions in the loop; never 0 */
    int64_t cols;     /* reduce, scatter: the loop is count / cols rows of this length */
    int64_t pitch;
    tp_axis axis;
    bool cast;       /* an explicit cast, which always rounds */
    bool exact;      /* it rounds as in eager code, in any program */
    bool allows_fma; /* although exact: FMA cannot change it, so the rest of its kernel may use that */
    bool disjoint;   /* writes no element that the nodes before it wrote into the same storage */

    const tp_routine *routine;
    _Alignas(8) char settings[TP_SETTINGS_BYTES];
    int flags_read; /* a bit for each device flag that the call reads or resets */

    int input_count, output_count;
    tp_operand *operands; /* inputs, then outputs */
    int place;            /* see tp_place */
    int epoch;            /* counts the fences before it */
    float late;           /* see tp_trace_make_late */
} tp_node;

typedef struct {
    int64_t bytes;
    int producer;   /* a node, or -1: the value comes from outside or is blank */
    int base;       /* the version that it changes in part, or -1 */
    int slot;       /* the slot that it is the first version of, or -1 */
    bool condition; /* of tp_when_begin: one bool */
} tp_value;

/* A storage that the graph touched. */
typedef struct {
    tp_storage *storage; /* counted */
    int first;           /* its value on entry; -1 if the graph made it */
    int last;
    bool wanted;     /* `last` must be in the storage's memory when the graph has run */
    bool aliased;    /* also reached through another storage, which tp_graph_alias joined to it */
    bool in_arena;   /* it has no storage: the plan gives it a place, where `last` waits for the next run */
    int alignment;   /* of its address in every run, up to 16 */
    int64_t version; /* the storage's, on entry */
} tp_slot;

typedef struct tp_graph {
    int64_t id;
    tp_device device; /* -1 until a node is recorded */
    int epoch;
    bool has_conditions;
    const struct tp_graph *lender; /* while recording: a graph whose results this one may take as inputs */
    TP_ARRAY(tp_node) nodes;
    TP_ARRAY(tp_value) values;
    TP_ARRAY(tp_slot) slots;
    tp_table slot_of; /* from a storage's id to its slot + 1 */
    tp_table known;   /* from the hash of a node to its value + 1 */
} tp_graph;

static inline tp_hash tp_storage_key(const tp_storage *storage) { return tp_hash_of((uint64_t)storage->id); }

void tp_graph_init(tp_graph *graph);
void tp_graph_clear(tp_graph *graph);
/* The storage's slot, made if need be; -1 on failure. */
int tp_graph_slot(tp_graph *graph, tp_storage *storage);
/* A new slot whose storage is an input, or else starts blank. */
int tp_graph_add_slot(tp_graph *graph, tp_storage *storage, bool input);
/* The storage's slot if it has one, else -1. */
int tp_graph_find(const tp_graph *graph, const tp_storage *storage);
/* Makes `storage` another name for a slot of the same size. */
tp_status tp_graph_alias(tp_graph *graph, const tp_storage *storage, int slot);
/* Appends a copy of `node`, whose operands name storages, unless an earlier node computes the same. */
tp_status tp_graph_record(tp_graph *graph, const tp_node *node);
/* Appends a copy of `node`, whose operands name values. Its one output is a new value of so many bytes. Returns the
 * copy, or NULL if memory runs out. */
tp_node *tp_graph_append(tp_graph *graph, tp_node node, int64_t bytes);
/* Reorders the values that are computed from a routine with `sets_layout`, so that they lie as its output does. The
 * slots must say which values are wanted. */
tp_status tp_graph_follow_layouts(tp_graph *graph);
/* Fails, saying that the storage escaped from a trace. */
tp_status tp_graph_escaped(void);

/* Whether so many neighbours make a run of the block schedule. */
static inline bool tp_is_short_run(int64_t length) {
    return length > 1 && length <= TP_LONGEST_RUN && !(length & (length - 1));
}

/* The node that makes `value`; NULL if none does, or if `value` is -1. */
static inline const tp_node *tp_producer_of(const tp_graph *graph, int value) {
    int producer = value < 0 ? -1 : graph->values.at[value].producer;
    return producer < 0 ? NULL : &graph->nodes.at[producer];
}

static inline tp_operand *tp_node_output(const tp_node *node) { return &node->operands[node->input_count]; }
/* The value that a node reads as operand `i`: an input, or the base of an output. Else -1. */
static inline int tp_node_source(const tp_graph *graph, const tp_node *node, int i) {
    const tp_operand *operand = &node->operands[i];
    return operand->kind != TP_BUFFER ? -1
           : i < node->input_count    ? operand->value
                                      : graph->values.at[operand->value].base;
}
#define TP_EACH_SOURCE(graph, node, source)                                                                            \
    for (int i_ = 0, source; i_ < (node)->input_count + (node)->output_count; i_++)                                    \
        if (((source) = tp_node_source(graph, node, i_)) >= 0)
/* A bit for each device flag that a loop node may raise. */
int tp_node_flags_raised(const tp_node *node);
/* Tells a call's routine that one more graph, or one fewer, has the node. */
void tp_node_hold(const tp_node *node, int change);
/* Hashes what the node does to its first `operand_count` operands, leaving out the numbers in its constants. */
void tp_node_hash(const tp_node *node, int operand_count, tp_hasher *hasher);
/* A short name, such as "add", "sum" or "matmul". */
const char *tp_node_name(const tp_node *node);

#endif
