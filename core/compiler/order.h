/* The tasks that order.c turns into steps, and to which side_outputs.c adds. */
#ifndef TP_ORDER_H
#define TP_ORDER_H

#include "compiler/passes.h"

typedef struct {
    tp_subkernel *subkernel;
    tp_step_kind kind;
    tp_function *function; /* counted; set early for a kernel whose grid depends on its occupancy */
    int order, epoch, place;
    int waiting, reached, first_edge;
    int priority;
    int due;        /* the place in the order at which it is first needed, + 1; 0 until that is known */
    int last_epoch; /* in which the parts that it finishes are worth their memory */
    bool finishes, defers, listable, done;
    bool sends;     /* it starts a collective, or leads to one from the program's inputs alone */
    int next_ready; /* of the same signature, + 1 */
} tp_task;

typedef struct {
    int to, next;
} tp_task_edge;

typedef struct {
    tp_fusion *fusion;
    tp_plan *plan;
    TP_ARRAY(tp_task) tasks;
    TP_ARRAY(tp_task_edge) edges;
    TP_ARRAY(int) prioritized, deferred, batch;
    int *task_of;   /* per group */
    int *maker_of;  /* per value of the graph: the task that finishes it, + 1, if that is not its group's */
    tp_table ready; /* from a signature to its first ready task + 1 */
} tp_ordering;

/* Schedules a kernel from the lowering, or fails if that gave NULL, and copies it into the subkernel. */
tp_status tp_adopt_kernel(tp_plan *plan, tp_subkernel *subkernel, tp_kernel *kernel);
/* Decides whether a kernel that is launched with so many `subkernels` is listed or specialized. */
void tp_finalize_kernel(const tp_ordering *ordering, tp_kernel *kernel, int subkernels);
/* Makes one task wait for another. */
tp_status tp_link_tasks(tp_ordering *ordering, int from, int to);

/* Fixes the kernels' grids, and sees that all parts of side outputs are folded. `functions` has a NULL for each task.
 */
tp_status tp_finish_side_outputs(tp_ordering *ordering, tp_function **functions);
/* The task that the link's reader must wait for: the one that finishes what it reads, or else its maker. */
int tp_awaited_task(const tp_ordering *ordering, const tp_link *link);

#endif
