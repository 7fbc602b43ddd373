/* A call that runs a graph of its own: any number of times for a scan (loop.c), or at most once for a branch
 * (branch.c).
 *
 * Operand i of the call is slot i of the graph. Each has the shape (steps, elements), and step t binds the slot to row
 * t, so a row stride of 0 is memory that all steps share. A slot that is both read and written is carried in place. */
#ifndef TP_SUBGRAPH_H
#define TP_SUBGRAPH_H

#include "compiler/plan.h"

typedef struct {
    int references;
    tp_graph graph;
    bool reversed;  /* the last step comes first */
    bool pointwise; /* all steps can be one kernel; see tp_lower_scan */
} tp_subgraph;

/* The values that a slot starts and ends with, or -1. */
typedef struct {
    int input, output;
} tp_slot_values;

/* Copies the listed nodes, which must read only each other and the slots' inputs. It has one reference. */
tp_subgraph *tp_subgraph_new(const tp_graph *from, int node_count, const int *nodes, int slot_count,
                             const tp_slot_values *slots);
void tp_subgraph_release(tp_subgraph *subgraph);
/* The call, less its operands. A branch's first is its flag: one bool. A graph that takes the node must hold it. */
tp_node tp_subgraph_call(tp_subgraph *subgraph, bool branch);

/* The kernel for all steps of a pointwise subgraph, whose nodes are maps of one size that read each other element for
 * element. Its rows are the steps. `graph` has the slots' alignments. The next lowering overwrites the result. */
tp_kernel *tp_lower_scan(const tp_graph *graph, const tp_call *call, bool reversed);

/* Gives each node's guard: the condition without which nothing needs it, as a value; or else a negative number. */
tp_status tp_graph_guards(tp_graph *graph, int *guards);
/* Rewrites a finished graph so that work which only a condition's writes need is skipped when that is false. */
tp_status tp_graph_branch(tp_graph *graph);

#endif
