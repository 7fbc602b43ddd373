#include "backends/cuda/libraries/convolution.h"
#include "backends/cuda/libraries/cudnn.h"

enum { REVISION = 1 }; /* of the graph and the choice of its engine, for the plans on disk */
enum { SMALL_WORKSPACE = 64 << 20 };

struct tp_convolution_plan {
    tp_cudnn_plan cudnn;
    char *refusal; /* why there is none */
};

typedef struct {
    tp_convolution_settings settings;
    int64_t alignment;
} Problem;

static cudnnDataType_t data_type(tp_dtype dtype) {
    static const cudnnDataType_t TYPES[TP_DTYPE_COUNT] = {[TP_FLOAT16] = CUDNN_DATA_HALF,
                                                          [TP_BFLOAT16] = CUDNN_DATA_BFLOAT16,
                                                          [TP_FLOAT32] = CUDNN_DATA_FLOAT,
                                                          [TP_FLOAT64] = CUDNN_DATA_DOUBLE};
    return TYPES[dtype];
}

/* cuDNN has no convolution along one dimension, so that becomes one over images of a single row. */
static tp_convolution with_rows(tp_convolution c) {
    if (c.dims > 1) return c;
    int32_t *fields[] = {c.image, c.kernel, c.stride, c.padding, c.dilation};
    for (int i = 0; i < TP_LENGTH(fields); i++) {
        fields[i][1] = fields[i][0];
        fields[i][0] = fields[i][2];
    }
    c.dims = 2;
    return c;
}

/* cuDNN lists the channels second, wherever they lie. Returns the count of elements. */
static int64_t lay_out(const tp_convolution *c, int part, int64_t *shape, int64_t *strides) {
    int64_t ours[TP_CONVOLUTION_RANK], count = 1;
    tp_convolution_shape(c, part, ours);
    for (int d = c->dims + 1; d >= 0; count *= ours[d--]) {
        int theirs = d == c->dims + 1 ? 1 : d ? d + 1 : 0;
        shape[theirs] = ours[d];
        strides[theirs] = count;
    }
    return count;
}

static void describe(tp_cudnn_graph *graph, const void *context) {
    const Problem *problem = context;
    const tp_convolution_settings *settings = &problem->settings;
    tp_convolution c = with_rows(settings->c);
    tp_dtype dtype = settings->dtype;
    tp_descriptor parts[TP_CONVOLUTION_PARTS];
    int64_t largest = 0;
    for (int part = 0; part < TP_CONVOLUTION_PARTS; part++) {
        int64_t shape[TP_CONVOLUTION_RANK], strides[TP_CONVOLUTION_RANK];
        largest = tp_max(largest, lay_out(&c, part, shape, strides) * tp_dtype_size(dtype));
        parts[part] = tp_cudnn_strided(graph, part, data_type(dtype), c.dims + 2, shape, strides, problem->alignment);
    }
    tp_cudnn_convolution(graph, &c, settings->part, data_type(tp_dtype_compute(dtype)), parts);

    /* Products are exact and sums are wide, as in a matrix product. */
    graph->refused_notes = 1U << CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION | 1U << CUDNN_NUMERICAL_NOTE_FFT |
                           1U << CUDNN_NUMERICAL_NOTE_WINOGRAD | 1U << CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS;
    if (dtype == TP_FLOAT32 && !settings->tf32) graph->refused_notes |= 1U << CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
    if (settings->repeatable) graph->refused_notes |= 1U << CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
    graph->most_workspace = SMALL_WORKSPACE + 4 * largest;
}

static tp_convolution_plan *new_plan(tp_device device, const Problem *problem, tp_hash key) {
    tp_convolution_plan *plan = tp_calloc(1, sizeof *plan);
    tp_status status = plan ? tp_cudnn_make_plan(device, key, describe, problem, &plan->cudnn) : TP_OUT_OF_MEMORY;
    if (!status || (status == TP_UNAVAILABLE && (plan->refusal = strdup(tp_last_error())))) return plan;
    free(plan);
    return NULL;
}

tp_convolution_plan *tp_convolution_find_plan(tp_device device, const tp_convolution_settings *settings, int alignment,
                                              int64_t *workspace_bytes) {
    static tp_table plans[TP_DEVICES_PER_TYPE];
    Problem problem = {*settings, alignment};
    tp_hash key = tp_hash_of(REVISION);
    tp_hash_bytes(&key, &problem, sizeof problem);
    tp_convolution_plan *plan = (tp_convolution_plan *)tp_table_get(&plans[device - TP_CUDA], key);
    if (!plan) {
        plan = new_plan(device, &problem, key);
        if (!plan || tp_table_put(&plans[device - TP_CUDA], key, (uintptr_t)plan)) return NULL;
    }
    if (plan->refusal) return tp_set_error(TP_UNAVAILABLE, "%s", plan->refusal), NULL;
    *workspace_bytes = plan->cudnn.workspace_bytes;
    return plan;
}

tp_status tp_convolution_execute(const tp_convolution_plan *plan, void *const parts[TP_CONVOLUTION_PARTS],
                                 void *workspace) {
    return tp_cudnn_execute(&plan->cudnn, TP_CONVOLUTION_PARTS, parts, workspace);
}
