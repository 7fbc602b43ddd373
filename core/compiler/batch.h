/* Batching: one node in the place of many alike. */
#ifndef TP_BATCH_H
#define TP_BATCH_H

#include "ir/graph.h"

/* Whether a node is a loop whose maps can gain a first dimension. */
bool tp_node_batches(const tp_node *node);
/* Makes such a node, or a product of one matrix, do its work `count` times. Operand i moves by strides[i] bytes. */
void tp_node_batch(tp_node *node, int64_t count, const int64_t *strides);

/* Rewrites a finished graph so that equal products under a condition, as an optimiser's are, run as batches. */
tp_status tp_graph_batch(tp_graph *graph);

#endif
