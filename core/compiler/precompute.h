/* Functions of a weight that one run of a program leaves for the next. See precompute.c. */
#ifndef TP_PRECOMPUTE_H
#define TP_PRECOMPUTE_H

#include "compiler/program.h"

/* Rewrites the finished graph of a program whose slots have their bindings. */
tp_status tp_precompute(tp_program *program);
/* Once the program has its plan: builds the plan that refreshes the values, and counts them in the arena's size. */
tp_status tp_precomputed_load(tp_program *program);
/* What the arena holds after a run of the program; zero for nothing that can be trusted. */
tp_hash tp_precomputed_stamp(const tp_program *program);
/* Before a run: makes the values, unless the stamp that was `found` says that they are there. */
tp_status tp_precomputed_refresh(const tp_program *program, tp_hash found, char *temporaries);
void tp_precomputed_free(tp_precomputed *precomputed);

#endif
