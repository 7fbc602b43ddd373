/* probe/ holds what tp.explain, tp.bench, tp.profile and tp.kernel need from the core. It may use every other folder,
 * and none uses it.
 *
 * This header describes one launch. */
#ifndef TP_PROBE_WORK_H
#define TP_PROBE_WORK_H

#include "compiler/plan.h"
#include "probe/describe.h"

/* Appends to `list` the launch's kind, name, device, place, ops, shape, bytes and flops, and for a generated kernel its
 * schedule and why its group ended. With `seen`, which starts empty, also its code; a function that came before has
 * only "code_of", the position of that launch from 1. */
tp_status tp_describe_work(json_t *list, const tp_event *event, tp_table *seen);

#endif
