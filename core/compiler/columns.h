/* The columns of a product that a kernel reads, and the product of those columns alone. */
#ifndef TP_COLUMNS_H
#define TP_COLUMNS_H

#include "compiler/plan.h"

typedef struct {
    int64_t first, count;
} tp_columns;

static inline int64_t tp_column_count(const tp_node *product) { return tp_node_output(product)->map.size[2]; }

/* Sets the epilogue's parts, swap and accesses, and gives the columns that its kernel reads of the product. Those are
 * none unless it reads in a way that tp_epilogue can describe. */
tp_columns tp_find_columns(const tp_plan *plan, const tp_node *product, tp_epilogue *epilogue);
/* A node that computes only these columns, and lives as long as the plan; NULL if memory runs out. */
const tp_node *tp_narrow_product(tp_plan *plan, const tp_node *product, tp_columns columns);

#endif
