/* The compiler: turns graphs into plans, and runs them. A plan is steps in order, and a buffer for every value.
 * Ops come in through record.h, passes.h lists the passes, and program.h adds what a compiled function needs.
 *
 * This folder uses base/, runtime/ and ir/. It reaches a backend only through the table in ir/backend.h. */
#ifndef TP_PLAN_H
#define TP_PLAN_H

#include "compiler/kernel.h"

typedef struct {
    bool exact, unfused;
    bool specialize;   /* it will run many times: worth compiling kernels for their sizes */
    tp_device offline; /* if not 0, plans and compiles for this device instead, and the plan cannot run */
    bool rebinds;      /* it is bound anew while a device graph is captured, so it can have no table of arguments */
    bool rehearsal;    /* it is made only so that its kernels are checked: see tp_rehearse */
} tp_plan_options;

/* A loaded function, shared by the kernels of one signature (functions.c). */
struct tp_function {
    int references;
    tp_device device;
    tp_hash key;
    bool permanent; /* it stays loaded even with no references */
    bool loaded, loading;
    tp_module module;
};

/* One kernel of a step, or its call or evaluated node. */
typedef struct {
    tp_kernel kernel;
    int node_count, *nodes;  /* materialized, in order; none for a kernel that finishes a side output */
    const char *why_unfused; /* why it was not fused with a reader, if one was tried */
    const tp_node *product;  /* the call that runs the kernel as its epilogue, or NULL */
    tp_epilogue epilogue;
} tp_subkernel;

typedef enum { TP_STEP_KERNEL, TP_STEP_CALL, TP_STEP_EVALUATE, TP_STEP_COPY } tp_step_kind;

typedef struct {
    tp_step_kind kind;
    int place;
    int subkernel_count; /* 0 for a copy; more than 1 for a list of kernels */
    tp_subkernel **subkernels;

    tp_function *function;
    int64_t blocks;
    int argument_count;
    int64_t *arguments;
    int64_t table_at; /* a list's, in arguments */

    tp_call call;
    bool prepared;
    int workspace; /* a value, or -1 */

    int from, to; /* a copy's values */
} tp_step;

/* A value's memory. Values written in place share that of their owner, whose other fields describe it. */
typedef struct {
    int64_t bytes;
    int owner;      /* the value whose memory it takes over in place, or itself */
    int slot;       /* whose memory it is, or -1 for the arena */
    int64_t offset; /* in the arena */
    int born, dies; /* the first and last step that touch it; -1 if none does */
} tp_buffer;

typedef struct {
    const tp_graph *graph;
    tp_device device;
    tp_plan_options options;
    TP_ARRAY(tp_step) steps;
    TP_ARRAY(tp_buffer) buffers; /* per value: the graph's, then the plan's own */
    tp_program_stats stats;
    int64_t carried_bytes; /* at the start of the arena, for the slots that are there */
    bool *slot_used;
    char **addresses; /* per value, once bound */
    int64_t table_length;
    tp_block *table;
    TP_ARRAY(void *) owned;
} tp_plan;

/* Rewrites a finished graph to hold less at its peak, by moving up to `share` of what its calls move (recompute.c). */
tp_status tp_graph_recompute(tp_graph *graph, double share);
/* Plans the work behind the graph's wanted slots, and compiles it. The graph must outlive the plan. */
tp_plan *tp_plan_build(const tp_graph *graph, const tp_plan_options *options);
/* Sets the addresses for later runs: one per slot, and an arena of the size in the plan's stats. Not capturable. */
tp_status tp_plan_bind(tp_plan *plan, char *const *slots, char *arena);
tp_status tp_plan_run(tp_plan *plan);
/* The same as the whole of a device graph, which starts only when all earlier work is done. */
tp_status tp_plan_run_captured(tp_plan *plan);
/* Lets go of the graph, of device memory and of what the calls prepared, so that the plan can be kept for later. */
void tp_plan_detach(tp_plan *plan);
/* Gives a detached plan, which is not specialized, a graph with the same structure: takes its constants and prepares
 * its calls. False if a call fails or now needs more workspace; the plan can then only be freed. */
bool tp_plan_attach(tp_plan *plan, const tp_graph *graph);
void tp_plan_free(tp_plan *plan);
/* The generated function's name, the routine's, or the op's. */
const char *tp_step_name(const tp_plan *plan, const tp_step *step);

/* A call node's operand as a routine sees it, in a storage that starts at `data` and has that alignment. */
tp_array tp_array_of(const tp_operand *operand, char *data, int alignment);

/* Loops this short run faster in a backend's evaluator than it can start a kernel. */
enum { TP_EVALUATE_UP_TO = 8192 };

/* ---- The kernel cache (functions.c) ---- */

/* Writes a new function's module. Its source is on the heap, and the cache frees it. */
typedef tp_status tp_generator(const void *context, tp_function *function);
/* The permanent function for `key`, perhaps not yet loaded. The first time, it is made at the start of `bytes` zeroed
 * bytes, where the caller may keep more, and passed to `generate`. */
tp_function *tp_function_cached(tp_device device, tp_hash key, size_t bytes, tp_generator *generate,
                                const void *context);

/* A counted function for the kernel's signature, with source but perhaps not yet loaded. */
tp_function *tp_function_for(tp_device device, const tp_kernel *kernel);
/* Compiles, all at once, those that are not loaded. The list may hold NULLs and repeats. */
tp_status tp_functions_load(int count, tp_function *const *list);
void tp_function_release(tp_function *function);

/* ---- Watching ---- */

/* Work on a device: a step of a plan, or with a NULL step one eager op. */
typedef struct {
    tp_device device;
    const char *name;
    int place;
    const tp_plan *plan;
    const tp_step *step;
    const tp_node *node;     /* an eager op's */
    const tp_kernel *kernel; /* with its function; NULL unless that op is a generated kernel */
    const tp_function *function;
} tp_event;

/* If set, called before and after each. Programs then launch their steps one by one instead of as a device graph. */
extern void (*tp_observer)(const tp_event *event, bool after);

#endif
