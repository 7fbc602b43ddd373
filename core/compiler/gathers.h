/* Gathers of whole rows, folded into the grouped products that read them. */
#ifndef TP_GATHERS_H
#define TP_GATHERS_H

#include "ir/graph.h"

/* The slots must say which values are wanted. */
tp_status tp_graph_fold_gathers(tp_graph *graph);

#endif
