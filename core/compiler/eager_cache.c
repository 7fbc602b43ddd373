#include "compiler/eager_cache.h"

#include "compiler/cache.h"

/* A plan takes a kilobyte or two of host memory a node, and holds no device memory. */
enum { MAX_ENTRIES = 1024, MAX_NODES = 1 << 14 };

typedef struct {
    tp_hash key;
    bool occupied, recent;
    int nodes;     /* of the region */
    tp_plan *plan; /* a region's; else the entry is a launch */
    tp_cached_launch launch;
} Entry;

static struct {
    tp_table by_key;
    int hand, nodes;
    Entry entries[MAX_ENTRIES];
} cache;

static Entry *find(tp_hash key) {
    Entry *entry = (Entry *)tp_table_get(&cache.by_key, key); /* NOLINT(performance-no-int-to-ptr) */
    if (entry) entry->recent = true;
    return entry;
}

static void evict(Entry *entry) {
    if (!entry->occupied) return;
    tp_table_remove(&cache.by_key, entry->key);
    tp_plan_free(entry->plan);
    cache.nodes -= entry->nodes;
    entry->occupied = entry->recent = false;
}

/* Makes room by the clock algorithm: the hand goes round, and evicts what was not found since it last came by. */
static Entry *add(tp_hash key, tp_plan *plan, int nodes) {
    Entry *entry;
    do {
        entry = &cache.entries[cache.hand];
        cache.hand = (cache.hand + 1) % MAX_ENTRIES;
        if (!entry->recent) evict(entry);
        entry->recent = false;
    } while (entry->occupied || cache.nodes + nodes > MAX_NODES);
    if (tp_table_put(&cache.by_key, key, (uintptr_t)entry)) return NULL;
    *entry = (Entry){key, true, .nodes = nodes, .plan = plan};
    cache.nodes += nodes;
    return entry;
}

/* ---- Launches ---- */

tp_hash tp_node_key(tp_device device, const tp_node *node) {
    tp_hasher hasher = {0};
    uint64_t misalignments = 0;
    for (int i = 0; i <= node->input_count; i++) {
        const tp_storage *storage = node->operands[i].storage;
        misalignments = misalignments << 4 | (storage ? (uintptr_t)storage->data % 16 : 0);
    }
    tp_hasher_add(&hasher, (uint64_t)device << 40 | misalignments << 8 | TP_KEY_NODE);
    tp_node_hash(node, node->input_count + 1, &hasher);
    return tp_hasher_digest(&hasher);
}

const tp_cached_launch *tp_cached_launch_find(tp_hash key) {
    const Entry *entry = find(key);
    return entry ? &entry->launch : NULL;
}

tp_status tp_cached_launch_add(const tp_op_key *key, const tp_node *node, const tp_function *function,
                               const tp_kernel *kernel) {
    if (kernel->argument_count > TP_CACHED_ARGUMENTS) return TP_OK;
    Entry *entry = add(key->hash, NULL, 0);
    if (!entry) return TP_OUT_OF_MEMORY;
    tp_cached_launch *launch = &entry->launch;
    *launch = (tp_cached_launch){function->device, &function->module, tp_kernel_blocks(kernel),
                                 .argument_count = kernel->argument_count};
    if (key->result) launch->result = *key->result;
    tp_kernel_arguments(kernel, (char * [TP_MAX_ARITY + 1]){0}, tp_device_flags(launch->device), launch->arguments);
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_access *access = &kernel->accesses.at[i];
        if (access->value >= 0)
            launch->addresses[launch->address_count++] = (tp_patch){access->argument, .operand = access->value};
    }
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        if (x->kind == TP_DO_CONSTANT)
            launch->constants[launch->constant_count++] = (tp_patch){
                x->argument, x->input, node->operands[x->input].dtype, x->type, node->operands[x->input].number};
    }
    return TP_OK;
}

tp_status tp_cached_launch_run(const tp_cached_launch *launch, char *const *data, const tp_element *numbers) {
    int64_t arguments[TP_CACHED_ARGUMENTS];
    memcpy(arguments, launch->arguments, sizeof arguments);
    for (const tp_patch *p = launch->addresses; p < launch->addresses + launch->address_count; p++)
        arguments[p->argument] += (intptr_t)data[p->operand];
    for (const tp_patch *p = launch->constants; numbers && p < launch->constants + launch->constant_count; p++)
        if (numbers[p->operand].whole != p->number.whole)
            arguments[p->argument] =
                tp_constant_argument(tp_element_convert(numbers[p->operand], p->given, p->computed), p->computed);
    return tp_backend_of(launch->device)
        ->launch(launch->device, launch->module, launch->blocks, arguments, launch->argument_count);
}

/* ---- Regions ---- */

/* Operands that share memory share a slot, so aliasing is part of the structure. A call's settings, and the switches
 * that choose its kernel, are no part of the key: tp_plan_attach prepares each call anew. */
static tp_hash region_key(const tp_graph *graph) {
    tp_hasher hasher = {0};
    uint64_t modes = (uint64_t)tp_mode.repeatable << 1 | tp_cross_compiling();
    tp_hasher_add(&hasher, (uint64_t)graph->device << 40 | modes << 8 | TP_KEY_REGION);
    tp_hasher_add(&hasher, (uint64_t)graph->slots.count << 32 | (uint32_t)graph->values.count);
    for (const tp_slot *slot = graph->slots.at; slot < graph->slots.at + graph->slots.count; slot++)
        tp_hasher_add(&hasher, (uint64_t)(slot->first + 1) << 36 | (uint64_t)slot->last << 8 |
                                   (uint64_t)slot->alignment << 1 | slot->wanted);
    for (int v = 0; v < graph->values.count; v++) {
        const tp_value *value = &graph->values.at[v];
        tp_hasher_add(&hasher, (uint64_t)value->bytes);
        tp_hasher_add(&hasher, (uint64_t)value->producer << 32 | (uint32_t)value->base);
    }
    for (int n = 0; n < graph->nodes.count; n++) {
        const tp_node *node = &graph->nodes.at[n];
        bool has_effects = node->kind == TP_CALL && node->routine->has_effects;
        tp_hasher_add(&hasher, (uint64_t)node->input_count << 40 | (uint64_t)node->output_count << 16 |
                                   (uint64_t)node->flags_read << 2 | (uint64_t)has_effects << 1 | node->disjoint);
        if (node->kind == TP_CALL) tp_hasher_add(&hasher, (uintptr_t)node->routine);
        tp_node_hash(node, node->input_count + node->output_count, &hasher);
    }
    return tp_hasher_digest(&hasher);
}

static tp_plan *plan_region(const tp_graph *graph) {
    bool small = tp_backend_of(graph->device)->evaluate;
    for (int i = 0; i < graph->nodes.count; i++) small &= graph->nodes.at[i].count <= TP_EVALUATE_UP_TO;
    return tp_plan_build(graph, &(tp_plan_options){.exact = true, .unfused = small});
}

static tp_status run_plan(tp_plan *plan) {
    const tp_graph *graph = plan->graph;
    int64_t bytes = plan->stats.arena_bytes;
    tp_block *arena = bytes ? tp_allocate(graph->device, bytes) : NULL;
    if (bytes && !arena) return tp_failure();
    char **addresses = tp_calloc((size_t)graph->slots.count, sizeof *addresses);
    tp_status status = addresses ? TP_OK : TP_OUT_OF_MEMORY;
    for (int i = 0; !status && i < graph->slots.count; i++) addresses[i] = graph->slots.at[i].storage->data;
    if (!status) status = tp_plan_bind(plan, addresses, arena ? tp_block_data(arena) : NULL);
    if (!status) status = tp_plan_run(plan);
    free(addresses);
    tp_deallocate(arena);
    return status;
}

/* A plan's steps carry the places of the ops that it was made from, so an observer gets a plan of its own. */
tp_status tp_run_region(const tp_graph *graph) {
    bool cacheable = !tp_observer && graph->nodes.count <= MAX_NODES;
    tp_hash key = region_key(graph);
    Entry *entry = cacheable ? find(key) : NULL;
    if (entry && !tp_plan_attach(entry->plan, graph)) {
        evict(entry);
        entry = NULL;
    }
    tp_plan *plan = entry ? entry->plan : plan_region(graph);
    if (!plan) return tp_failure();
    if (!entry && cacheable) entry = add(key, plan, graph->nodes.count);
    tp_status status = entry || !cacheable ? run_plan(plan) : TP_OUT_OF_MEMORY;
    (entry ? tp_plan_detach : tp_plan_free)(plan);
    return status;
}
