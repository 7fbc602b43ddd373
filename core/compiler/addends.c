/* Folds alpha * product + beta * addend into a batched product, whose library call can do that as it stores. A batch
 * takes no epilogue, so the sum would be a pass of its own over three matrices. Like batch.c, it looks only at guarded
 * work. The product is then not rounded before the sum, so exact programs and explicit casts are left alone. */
#include "compiler/batch.h"

#include "compiler/subgraph.h"

/* A value as alpha * product + beta * addend. */
typedef struct {
    int product, addend; /* values, or -1 */
    double alpha, beta;
} Sum;

typedef struct {
    tp_graph *graph;
    const tp_backend *backend;
    int *guards;  /* per node */
    int *readers; /* per value: the operands and slots that have it */
    Sum *sums;    /* per value */
} Folding;

static Sum plain(int value) { return (Sum){-1, value, 0, 1}; }
static Sum times(Sum x, double factor) { return (Sum){x.product, x.addend, factor * x.alpha, factor * x.beta}; }

static bool is_whole(const tp_graph *graph, const tp_operand *operand) {
    return operand->kind == TP_BUFFER && tp_map_is_identity(&operand->map) &&
           graph->values.at[operand->value].base < 0 &&
           tp_map_count(&operand->map) * tp_dtype_size(operand->dtype) == graph->values.at[operand->value].bytes;
}

static double number_of(const tp_operand *constant) {
    return constant->dtype == TP_FLOAT64 ? constant->number.real : (double)constant->number.whole;
}

/* False unless the node reads all of the value, and is the only one that needs its product. */
static bool sum_of_input(const Folding *pass, const tp_node *node, int i, Sum *sum) {
    const tp_operand *operand = &node->operands[i];
    if (operand->kind != TP_BUFFER || !tp_map_is_identity(&operand->map) ||
        node->count * tp_dtype_size(operand->dtype) != pass->graph->values.at[operand->value].bytes)
        return false;
    *sum = pass->sums[operand->value];
    if (pass->readers[operand->value] > 1 && sum->product >= 0) *sum = plain(operand->value);
    return true;
}

/* False if the node's result is no such sum. */
static bool sum_of_node(const Folding *pass, const tp_node *node, Sum *sum) {
    const tp_operand *operands = node->operands;
    tp_dtype dtype = tp_node_output(node)->dtype;
    Sum other;
    if (node->kind != TP_MAP || node->exact || !tp_dtype_is_float(dtype) ||
        !is_whole(pass->graph, tp_node_output(node)))
        return false;
    int scaled = operands->kind == TP_CONSTANT;
    switch (node->op) {
    case TP_OP_copy: /* a cast may widen the addend, or round the finished sum */
        return sum_of_input(pass, node, 0, sum) &&
               (sum->product < 0 ? dtype == tp_dtype_compute(operands->dtype) : sum->addend >= 0);
    case TP_OP_mul:
        if (operands[!scaled].kind != TP_CONSTANT || !sum_of_input(pass, node, scaled, sum)) return false;
        return *sum = times(*sum, number_of(&operands[!scaled])), true;
    case TP_OP_add:
    case TP_OP_sub:
        if (!sum_of_input(pass, node, 0, sum) || !sum_of_input(pass, node, 1, &other)) return false;
        other = times(other, node->op == TP_OP_sub ? -1 : 1);
        if ((sum->product >= 0 && other.product >= 0) || (sum->addend >= 0 && other.addend >= 0)) return false;
        *sum = (Sum){(int)tp_max(sum->product, other.product), (int)tp_max(sum->addend, other.addend),
                     sum->alpha + other.alpha, sum->beta + other.beta};
        return true;
    default: return false;
    }
}

static const tp_node *producer_of(const tp_graph *graph, int value) {
    return graph->values.at[value].producer < 0 ? NULL : &graph->nodes.at[graph->values.at[value].producer];
}

/* Whether the call could give this node's result. A factor of 0 would hide a NaN that the ops pass on. */
static bool suits(const tp_graph *graph, const tp_node *node, Sum sum) {
    if (sum.product < 0 || sum.addend < 0 || (float)sum.alpha == 0 || (float)sum.beta == 0) return false;
    const tp_node *adding = producer_of(graph, sum.addend);
    tp_dtype dtype = tp_node_output(producer_of(graph, sum.product))->dtype;
    return dtype == tp_node_output(node)->dtype && adding && tp_node_output(adding)->dtype == dtype &&
           graph->values.at[sum.addend].bytes == graph->values.at[sum.product].bytes;
}

/* Makes the node the call. Nothing reads the old product any more. */
static tp_status fold(const Folding *pass, tp_node *node, Sum sum) {
    tp_node call = *producer_of(pass->graph, sum.product);
    tp_operand *operands = tp_calloc(4, sizeof *operands);
    if (!operands) return TP_OUT_OF_MEMORY;
    memcpy(operands, call.operands, 3 * sizeof *operands);
    operands[3] = operands[2];
    operands[2].value = sum.addend;
    operands[3].value = tp_node_output(node)->value;
    tp_matmul_add_settings settings = {((tp_matmul_settings *)call.settings)->tf32, sum.alpha, sum.beta};
    memcpy(call.settings, &settings, sizeof settings);
    call.routine = pass->backend->matmul_add;
    call.input_count = 3;
    call.operands = operands;
    call.epoch = node->epoch;
    free(node->operands);
    *node = call;
    return TP_OK;
}

static tp_status run(const Folding *pass) {
    tp_graph *graph = pass->graph;
    TP_TRY(tp_graph_guards(graph, pass->guards));
    for (int v = 0; v < graph->values.count; v++) pass->sums[v] = plain(v);
    for (int s = 0; s < graph->slots.count; s++) pass->readers[graph->slots.at[s].last] += graph->slots.at[s].wanted;
    for (int n = 0; n < graph->nodes.count; n++) {
        TP_EACH_SOURCE(graph, &graph->nodes.at[n], source) pass->readers[source]++;
    }
    for (int n = 0; n < graph->nodes.count; n++) {
        tp_node *node = &graph->nodes.at[n];
        const tp_operand *result = tp_node_output(node);
        Sum sum;
        if (pass->guards[n] < 0) continue;
        if (node->kind == TP_CALL && node->routine == pass->backend->matmul && result->map.size[0] > 1) {
            pass->sums[result->value] = (Sum){result->value, -1, 1, 0};
        } else if (sum_of_node(pass, node, &sum)) {
            if (suits(graph, node, sum))
                TP_TRY(fold(pass, node, sum));
            else if (!node->cast || sum.product < 0)
                pass->sums[result->value] = sum;
        }
    }
    return TP_OK;
}

tp_status tp_graph_fold_addends(tp_graph *graph, const tp_compile_options *options) {
    tp_device device = tp_imitated(graph->device);
    bool eager_bits = options->exact || (options->unfused && device == graph->device);
    if (eager_bits || !tp_backend_of(device)->matmul_add) return TP_OK;
    size_t values = (size_t)graph->values.count;
    Folding pass = {graph, tp_backend_of(device), tp_calloc((size_t)graph->nodes.count, sizeof(int)),
                    tp_calloc(values, sizeof(int)), tp_calloc(values, sizeof(Sum))};
    tp_status status = pass.guards && pass.readers && pass.sums ? run(&pass) : TP_OUT_OF_MEMORY;
    free(pass.guards);
    free(pass.readers);
    free(pass.sums);
    return status;
}
