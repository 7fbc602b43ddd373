/* Which groups can be one kernel under the block schedule (blocks.h), when the other schedules cannot take them. */
#include "compiler/blocks.h"
#include "compiler/passes.h"

static const tp_node *node_at(const tp_fusion *fusion, int n) { return &fusion->graph->nodes.at[n]; }

int tp_node_run(const tp_node *node) {
    bool by_runs = node->kind == TP_HADAMARD || (node->kind == TP_REDUCE && node->axis == TP_PER_ROW);
    return by_runs && tp_is_short_run(node->cols) ? (int)node->cols : 0;
}

bool tp_node_transposes_matrix(const tp_graph *graph, const tp_node *node) {
    const tp_operand *output = tp_node_output(node);
    const tp_map *map = &output->map;
    return node->kind == TP_MAP && map->rank == 2 && !map->offset && map->stride[0] == 1 &&
           map->stride[1] == map->size[0] &&
           node->count * tp_dtype_size(output->dtype) == graph->values.at[output->value].bytes;
}

tp_block_traits tp_block_traits_of(const tp_graph *graph, const tp_node *node) {
    tp_block_traits traits = {.runs = {tp_node_run(node)}, .required = node->kind == TP_HADAMARD};
    traits.fixed_grain = traits.required;
    if (tp_node_transposes_matrix(graph, node)) {
        traits.line = tp_node_output(node)->map.size[1];
        traits.staged_bytes = tp_dtype_size(tp_node_output(node)->dtype);
    } else if (node->kind == TP_REDUCE && node->axis == TP_PER_COLUMN) {
        traits.line = node->cols;
    } else if (node->kind == TP_REDUCE) {
        traits.impossible = node->axis == TP_PER_ROW && !traits.runs[0];
    } else {
        traits.impossible =
            node->kind == TP_CALL || node->kind == TP_SCATTER || tp_map_transposes(&tp_node_output(node)->map);
    }
    return traits;
}

bool tp_is_blocked(const tp_block_traits *traits) {
    return traits->required || (traits->runs[0] && !traits->impossible && !traits->line);
}

tp_block_traits tp_block_traits_merge(const tp_block_merge *merge, const tp_fusion *fusion) {
    tp_block_traits a = fusion->groups[merge->large].blocks, b = fusion->groups[merge->small].blocks;
    int64_t ratio = fusion->groups[merge->large].count / fusion->groups[merge->small].count;
    if (ratio > 1) { /* what it writes transposed is small enough to be written element by element */
        const tp_group *small = &fusion->groups[merge->small];
        b = (tp_block_traits){{(int)tp_min(tp_max(b.runs[0], 1) * ratio, 2L * TP_LONGEST_RUN)},
                              .required = b.required,
                              .impossible = b.fixed_grain || (b.required && b.line) || small->folds_cols ||
                                            (small->folds_rows && b.impossible)};
    }
    tp_block_traits *flipped = merge->flipped == merge->large ? &a : merge->flipped == merge->small ? &b : NULL;
    if (flipped) {
        flipped->runs[1] = flipped->runs[0];
        flipped->runs[0] = 0;
    }
    return (tp_block_traits){{(int)tp_max(a.runs[0], b.runs[0]), (int)tp_max(a.runs[1], b.runs[1])},
                             tp_max(a.line, b.line),
                             a.staged_bytes + b.staged_bytes,
                             a.impossible || b.impossible || (a.line && b.line && a.line != b.line),
                             a.required || b.required,
                             a.fixed_grain || b.fixed_grain};
}

/* The side that a node's readers are on. */
static int side_after(const tp_fusion *fusion, int n) {
    return fusion->nodes[n].side || tp_node_transposes_matrix(fusion->graph, node_at(fusion, n));
}

bool tp_block_sides_differ(const tp_fusion *fusion, int node, int other, bool reads) {
    return (reads ? side_after(fusion, node) : fusion->nodes[node].side) != fusion->nodes[other].side;
}

const char *tp_block_check_loops(const tp_block_merge *merge, const tp_fusion *fusion) {
    const tp_group *large = &fusion->groups[merge->large], *small = &fusion->groups[merge->small];
    const tp_block_traits *a = &large->blocks, *b = &small->blocks;
    tp_block_traits both = tp_block_traits_merge(merge, fusion);
    int64_t ratio = large->count / small->count;
    if (both.impossible || !(a->runs[0] || a->runs[1] || (ratio == 1 && (b->runs[0] || b->runs[1]))))
        return "only short runs can share a block kernel";
    if (large->count != small->count && (large->count % small->count || !tp_is_short_run(ratio)))
        return "the loops differ in size";
    bool flips_a_tile =
        merge->flipped == merge->large ? a->line : merge->flipped == merge->small && ratio == 1 && b->line;
    if (flips_a_tile || (merge->flipped >= 0 && !both.staged_bytes))
        return "they walk the matrix in different directions";
    for (int side = 0; side < 2; side++) {
        int64_t length = !both.line ? large->count : side ? large->count / both.line : both.line;
        if (both.runs[side] > (both.line ? TP_LONGEST_TILED_RUN : TP_LONGEST_RUN) ||
            length % tp_max(both.runs[side], 1))
            return "the runs do not fit a tile";
    }
    return both.staged_bytes > TP_MOST_STAGED_BYTES ? "the kernel would transpose too much" : NULL;
}

const char *tp_block_check_link(const tp_block_merge *merge, const tp_fusion *fusion, const tp_link *link) {
    const tp_node *from = node_at(fusion, link->from);
    bool staged = tp_node_transposes_matrix(fusion->graph, from) && from->count == fusion->groups[merge->large].count;
    if (link->kind == TP_DISJOINT) return NULL;
    if (tp_block_sides_differ(fusion, link->from, link->to, link->kind == TP_DATA) != (merge->flipped >= 0))
        return "they walk the matrix in different directions";
    /* A block's scale may be overwritten: all that read it are in its run, and a run is loaded before it is stored. */
    if (link->kind != TP_DATA) return link->repeat ? NULL : "a write must wait for an earlier read";
    if (from->kind == TP_REDUCE && from->axis != TP_PER_ROW)
        return "a column or total reduction is complete only when its kernel ends";
    if (!tp_writes_whole(fusion->graph, from) && !staged) return "a tensor written in parts is read whole";
    return link->repeat ? NULL : "a reader needs elements that other threads compute";
}
