/* Finds a GEMM kernel in the kernel cache, and launches it. */
#include "backends/cuda/gemm/gemm.h"

enum { LARGEST_SIZE = 1 << 30, MOST_WARPS = 12 };

typedef struct {
    tp_function function; /* first, so that each is a pointer to the other */
    tp_gemm_design design;
    int workers; /* the clusters that run at once */
} Kernel;

/* Per device, which runs one of our kernels at a time: Stream-K's flags, which each leaves lowered, and the exchange.
 */
static void *posted[TP_DEVICES_PER_TYPE], *exchanges[TP_DEVICES_PER_TYPE];

/* ---- Products ---- */

static int64_t leading_stride(const tp_array *x) { return x->strides[tp_gemm_is_column_major(x) ? 2 : 1]; }

/* A stack is read as one tall matrix, with so many rows from each of its matrices to the next. */
static int64_t pitch_of(const tp_array *x) {
    return x->shape[0] > 1 ? x->strides[0] / leading_stride(x) : x->shape[tp_gemm_is_column_major(x) ? 2 : 1];
}

static bool is_readable(const tp_array *x) {
    int size = tp_dtype_size(x->dtype);
    bool stacked = x->shape[0] == 1 || (x->strides[0] >= 0 && x->strides[0] % leading_stride(x) == 0);
    int64_t longest = tp_max(tp_max(x->shape[1], x->shape[2]), pitch_of(x));
    return size <= 2 && stacked && x->shape[0] * longest < LARGEST_SIZE &&
           (x->alignment | leading_stride(x) * size) % 16 == 0;
}

bool tp_gemm_can_read(tp_device device, const tp_cuda_product *product) {
    bool hopper = device >= TP_CUDA && tp_cuda_target_of(device)->arch == 90;
    return hopper && product->a_block_rows <= 1 && is_readable(product->a) && is_readable(product->b);
}

tp_gemm_config tp_gemm_config_for(tp_gemm_config config, const tp_cuda_product *product) {
    config.arch = 90;
    config.a = product->a->dtype;
    config.b = product->b->dtype;
    config.out = product->out->dtype;
    config.a_column_major = tp_gemm_is_column_major(product->a);
    config.b_column_major = tp_gemm_is_column_major(product->b);
    config.fast_accumulation = product->fast_accumulation;
    return config;
}

static tp_gemm_problem problem_of(const Kernel *kernel, const tp_cuda_product *product) {
    const tp_array *a = product->a, *b = product->b;
    return (tp_gemm_problem){.device = kernel->function.device,
                             .m = product->out->shape[1],
                             .n = b->shape[2],
                             .k = tp_gemm_depth(product),
                             .a = a->data,
                             .b = b->data,
                             .a_stride = leading_stride(a),
                             .b_stride = leading_stride(b),
                             .grouped = product->grouped,
                             .groups = tp_gemm_groups(product),
                             .a_pitch = product->ends ? 0 : pitch_of(a),
                             .b_pitch = product->grouped & TP_GEMM_BY_DEPTH ? 0 : pitch_of(b),
                             .in_teams = kernel->design.traits.passes > 1};
}

/* ---- Kernels ---- */

static tp_hash kernel_key(const tp_gemm_design *design, const tp_gemm_epilogue *epilogue) {
    tp_hash key = {0};
    tp_hash_bytes(&key, &design->config, sizeof design->config);
    tp_hash_bytes(&key, &design->traits, sizeof design->traits);
    const tp_text *texts[] = {&epilogue->prelude, &epilogue->members, &epilogue->begin_row, &epilogue->apply};
    for (int i = 0; i < TP_LENGTH(texts); i++) tp_hash_text(&key, texts[i]->at ? texts[i]->at : "");
    return key;
}

typedef struct {
    const tp_gemm_design *design;
    const tp_gemm_epilogue *epilogue;
} Request;

static tp_status generate(const void *context, tp_function *function) {
    const Request *request = context;
    ((Kernel *)function)->design = *request->design;
    return tp_gemm_generate(request->design, request->epilogue, &function->module);
}

tp_function *tp_gemm_function_for(tp_device device, const tp_gemm_design *design, const tp_gemm_epilogue *epilogue) {
    return tp_function_cached(device, kernel_key(design, epilogue), sizeof(Kernel), generate,
                              &(Request){design, epilogue});
}

const tp_gemm_design *tp_gemm_design_of(const tp_function *function) { return &((const Kernel *)function)->design; }

/* Gives the device its entry of `memories`, the first time. */
static tp_status make_zeros(tp_device device, void **memories, int64_t bytes) {
    if (memories[device - TP_CUDA]) return TP_OK;
    const tp_device_api *api = tp_device_api_of(device);
    void *memory = NULL, *zeros = tp_calloc((size_t)bytes, 1);
    tp_status status = zeros ? api->allocate(device, bytes, &memory) : TP_OUT_OF_MEMORY;
    if (!status) status = api->upload(device, memory, zeros, bytes);
    if (status && memory) api->free(device, memory);
    if (!status) memories[device - TP_CUDA] = memory;
    free(zeros);
    return status;
}

/* At most one block a multiprocessor, which is what the flags are counted for. */
static tp_status count_workers(Kernel *kernel) {
    int cluster = tp_gemm_cluster_size(&kernel->design.config);
    int most = tp_cuda_target_of(kernel->function.device)->sm_count / cluster, resident = most;
    if (cluster > 1) TP_TRY(tp_cuda_resident_clusters(&kernel->function.module, cluster, &resident));
    kernel->workers = (int)tp_min(resident, most);
    return kernel->workers ? TP_OK : tp_fail(TP_FAILED, "gemm: this device has no room for a cluster of %d", cluster);
}

static int64_t grid_of(const Kernel *kernel, tp_tile_schedule work) {
    return (int64_t)work.workers * tp_gemm_cluster_size(&kernel->design.config);
}

tp_status tp_gemm_kernel_prepare(tp_call *call, tp_function *function, const tp_cuda_product *product) {
    if (!function) return tp_failure();
    if (call->specialize && !function->loaded) return call->to_load = function, TP_OK;
    TP_TRY(tp_functions_load(1, &function));
    call->function = function;
    Kernel *kernel = (Kernel *)function;
    if (call->device == TP_CUDA_OFFLINE) return TP_OK;
    if (!kernel->workers) TP_TRY(count_workers(kernel));
    tp_gemm_problem problem = problem_of(kernel, product);
    tp_tile_schedule work = tp_gemm_share(&kernel->design.config, &problem, kernel->workers);
    call->workspace_bytes = tp_gemm_workspace_bytes(&kernel->design.config, &work);
    if (call->epilogue) call->epilogue->blocks = grid_of(kernel, work);
    if (!work.workers) return tp_fail(TP_FAILED, "gemm: this device cannot run %d clusters side by side", work.columns);
    if (problem.in_teams) TP_TRY(make_zeros(call->device, exchanges, sizeof(tp_gemm_exchange)));
    return work.split ? make_zeros(call->device, posted, sizeof(unsigned[TP_GEMM_MOST_BLOCKS][MOST_WARPS])) : TP_OK;
}

tp_function *tp_gemm_product_kernel(const tp_call *call, const tp_cuda_product *product, int64_t *blocks) {
    const Kernel *kernel = (const Kernel *)call->function;
    if (!kernel) return NULL;
    tp_gemm_problem problem = problem_of(kernel, product);
    *blocks = grid_of(kernel, tp_gemm_share(&kernel->design.config, &problem, kernel->workers));
    return call->function;
}

static void set_groups(const tp_cuda_product *product, const tp_gemm_problem *problem, tp_gemm_arguments *arguments) {
    if (product->ends) arguments->ends = (const int *)product->ends->data;
    arguments->a_pitch = (int)problem->a_pitch;
    arguments->b_pitch = (int)problem->b_pitch;
    arguments->groups = problem->groups;
    arguments->k = (int)problem->k;
    if (product->group_scales) arguments->group_scales = (const float *)product->group_scales->data;
    if (!product->index) return;
    const tp_array *source = product->grouped & TP_GEMM_GATHERS_A ? product->a : product->b;
    int size = tp_dtype_size(source->dtype);
    arguments->gather.source = source->data;
    arguments->gather.index = (const tp_long *)product->index->data;
    arguments->gather.stride = (unsigned)(leading_stride(source) * size);
    arguments->gather.width = (unsigned)(source->shape[tp_gemm_is_column_major(source) ? 1 : 2] * size);
}

tp_status tp_gemm_kernel_run(const tp_call *call, const tp_cuda_product *product, tp_gemm_arguments *arguments) {
    const Kernel *kernel = (const Kernel *)call->function;
    tp_gemm_problem problem = problem_of(kernel, product);
    TP_TRY(tp_gemm_arguments_fill(&kernel->design, &problem, kernel->workers, arguments));
    if (kernel->design.traits.b_block_rows) {
        arguments->a_scales = (const float *)product->a_scale->data;
        arguments->b_scales = (const float *)product->b_scale->data;
    }
    if (product->grouped) set_groups(product, &problem, arguments);
    arguments->partials = (float *)call->workspace;
    arguments->exchange = exchanges[call->device - TP_CUDA];
    arguments->posted = posted[call->device - TP_CUDA];
    return tp_cuda_launch_module(call->device, &kernel->function.module, grid_of(kernel, arguments->work),
                                 (const int64_t *)arguments, sizeof *arguments / sizeof(int64_t));
}
