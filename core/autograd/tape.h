/* The tape: what ops record so that a backward pass can differentiate them. */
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
    tp_tensor *tensor; /* counted; may be NULL */
    int64_t version;
} tp_tape_saved;

typedef struct {
    int token, output;
} tp_tape_hook;

/* What a rule needs to know about its op's arguments. */
typedef struct {
    int op, dim;
    unsigned dims;
    int64_t first, step;
    double real;
    int order[TP_MAX_RANK];
    tp_layout layout;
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

/* Whether the tape is on and one of `inputs` needs a gradient. */
bool tp_tape_listens(int count, tp_tensor *const *inputs);
/* If tp_tape_listens, makes the entry the history of its floating outputs. */
tp_status tp_tape_record(const tp_tape_entry *entry);
/* The same in two parts, for an op that may not fail once it has changed something. Release the node, or attach it. */
tp_tape_node *tp_tape_prepare(const tp_tape_entry *entry);
void tp_tape_attach(tp_tape_node *node, tp_tensor *const *outputs);
/* The usual case: one input and one output. Returns `y`, or NULL if that is NULL or recording fails. */
tp_tensor *tp_tape_simple(const char *name, tp_gradient_rule *rule, tp_tensor *x, tp_tensor *y,
                          const tp_tape_notes *notes);

static inline bool tp_wanted(const tp_tape_node *node, int input) { return node->inputs[input].edge.node; }
static inline tp_tensor *tp_saved(const tp_tape_node *node, int index) { return node->saved[index].tensor; }

/* A counted edge to x's history or to its leaf's node; no node if it needs no gradient. */
tp_status tp_tape_edge(tp_tensor *x, tp_edge *edge);
void tp_tape_release(tp_tape_node *node);
void tp_tape_drop_saved(tp_tape_node *node);

/* ---- Views ---- */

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
    tp_gradient_rule *view_rule; /* of a view of the input's storage with the layout in the notes */
} tp_gradient_ops;

extern const tp_gradient_ops *tp_tape_ops;
/* Called once, as the library loads. */
void tp_tape_install(const tp_gradient_ops *ops);

#endif
