/* The routines that walk a dimension in order: sorting and running sums. */
#include "backends/cpu/cpu.h"

typedef struct {
    const tp_array *keys;
    int64_t first; /* of the row */
    bool descending;
} Row;

static int compare(const void *left, const void *right, void *context) {
    const Row *row = context;
    int64_t i = *(const int64_t *)left, j = *(const int64_t *)right;
    tp_element a = tp_element_load(row->keys->data, row->first + i, row->keys->dtype);
    tp_element b = tp_element_load(row->keys->data, row->first + j, row->keys->dtype);
    int order = (a.whole > b.whole) - (a.whole < b.whole);
    if (tp_dtype_is_float(row->keys->dtype))
        order = (a.real > b.real) - (a.real < b.real) + (a.real != a.real) - (b.real != b.real);
    if (row->descending) order = -order;
    return order ? order : (i > j) - (i < j);
}

static void sort_row(const void *context, int64_t index) {
    const tp_call *call = context;
    int64_t cols = call->inputs->shape[1], *positions = (int64_t *)call->outputs->data + index * cols;
    for (int64_t i = 0; i < cols; i++) positions[i] = i;
    Row row = {call->inputs, index * cols, ((const tp_argsort_settings *)call->settings)->descending};
    qsort_r(positions, (size_t)cols, sizeof *positions, compare, &row);
}

static tp_status argsort(const tp_call *call) {
    tp_parallel(call->inputs->shape[0], sort_row, call);
    return TP_OK;
}

static void sum_along(const void *context, int64_t outer) {
    const tp_call *call = context;
    const tp_array *x = call->inputs;
    int64_t length = x->shape[1], inner = x->shape[2];
    for (int64_t start = outer * length * inner; start < (outer * length + 1) * inner; start++) {
        tp_element total = {0};
        for (int64_t at = start; at < start + length * inner; at += inner) {
            tp_element value = tp_element_load(x->data, at, x->dtype);
            if (tp_dtype_is_float(x->dtype))
                total.real += value.real;
            else
                total.whole += value.whole;
            tp_element_store(call->outputs->data, at, x->dtype, total);
        }
    }
}

static tp_status cumsum(const tp_call *call) {
    tp_parallel(call->inputs->shape[0], sum_along, call);
    return TP_OK;
}

const tp_routine tp_cpu_argsort = {"argsort", .run = argsort};
const tp_routine tp_cpu_cumsum = {"cumsum", .run = cumsum};
