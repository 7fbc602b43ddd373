/* Functions of a weight that one run of a program leaves for the next. See precompute.c. */
#ifndef TP_PRECOMPUTE_H
#define TP_PRECOMPUTE_H

#include "compiler/program.h"

/* Rewrites the finished graph of a program whose slots have their bindings. */
tp_status tp_precompute(tp_program *program);
/* Whether the node gives the same bits in any kernel, with FMA or without, and does nothing else (repeatable.c). */
bool tp_is_repeatable(const tp_graph *graph, const tp_node *node);

/* ---- refresh.c ---- */

/* Notes how the values are made: by these nodes, from the last values of the slots in `sources`. */
tp_status tp_precomputed_cut(tp_program *program, int node_count, const int *nodes, int source_count,
                             const int *sources);
/* Once the program has its plan: binds the values to their places, and builds the plan that refreshes them. */
tp_status tp_precomputed_load(tp_program *program);
/* What the arena holds after a run of the program; zero for nothing that can be trusted. */
tp_hash tp_precomputed_stamp(const tp_program *program);
/* Before a run: makes the values, unless the stamp that was `found` says that they are there. */
tp_status tp_precomputed_refresh(const tp_program *program, tp_hash found, char *arena);
void tp_precomputed_free(tp_precomputed *precomputed);

#endif
