/* Autograd: the tape that ops record, and the backward pass over it. It knows no op: each node brings its gradient
 * rule, and ops/ hands over the arithmetic between rules (tp_gradient_ops). It may use compiler/ and
 * the layers below that. */
#ifndef TP_TAPE_H
#define TP_TAPE_H

#include "compiler/record.h"

typedef struct tp_tape_node tp_tape_node;

/* Given the gradients of the node's outputs (NULL where none arrived; with one output, never), sets results[i] for
 * each input that tp_wanted. A result may be broadcast or of another dtype: the pass sums and casts it. */
typedef tp_status tp_gradient_rule(const tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results);

typedef struct {
    tp_edge edge; /* no node: no gradient wanted */
    tp_layout layout;
} tp_tape_input;

typedef struct {
    tp_tensor *tensor; /* counted; may be NULL. It has no history, except in a recompute's node */
    int64_t version;
    int input, output; /* which of the node's it is, or -1 */
} tp_tape_saved;

typedef struct {
    int token, output;
} tp_tape_hook;

/* What a rule needs to know about its op's arguments, and what a pass needs to know about the rule. */
typedef struct {
    int op, dim;
    unsigned dims;
    int64_t first, step;
    double real;
    int order[TP_MAX_RANK];
    union {
        tp_layout layout;
        tp_convolution convolution;
    };

    bool view;         /* the output is `layout` over the input's storage, and has no element that the input lacks */
    bool second_order; /* the rule is made of recorded ops, so a pass with create_graph can differentiate it */
    bool saves_casts;  /* saved tensor i is input i, perhaps in another dtype */
} tp_tape_notes;

struct tp_tape_node {
    int references;
    int64_t sequence; /* larger than that of every node it leads to; 0 for a leaf's */
    int64_t trace;    /* the trace that recorded it, or 0 */
    const char *name;
    int place;
    tp_gradient_rule *rule; /* NULL for a leaf's node and for a custom one */
    int token;
    tp_tensor *leaf; /* counted */
    bool recomputes; /* a custom node that saved its tensors with their history */
    bool spent;      /* its saved tensors went with a backward pass */
    int input_count, output_count, saved_count;
    tp_tape_input *inputs;
    tp_tape_saved *saved;
    TP_ARRAY(tp_tape_hook) hooks;
    tp_tape_notes notes;
    tp_tape_node *next_dead;
};

typedef struct {
    const char *name;
    tp_gradient_rule *rule;
    int input_count, output_count, saved_count;
    tp_tensor *const *inputs, *const *outputs, *const *saved; /* inputs and saved may hold NULLs */
    const tp_tape_notes *notes;
} tp_tape_entry;

/* Whether an op must be recorded: gradients are on, and one of `inputs` needs a gradient. */
bool tp_tape_listens(int count, tp_tensor *const *inputs);
/* If tp_tape_listens, makes the entry the history of its floating outputs. */
tp_status tp_tape_record(const tp_tape_entry *entry);
/* The same in two parts, for an op that may not fail once it has changed something. Release the node, or attach it. */
tp_tape_node *tp_tape_prepare(const tp_tape_entry *entry);
void tp_tape_attach(tp_tape_node *node, tp_tensor *const *outputs);
/* The usual case: one input, one output, nothing saved, and a rule that is made of recorded ops. Returns `y`, or NULL
 * if that is NULL or recording fails. */
tp_tensor *tp_tape_simple(const char *name, tp_gradient_rule *rule, tp_tensor *x, tp_tensor *y,
                          const tp_tape_notes *notes);

static inline bool tp_wanted(const tp_tape_node *node, int input) { return node->inputs[input].edge.node; }
static inline tp_tensor *tp_saved(const tp_tape_node *node, int index) { return node->saved[index].tensor; }

/* A counted edge to x's history or to its leaf's node; no node if it needs no gradient. */
tp_status tp_tape_edge(tp_tensor *x, tp_edge *edge);
void tp_tape_release(tp_tape_node *node);
void tp_tape_drop_saved(tp_tape_node *node);

/* Starts each leaf's `first_use` afresh. */
void tp_tape_end_pass(void);
/* A node with one reference and no rule. It is later on the tape than any before it. */
tp_tape_node *tp_tape_new_node(int input_count, int saved_count);

/* ---- Second derivatives (second_order.c) ---- */

/* An alias of a saved tensor with the history that it had when it was saved. NULL on failure. */
tp_tensor *tp_saved_with_history(tp_tape_node *node, int index);
/* An alias of `x`, which `origin` computed without recording. A gradient that reaches it is an error that names `what`,
 * where it would otherwise be lost. */
tp_tensor *tp_tape_dead_end(const tp_tape_node *origin, const char *what, tp_tensor *x);
/* Runs the node's rule so that its results can be differentiated in turn, or else lead to dead ends. */
tp_status tp_record_rule(tp_tape_node *node, tp_tensor *const *grads, tp_tensor **results);

/* ---- Views ---- */

/* The notes of a view that may lie anywhere in the storage of `x`. */
tp_tape_notes tp_strided_notes(const tp_tensor *x, const tp_layout *view);
/* Links `view` to the tensor that `x` is a view of. */
void tp_tape_link_view(tp_tensor *view, tp_tensor *x);
/* Renews the history of a view whose base was written since. */
tp_status tp_tape_refresh(tp_tensor *x);

/* ---- What the ops hand to the tape ---- */

/* The arithmetic that a backward pass needs between rules. */
typedef struct {
    tp_tensor *(*full_like)(const tp_layout *like, double value, tp_dtype dtype);
    tp_tensor *(*sum_to)(tp_tensor *x, const tp_layout *like);
    tp_tensor *(*cast)(tp_tensor *x, tp_dtype dtype);
    tp_tensor *(*clone)(tp_tensor *x);
    tp_tensor *(*add)(tp_tensor *a, tp_tensor *b);
    tp_status (*add_in_place)(tp_tensor *target, tp_tensor *x);
    /* `total` (NULL: zeros), the gradient of a tensor laid out as `whole`, plus `grad` in the part that is `view` */
    tp_tensor *(*add_to_view)(tp_tensor *total, const tp_layout *whole, const tp_layout *view, tp_tensor *grad);
    tp_gradient_rule *view_rule; /* of a view of the input's storage with the layout in the notes */
} tp_gradient_ops;

extern const tp_gradient_ops *tp_tape_ops;
/* Called once, as the library loads. */
void tp_tape_install(const tp_gradient_ops *ops);

#endif
