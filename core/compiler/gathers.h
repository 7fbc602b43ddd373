/* Gathers of whole rows, folded into the grouped products that read them. */
#ifndef TP_GATHERS_H
#define TP_GATHERS_H

#include "ir/graph.h"

/* The slots must say which values are wanted. */
tp_status tp_graph_fold_gathers(tp_graph *graph);
/* Whether the node makes a matrix of this shape, each of whose rows an index picks from its source. */
bool tp_gathers_rows(const tp_node *node, int64_t rows, int64_t cols);
/* How many rows of `cols` the source of such a node has room for. */
int64_t tp_gather_source_rows(const tp_graph *graph, const tp_node *gather, int64_t cols);

#endif
