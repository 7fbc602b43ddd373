/* The passes that turn a graph into a plan. In order:
 *
 *   materialize.c  drops dead nodes, and picks the nodes to compute once. Any other is inlined into its readers.
 *   in_place.c     decides which writes happen in place, and orders them after the reads of what they overwrite.
 *   groups.c       merges materialized nodes into groups, each one kernel or one call.
 *   lower.c        turns a group into instructions.
 *   epilogues.c    finds the kernels that can run inside the matrix product that they read.
 *   divide.c       divides a product among readers that each take some of its columns, so that they can too.
 *   side_outputs.c folds the parts in which kernels leave their totals and column results.
 *   order.c        orders the groups, and merges kernels of one signature into lists.
 *   arena.c        gives every temporary value a place in the arena. */
#ifndef TP_PASSES_H
#define TP_PASSES_H

#include "compiler/plan.h"

/* A value in memory that a materialized node reads, through all the nodes inlined into it. */
typedef struct {
    int value;
    int64_t repeat;   /* position i reads element i / repeat, and all elements are read; 0 for any other map */
    bool elementwise; /* it reads each element where the node writes it */
    bool in_order;    /* position i reads element i, perhaps among others */
} tp_read;

typedef enum {
    TP_DATA,     /* `to` reads what `from` made */
    TP_CLOBBER,  /* `to` overwrites what `from` reads */
    TP_DISJOINT, /* they write different parts of one buffer */
    TP_ORDER     /* effects that must keep their order */
} tp_link_kind;

typedef struct {
    tp_link_kind kind;
    int from, to;
    int64_t repeat;        /* as in tp_read */
    int next_in, next_out; /* in the lists of the two groups; -1 ends them */
} tp_link;

typedef struct {
    bool live, materialized;
    bool rounds;      /* its result is rounded to its dtype even inside a kernel */
    bool in_parts;    /* a total that the kernel being lowered finishes */
    bool rides_alone; /* a residual add that its product would take by itself; see epilogues.c */
    int cost;         /* of computing it with all that is inlined */
    int first_read, read_count;
    int side;          /* in a block kernel; see blocks.h */
    int parent;        /* in the union-find forest of groups */
    int next_in_group; /* -1 ends the list */
    int instruction;   /* while its group is lowered */
} tp_node_info;

/* What a group would be to the block schedule. */
typedef struct {
    int runs[2];      /* the longest on each side, in positions of the group's loop; 0 if there is none */
    int64_t line;     /* the columns of the matrix that it transposes or sums down; 0 if it does neither */
    int staged_bytes; /* that it transposes for each position */
    bool impossible, required;
    bool fixed_grain; /* it cannot become part of a longer loop */
} tp_block_traits;

/* The nodes of one kernel or call. It is stored at the index that tp_group_of gives. */
typedef struct {
    int64_t count, cols; /* cols is 0 until a reduction fixes it */
    bool runs_alone, folds_rows, folds_cols, folds_all, transposes;
    bool divided; /* a product, among its readers; see divide.c */
    int size, cost, side_outputs;
    int last_node;
    int first_in, last_in, first_out, last_out;
    int order; /* a topological order of the groups */
    int seen;
    const char *why_unfused;
    tp_block_traits blocks;
} tp_group;

typedef struct {
    tp_plan *plan;
    const tp_graph *graph;
    tp_plan_options options;
    bool failed; /* out of memory */
    tp_node_info *nodes;
    tp_group *groups;
    bool *wanted; /* per value: some slot ends with it */
    TP_ARRAY(tp_read) reads;
    TP_ARRAY(tp_link) links;
    TP_ARRAY(tp_step) first_copies, last_copies;
} tp_fusion;

/* Starts a fusion and its plan. The caller frees both, also after a failure. */
tp_status tp_fusion_begin(tp_fusion *fusion, const tp_graph *graph, const tp_plan_options *options);
/* Frees every array of `fusion`, but not its plan. */
void tp_fusion_free(tp_fusion *fusion);

tp_status tp_materialize_nodes(tp_fusion *fusion);
tp_status tp_assign_buffers(tp_fusion *fusion);
tp_status tp_find_groups(tp_fusion *fusion);
tp_status tp_divide_products(tp_fusion *fusion);
tp_status tp_order_steps(tp_fusion *fusion);
tp_status tp_place_values(tp_plan *plan);

/* The node that a reader of `operand` computes for itself, or -1 if it is in memory or no value at all. */
int tp_inlined(const tp_fusion *fusion, const tp_operand *operand);
/* Whether a loop node writes every element of a new value, in order. */
bool tp_writes_whole(const tp_graph *graph, const tp_node *node);
int tp_group_of(const tp_fusion *fusion, int node);
/* A new subkernel with the group's nodes, or NULL. */
tp_subkernel *tp_subkernel_of(tp_fusion *fusion, int group);
/* Links two materialized nodes, unless they are one or `from` is -1. */
void tp_link_nodes(tp_fusion *fusion, tp_link_kind kind, int from, int to, int64_t repeat);

/* Each returns a kernel that the next call overwrites, or NULL. For a lone node, value i is operand i's storage.
 * With `rows_in_parts`, row reductions are side outputs. */
tp_kernel *tp_lower_group(tp_fusion *fusion, const tp_subkernel *subkernel, bool rows_in_parts);
tp_kernel *tp_lower_node(const tp_node *node, char *const *data);
/* A total that its kernel leaves as `count` partial results in `value`. */
typedef struct {
    int node, value;
    int64_t count;
    bool stored; /* the kernel that finishes it is not the only one to need it */
} tp_total_parts;
/* A group of scalars as a kernel of one row, which first folds the parts of some totals that it reads. */
tp_kernel *tp_lower_scalars(tp_fusion *fusion, const tp_subkernel *subkernel, int count, const tp_total_parts *totals);
/* The kernel that folds a side output's `parts` x `cols` partial results, in value `from`, into `to`. */
tp_kernel *tp_lower_finish(const tp_instruction *side_output, int64_t parts, int64_t cols, int from, int to,
                           tp_dtype dtype);

/* If a call takes the group as its epilogue, sets the subkernel's product and epilogue, and gives the scheduled kernel;
 * else gives NULL. */
tp_status tp_offer_epilogue(tp_fusion *fusion, tp_subkernel *subkernel, tp_kernel **kernel);
/* The call whose columns, all or some, the subkernel's product computes. */
static inline int tp_product_of(const tp_fusion *fusion, const tp_subkernel *subkernel) {
    return fusion->graph->values.at[tp_node_output(subkernel->product)->value].producer;
}
/* Before any groups merge: keeps nodes that are better off inside a product apart from their readers. */
tp_status tp_reserve_epilogues(tp_fusion *fusion, bool again);
/* After they have: sets `again` if a residual add has joined a norm that no product takes, and so must be kept apart.
 */
tp_status tp_review_epilogues(tp_fusion *fusion, bool *again);

/* A call node as its routine sees it before any run. */
tp_status tp_plan_describe_call(tp_plan *plan, const tp_node *node, tp_call *call);
/* Compiles the steps' kernels and prepares their calls. */
tp_status tp_plan_load(tp_plan *plan, bool specialize);
/* While tp_rehearse is on, these compile the work for TP_CUDA_OFFLINE. */
tp_status tp_cross_compile_graph(const tp_graph *graph, const tp_plan_options *options);
tp_status tp_cross_compile_node(const tp_node *node, char *const *data);
tp_status tp_cross_compile_kernel(const tp_kernel *kernel);

/* Zeroed memory that lives as long as the plan. */
void *tp_plan_allocate(tp_plan *plan, size_t count, size_t size);
/* A new value in the arena, or -1. */
int tp_plan_value(tp_plan *plan, int64_t bytes);

/* ---- Groups under the block schedule (block_groups.c) ---- */

typedef struct {
    int large, small; /* groups; the second has no more positions than the first */
    int flipped;      /* the one that goes over to side 1, or -1 */
} tp_block_merge;

/* The length of the node's runs, if it works on short ones; else 0. */
int tp_node_run(const tp_node *node);
/* Whether the node writes all of a new matrix, transposed. */
bool tp_node_transposes_matrix(const tp_graph *graph, const tp_node *node);
tp_block_traits tp_block_traits_of(const tp_graph *graph, const tp_node *node);
tp_block_traits tp_block_traits_merge(const tp_block_merge *merge, const tp_fusion *fusion);
/* Whether a group with these traits becomes a block kernel. */
bool tp_is_blocked(const tp_block_traits *traits);
/* Whether `other` is now on another side than `node`, or if it `reads` that, than node's result. */
bool tp_block_sides_differ(const tp_fusion *fusion, int node, int other, bool reads);
/* Each gives NULL, or the reason why the groups cannot be one block kernel. */
const char *tp_block_check_loops(const tp_block_merge *merge, const tp_fusion *fusion);
const char *tp_block_check_link(const tp_block_merge *merge, const tp_fusion *fusion, const tp_link *link);

#endif
