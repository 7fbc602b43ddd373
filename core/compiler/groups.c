/* Decides which materialized nodes share a kernel. A node joins the groups that make what it reads, and those that
 * read the same. Large loops choose first, so that a merge of scalars cannot stand between two passes over a tensor. */
#include "compiler/passes.h"

enum {
    MOST_NODES = 24,
    MOST_SMALL_NODES = 96, /* of scalars, or with runs, where most nodes work on a block's scale */
    MOST_COST = 2000,
    MOST_SIDE_OUTPUTS = 6,
    LONGEST_HELD_ROW = 4096, /* that can have column sums beside it in registers */
    MOST_SEARCHED = 512      /* groups; further apart than that, two are left alone */
};

typedef struct {
    tp_fusion *fusion;
    int stamp;
    int found[2 * MOST_SEARCHED + 2], found_count;
    int *reader;       /* per value: the last node seen that reads it element for element, + 1 */
    int *calls;        /* per node: how many calls come before it */
    bool *tried;       /* per node: hoisting it into a row kernel */
    bool joins_remade; /* in the last round, what is made again may join a later group */
} Grouping;

int tp_group_of(const tp_fusion *fusion, int node) {
    tp_node_info *nodes = fusion->nodes;
    while (nodes[node].parent != node) node = nodes[node].parent = nodes[nodes[node].parent].parent;
    return node;
}

static const tp_node *node_at(const tp_fusion *fusion, int n) { return &fusion->graph->nodes.at[n]; }
static bool is_remade(const tp_fusion *fusion, int n) { return node_at(fusion, n)->epoch < 0; }
static bool is_plain(const tp_group *group) { return !group->runs_alone && !group->cols && !group->folds_all; }

static bool has_runs(const tp_group *group) {
    return !group->blocks.impossible && (group->blocks.runs[0] || group->blocks.runs[1]);
}

static void open_group(tp_fusion *fusion, int n) {
    const tp_node *node = node_at(fusion, n);
    bool reduces = node->kind == TP_REDUCE;
    fusion->nodes[n].parent = n;
    fusion->nodes[n].next_in_group = -1;
    fusion->nodes[n].side = 0;
    fusion->groups[n] = (tp_group){node->count,
                                   (reduces && node->axis != TP_TOTAL) || node->kind == TP_SCATTER ? node->cols : 0,
                                   .runs_alone = node->kind == TP_CALL || node->kind == TP_SCATTER,
                                   .folds_rows = reduces && node->axis == TP_PER_ROW,
                                   .folds_cols = reduces && node->axis == TP_PER_COLUMN,
                                   .folds_all = reduces && node->axis == TP_TOTAL,
                                   .transposes = node->kind == TP_MAP && tp_map_transposes(&tp_node_output(node)->map),
                                   .size = 1,
                                   .cost = fusion->nodes[n].cost,
                                   .side_outputs = reduces && node->axis != TP_PER_ROW,
                                   .last_node = n,
                                   .first_in = -1,
                                   .last_in = -1,
                                   .first_out = -1,
                                   .last_out = -1,
                                   .order = n,
                                   .blocks = tp_block_traits_of(fusion->graph, node)};
}

/* Appends the list from `first` to `last` to a group's incoming or outgoing links. */
static void splice(tp_fusion *fusion, tp_group *group, bool incoming, int first, int last) {
    if (first < 0) return;
    int *head = incoming ? &group->first_in : &group->first_out, *tail = incoming ? &group->last_in : &group->last_out;
    *(*tail < 0 ? head : incoming ? &fusion->links.at[*tail].next_in : &fusion->links.at[*tail].next_out) = first;
    *tail = last;
}

/* ---- May two groups be one kernel? Each check gives NULL or the reason why not. ---- */

static const char *check_sizes(const Grouping *grouping, int large, int small) {
    const tp_fusion *fusion = grouping->fusion;
    const tp_group *a = &fusion->groups[large], *b = &fusion->groups[small];
    if (a->runs_alone || b->runs_alone) return "a library call or a scatter runs alone";
    bool rides = grouping->joins_remade && is_remade(fusion, small) && small < large;
    if (node_at(fusion, large)->epoch != node_at(fusion, small)->epoch && !rides) return "a recompute lies between";
    int most_nodes = a->count == 1 || has_runs(a) || has_runs(b) ? MOST_SMALL_NODES : MOST_NODES;
    if (a->size + b->size > most_nodes || a->cost + b->cost > MOST_COST ||
        a->side_outputs + b->side_outputs > MOST_SIDE_OUTPUTS)
        return "the kernel would be too large";
    return NULL;
}

/* `small` has no more positions than `large`. */
static const char *check_loops(const tp_fusion *fusion, int large, int small) {
    const tp_group *a = &fusion->groups[large], *b = &fusion->groups[small];
    bool hoists = a->folds_rows && is_plain(b) && b->count * a->cols == a->count;
    if (a->count != b->count && !hoists) return "the loops differ in size";
    if (a->cols && b->cols && a->cols != b->cols) return "the reductions cut the loop differently";
    if ((a->folds_rows || b->folds_rows) && (a->folds_cols || b->folds_cols) && a->cols > LONGEST_HELD_ROW)
        return "the rows are too long to keep column sums as well";
    if (a->count == b->count && (a->folds_rows || b->folds_rows) && (a->transposes || b->transposes))
        return "a row kernel cannot write transposed";
    return NULL;
}

/* `count` and `cols` are those of the merged loop. */
static const char *check_link(const tp_fusion *fusion, const tp_link *link, int64_t count, int64_t cols) {
    const tp_node *from = node_at(fusion, link->from);
    bool reader_per_row = node_at(fusion, link->to)->count != count;
    if (link->kind == TP_DISJOINT) return NULL;
    if (link->kind != TP_DATA) return link->repeat == 1 ? NULL : "a write must wait for an earlier read";
    if (from->kind == TP_REDUCE && from->axis != TP_PER_ROW)
        return "a column or total reduction is complete only when its kernel ends";
    if (!tp_writes_whole(fusion->graph, from)) return "a tensor written in parts is read whole";
    bool made_per_row = from->kind == TP_REDUCE || from->count != count;
    int64_t repeat = made_per_row && !reader_per_row ? cols : 1;
    return link->repeat == repeat && (made_per_row || !reader_per_row)
               ? NULL
               : "a reader needs elements that other threads compute";
}

/* Collects what lies between two groups in the order: the descendants of the first, or the ancestors of the second. */
static const char *search(Grouping *grouping, int start, int goal, bool backward) {
    const tp_fusion *fusion = grouping->fusion;
    int next = grouping->found_count, limit = next + MOST_SEARCHED, bound = fusion->groups[goal].order;
    for (int at = start;; at = grouping->found[next++]) {
        const tp_group *group = &fusion->groups[at];
        for (int l = backward ? group->first_in : group->first_out; l >= 0;) {
            const tp_link *link = &fusion->links.at[l];
            l = backward ? link->next_in : link->next_out;
            int other = tp_group_of(fusion, backward ? link->from : link->to);
            tp_group *found = &fusion->groups[other];
            if (other == goal && at != start) return "another step must run between";
            if (other == at || found->seen == grouping->stamp ||
                (backward ? found->order <= bound : found->order >= bound))
                continue;
            if (grouping->found_count == limit) return "they are too far apart";
            found->seen = grouping->stamp;
            grouping->found[grouping->found_count++] = other;
        }
        if (next == grouping->found_count) return NULL;
    }
}

/* ---- Merging ---- */

static int by_order(const void *a, const void *b, void *groups) {
    return ((tp_group *)groups)[*(const int *)a].order - ((tp_group *)groups)[*(const int *)b].order;
}
static int ascending(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

/* Restores the topological order after a merge (Pearce and Kelly). The groups between the two keep the same set of
 * positions, given to the ancestors, then the merged group, then the descendants. */
static void reorder(Grouping *grouping, int ancestors, int first, int second) {
    tp_group *groups = grouping->fusion->groups;
    int *found = grouping->found, count = grouping->found_count, positions[TP_LENGTH(grouping->found)];
    for (int i = 0; i < count; i++) positions[i] = groups[found[i]].order;
    positions[count] = groups[first].order;
    positions[count + 1] = groups[second].order;
    qsort(positions, (size_t)count + 2, sizeof *positions, ascending);
    qsort_r(found, (size_t)ancestors, sizeof *found, by_order, groups);
    qsort_r(found + ancestors, (size_t)(count - ancestors), sizeof *found, by_order, groups);
    for (int i = 0; i < count; i++) groups[found[i]].order = positions[i < ancestors ? i : i + 2];
    groups[first].order = groups[second].order = positions[ancestors];
}

static void absorb(tp_fusion *fusion, int large, int small) {
    tp_group *a = &fusion->groups[large], *b = &fusion->groups[small];
    fusion->nodes[small].parent = large;
    fusion->nodes[a->last_node].next_in_group = small;
    a->last_node = b->last_node;
    a->cols = tp_max(a->cols, b->cols);
    a->folds_rows |= b->folds_rows;
    a->folds_cols |= b->folds_cols;
    a->folds_all |= b->folds_all;
    a->transposes |= b->transposes;
    a->size += b->size;
    a->cost += b->cost;
    a->side_outputs += b->side_outputs;
    splice(fusion, a, true, b->first_in, b->last_in);
    splice(fusion, a, false, b->first_out, b->last_out);
}

/* For the block schedule, or else for the others. */
static const char *check_kernel(const tp_fusion *fusion, const tp_block_merge *pair, int first, bool blocks) {
    const tp_group *large = &fusion->groups[pair->large], *small = &fusion->groups[pair->small];
    const char *why = blocks ? tp_block_check_loops(pair, fusion) : check_loops(fusion, pair->large, pair->small);
    for (int l = (first == pair->large ? small : large)->first_in; l >= 0 && !why; l = fusion->links.at[l].next_in) {
        const tp_link *link = &fusion->links.at[l];
        if (tp_group_of(fusion, link->from) != first) continue;
        why = blocks ? tp_block_check_link(pair, fusion, link)
                     : check_link(fusion, link, large->count, tp_max(large->cols, small->cols));
    }
    return why;
}

static const char *merge(Grouping *grouping, int a, int b, int flipped) {
    tp_fusion *fusion = grouping->fusion;
    tp_group *groups = fusion->groups;
    int large = groups[a].count >= groups[b].count ? a : b, small = a + b - large;
    int first = groups[a].order < groups[b].order ? a : b, second = a + b - first;
    const tp_block_merge pair = {large, small, flipped};
    const char *why = check_sizes(grouping, large, small);
    if (why) return why;
    bool blocks = groups[a].blocks.required || groups[b].blocks.required;
    why = check_kernel(fusion, &pair, first, blocks);
    if (why && !blocks && (has_runs(&groups[a]) || has_runs(&groups[b]))) {
        blocks = true;
        if (!check_kernel(fusion, &pair, first, blocks)) why = NULL;
    }
    grouping->stamp++;
    grouping->found_count = 0;
    if (!why) why = search(grouping, second, first, true);
    int ancestors = grouping->found_count;
    if (!why) why = search(grouping, first, second, false);
    if (why) return why;
    reorder(grouping, ancestors, first, second);
    groups[large].blocks = tp_block_traits_merge(&pair, fusion);
    groups[large].blocks.required = blocks;
    for (int n = flipped; n >= 0; n = fusion->nodes[n].next_in_group) fusion->nodes[n].side = 1;
    absorb(fusion, large, small);
    return NULL;
}

/* `other` either reads what `node` makes, or only runs beside it. */
static const char *try_merge(Grouping *grouping, int node, int other, bool reads) {
    const tp_fusion *fusion = grouping->fusion;
    int a = tp_group_of(fusion, node), b = tp_group_of(fusion, other);
    int flipped = !tp_block_sides_differ(fusion, node, other, reads) ? -1 : fusion->nodes[other].side ? a : b;
    return a == b ? NULL : merge(grouping, a, b, flipped);
}

/* Notes why a reader stayed out of its producer's kernel, for tp.explain. */
static void join_producer(Grouping *grouping, int producer, int reader) {
    const char *why = try_merge(grouping, producer, reader, true);
    tp_group *group = &grouping->fusion->groups[tp_group_of(grouping->fusion, producer)];
    if (!group->why_unfused) group->why_unfused = why;
}

/* ---- Choosing the merges to try ---- */

static int producer_of(const tp_fusion *fusion, const tp_node_info *reader, int read) {
    return fusion->graph->values.at[fusion->reads.at[reader->first_read + read].value].producer;
}

/* Moves a row's statistics, such as 1 / sqrt(variance), into the kernel of the reductions that they follow. */
static void hoist(Grouping *grouping, int n, int64_t reader_count, int depth) {
    const tp_fusion *fusion = grouping->fusion;
    const tp_group *group = &fusion->groups[tp_group_of(fusion, n)];
    int64_t count = node_at(fusion, n)->count;
    if (grouping->tried[n] || depth > MOST_NODES || !(is_plain(group) || (has_runs(group) && count < reader_count)))
        return;
    grouping->tried[n] = true;
    for (int i = 0; i < fusion->nodes[n].read_count; i++) {
        int producer = producer_of(fusion, &fusion->nodes[n], i);
        if (producer < 0) continue;
        int64_t made = node_at(fusion, producer)->count;
        if (made == count || (reader_count % made == 0 && tp_is_short_run(reader_count / made)))
            hoist(grouping, producer, reader_count, depth + 1);
        if (fusion->groups[tp_group_of(fusion, producer)].count > count) join_producer(grouping, producer, n);
    }
}

/* Joins the last nodes that read what `n` does. Across a call that can keep `n` from its own readers, as it would keep
 * a master weight from its update, so such `far` merges come later. */
static void join_siblings(Grouping *grouping, int n, bool far) {
    const tp_node_info *info = &grouping->fusion->nodes[n];
    for (int i = 0; i < info->read_count; i++) {
        const tp_read *read = &grouping->fusion->reads.at[info->first_read + i];
        if (!read->in_order) continue;
        int sibling = grouping->reader[read->value] - 1;
        if (sibling >= 0 && (grouping->calls[sibling] != grouping->calls[n]) == far)
            try_merge(grouping, sibling, n, false);
        grouping->reader[read->value] = n + 1;
    }
}

static void attach(Grouping *grouping, int n) {
    const tp_fusion *fusion = grouping->fusion;
    const tp_node *node = node_at(fusion, n);
    const tp_node_info *info = &fusion->nodes[n];
    for (int i = 0; i < info->read_count; i++)
        if (fusion->reads.at[info->first_read + i].repeat > 1 && producer_of(fusion, info, i) >= 0)
            hoist(grouping, producer_of(fusion, info, i), node->count, 0);
    /* Twice, since one merge can allow another that was refused, as when two producers depend on each other. */
    for (int pass = 0; pass < 2; pass++) {
        for (int i = 0; i < info->read_count; i++) {
            int producer = producer_of(fusion, info, i);
            if (producer < 0 || fusion->groups[tp_group_of(fusion, producer)].count < node->count) continue;
            if (pass)
                join_producer(grouping, producer, n);
            else
                try_merge(grouping, producer, n, true);
        }
    }
    join_siblings(grouping, n, false);
}

/* The parts of one tensor share a kernel if there is still room. That spares only a launch, so it comes last. */
static void join_parts(Grouping *grouping, int n) {
    const tp_graph *graph = grouping->fusion->graph;
    const tp_node *node = &graph->nodes.at[n];
    int base = node->disjoint ? graph->values.at[tp_node_output(node)->value].base : -1;
    if (base >= 0 && graph->values.at[base].producer >= 0)
        try_merge(grouping, graph->values.at[base].producer, n, false);
}

/* What is made again for a call may join the next kernel that reads the same, and so spare a pass over its source. */
static void join_next_reader(Grouping *grouping, int n) {
    const tp_fusion *fusion = grouping->fusion;
    const tp_node_info *info = &fusion->nodes[n];
    for (int i = 0; i < info->read_count; i++) {
        const tp_read *read = &fusion->reads.at[info->first_read + i];
        int *reader = &grouping->reader[read->value];
        if (!is_remade(fusion, n))
            *reader = n + 1;
        else if (*reader > n && node_at(fusion, *reader - 1)->count == node_at(fusion, n)->count)
            try_merge(grouping, *reader - 1, n, false);
    }
}

/* Brings the decoding of stored scales, and any other small loop that a block kernel alone reads, into that kernel. */
static void draw_in(Grouping *grouping, int n) {
    const tp_fusion *fusion = grouping->fusion;
    int from = tp_group_of(fusion, n), into = -1, reader = -1;
    const tp_group *small = &fusion->groups[from];
    if (small->runs_alone || !(is_plain(small) || has_runs(small)) || small->first_out < 0) return;
    for (int l = small->first_out; l >= 0; l = fusion->links.at[l].next_out) {
        int to = tp_group_of(fusion, fusion->links.at[l].to);
        if (to == from) continue;
        if (into >= 0 && to != into) return;
        into = to;
        reader = fusion->links.at[l].to;
    }
    if (into >= 0 && has_runs(&fusion->groups[into]) && fusion->groups[into].count > small->count)
        try_merge(grouping, n, reader, true);
}

static int largest_first(const void *left, const void *right, void *fusion) {
    int a = *(const int *)left, b = *(const int *)right;
    int64_t more = node_at(fusion, b)->count - node_at(fusion, a)->count;
    return more ? (more > 0) - (more < 0) : a - b;
}

static void merge_all(Grouping *grouping, int *materialized) {
    tp_fusion *fusion = grouping->fusion;
    size_t reader_bytes = (size_t)fusion->graph->values.count * sizeof *grouping->reader;
    int count = 0;
    for (int n = 0, calls = 0; n < fusion->graph->nodes.count; n++) {
        if (!fusion->nodes[n].materialized) continue;
        materialized[count++] = n;
        grouping->calls[n] = calls += node_at(fusion, n)->kind == TP_CALL;
    }
    qsort_r(materialized, (size_t)count, sizeof *materialized, largest_first, fusion);
    for (int i = 0; i < count; i++) attach(grouping, materialized[i]);
    memset(grouping->reader, 0, reader_bytes);
    for (int i = 0; i < count; i++) join_siblings(grouping, materialized[i], true);
    for (int i = 0; i < count; i++) draw_in(grouping, materialized[i]);
    for (int i = 0; i < count; i++) join_parts(grouping, materialized[i]);
    grouping->joins_remade = true;
    memset(grouping->reader, 0, reader_bytes);
    for (int n = fusion->graph->nodes.count - 1; n >= 0; n--) join_next_reader(grouping, n);
}

static tp_status find_groups(tp_fusion *fusion, bool again) {
    const tp_graph *graph = fusion->graph;
    for (int n = 0; n < graph->nodes.count; n++) open_group(fusion, n);
    for (int l = 0; l < fusion->links.count; l++) {
        fusion->links.at[l].next_in = fusion->links.at[l].next_out = -1;
        splice(fusion, &fusion->groups[fusion->links.at[l].to], true, l, l);
        splice(fusion, &fusion->groups[fusion->links.at[l].from], false, l, l);
    }
    if (fusion->options.unfused) return TP_OK;
    TP_TRY(tp_reserve_epilogues(fusion, again));
    int *numbers = tp_calloc(2 * (size_t)graph->nodes.count + (size_t)graph->values.count, sizeof *numbers);
    bool *tried = tp_calloc((size_t)graph->nodes.count, sizeof *tried);
    bool ready = numbers && tried;
    if (ready) {
        int *calls = numbers + graph->nodes.count;
        merge_all(&(Grouping){fusion, .reader = calls + graph->nodes.count, .calls = calls, .tried = tried}, numbers);
    }
    free(numbers);
    free(tried);
    return ready ? TP_OK : TP_OUT_OF_MEMORY;
}

tp_status tp_find_groups(tp_fusion *fusion) {
    bool again = false;
    TP_TRY(find_groups(fusion, false));
    TP_TRY(tp_review_epilogues(fusion, &again));
    return again ? find_groups(fusion, true) : TP_OK;
}
