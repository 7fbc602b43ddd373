/* A program is a traced function: its plan, and how each call's tensors are bound to the plan's slots. */
#ifndef TP_PROGRAM_H
#define TP_PROGRAM_H

#include "compiler/plan.h"

/* A tensor that is looked up on every run: an argument, or the .grad that a tensor has on entry. */
typedef struct {
    int slot;         /* -1 if it is empty */
    tp_layout layout; /* its offset counts from the start of the slot */
    bool requires_grad;
    int argument; /* or -1 */
    int gradient; /* the tp_gradient whose entry value it is, or -1 */
} tp_input;

/* A tensor that the function reached through an upvalue, as it was. */
typedef struct {
    tp_tensor *tensor; /* counted */
    int64_t storage;
    tp_layout layout;
    bool requires_grad;
} tp_capture;

/* A tensor to make after each run: a view of a slot. */
typedef struct {
    int slot; /* -1 if it is empty */
    tp_layout layout;
} tp_output;

/* A .grad that the function read or set. */
typedef struct {
    tp_tensor *owner; /* counted; NULL for an argument */
    int argument;
    bool on_entry;
    enum { TP_GRAD_KEPT, TP_GRAD_CLEARED, TP_GRAD_REPLACED } on_exit;
    tp_output output;
    tp_tensor *next; /* during a run, what .grad becomes; the scope holds it */
} tp_gradient;

static inline tp_tensor *tp_gradient_owner(const tp_gradient *gradient, tp_tensor *const *arguments) {
    return gradient->owner ? gradient->owner : arguments[gradient->argument];
}

typedef struct {
    enum { TP_BIND_NOTHING, TP_BIND_CAPTURED, TP_BIND_INPUT, TP_BIND_FRESH, TP_BIND_ARENA } kind;
    bool written;
    bool reused; /* a gradient: reuse the last run's storage if nobody else holds it */
    int64_t bytes;
    int64_t staged_at;   /* where the staging block holds it during a run, or -1: bound by address */
    int64_t pinned;      /* an input that is also captured: the id of that storage, else 0 */
    tp_storage *storage; /* counted if captured or reused; else only set during a run */
    int64_t start;       /* bytes into the storage, or the arena */
} tp_binding;

enum { TP_KEPT_GRAPHS = 4 };

typedef struct tp_precomputed tp_precomputed;

struct tp_program {
    tp_graph graph;
    tp_plan *plan;
    tp_arena *arena;
    tp_precomputed *precomputed; /* or NULL */
    int argument_count;
    TP_ARRAY(tp_input) inputs;
    TP_ARRAY(tp_capture) captures;
    TP_ARRAY(tp_gradient) gradients;
    TP_ARRAY(tp_output) results;
    tp_binding *bindings; /* per slot */
    char **addresses;     /* per slot */
    int *sharing;         /* room for every slot, for the search for overlaps */
    int64_t staging_bytes;
    tp_block *staging;
    tp_hash bound; /* of the addresses that the plan was last given */
    struct {
        tp_hash addresses;
        void *graph;
        int64_t meeting; /* with collectives: the one at which the ranks captured it */
    } graphs[TP_KEPT_GRAPHS];
    int64_t graphs_made;
    bool uncapturable; /* the device can make no graph of it */
    int collective_count;
    uint32_t collectives; /* a hash of them, which is the same on every rank */
};

struct tp_arena {
    int references;
    tp_block *blocks[TP_DEVICE_LIMIT];
    int64_t bytes[TP_DEVICE_LIMIT];
    tp_hash stamps[TP_DEVICE_LIMIT]; /* see tp_precomputed_stamp */
};

#endif
