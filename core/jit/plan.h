/* A graph made ready to run: steps in order, and a home in memory for every value. */
#ifndef TP_PLAN_H
#define TP_PLAN_H

#include "jit/backend.h"

typedef struct tp_plan tp_plan;

typedef struct {
    bool exact, unfused;
    bool lasting; /* it will run many times: worth compiling kernels for their sizes */
} tp_plan_options;

/* Plans the work behind the graph's wanted slots, and compiles it. The graph must outlive the plan. */
tp_plan *tp_plan_build(const tp_graph *graph, const tp_plan_options *options);
/* Sets the addresses for later runs: one per slot, and an arena of the size in the plan's stats. Not capturable. */
tp_status tp_plan_bind(tp_plan *plan, char *const *slots, char *arena);
tp_status tp_plan_run(tp_plan *plan);
/* Whether a run touches the slot's memory. */
bool tp_plan_uses(const tp_plan *plan, int slot);
tp_program_stats tp_plan_stats(const tp_plan *plan);
void tp_plan_free(tp_plan *plan);

/* Runs one loop node through a kernel. data[i] is the start of operand i's storage. */
tp_status tp_run_node(tp_device device, const tp_node *node, char *const *data);
/* A call node's operand as a routine sees it, in a storage that starts at `data` and has that alignment. */
tp_array tp_array_of(const tp_operand *operand, char *data, int alignment);

/* Loops this short run faster in a backend's evaluator than it can start a kernel. */
enum { TP_EVALUATE_UP_TO = 8192 };

#endif
