/* Matrix products through cuBLASLt. It is column-major, so it is asked for the transpose: its A is our b. */
#include "backends/cuda/libraries/cublaslt.h"
#include "backends/cuda/driver/driver.h"
#include "backends/cuda/libraries/tune.h"
#include "compiler/cache.h"

#include <cublasLt.h>
#include <stdio.h>

/* clang-format off */
#define LT_FUNCTIONS(X)                                                                                                \
    X(cublasLtCreate) X(cublasLtGetVersion) X(cublasLtGetStatusString) X(cublasLtMatmul)                               \
    X(cublasLtMatmulDescCreate) X(cublasLtMatmulDescDestroy) X(cublasLtMatmulDescSetAttribute)                         \
    X(cublasLtMatrixLayoutCreate) X(cublasLtMatrixLayoutDestroy) X(cublasLtMatrixLayoutSetAttribute)                   \
    X(cublasLtMatmulPreferenceCreate) X(cublasLtMatmulPreferenceDestroy) X(cublasLtMatmulPreferenceSetAttribute)       \
    X(cublasLtMatmulAlgoGetHeuristic)
/* clang-format on */

static struct { LT_FUNCTIONS(TP_FUNCTION_FIELD) } lt;

static tp_status check(cublasStatus_t status) {
    if (!status) return TP_OK;
    return tp_fail(status == CUBLAS_STATUS_ALLOC_FAILED ? TP_OUT_OF_MEMORY : TP_FAILED, "matmul: cuBLASLt: %s",
                   lt.cublasLtGetStatusString(status));
}

#define LT(name, ...) check(lt.cublasLt##name(__VA_ARGS__))
/* Sets an attribute of a MatmulDesc, a MatrixLayout or a MatmulPreference. */
#define SET(kind, object, attribute, type, value)                                                                      \
    LT(kind##SetAttribute, object, CUBLASLT_##attribute, &(type){value}, sizeof(type))

static tp_status open_library(void) {
    static const char *const names[] = {LT_FUNCTIONS(TP_FUNCTION_NAME)};
    static const char advice[] = "cuda: cuBLASLt was not found. Install the CUDA Toolkit 12 or 13, or set CUDA_HOME";
    if (lt.cublasLtMatmulAlgoGetHeuristic) return TP_OK;
    return tp_cuda_find_functions(tp_cuda_open_library("libcublasLt", advice), TP_LENGTH(names), names, &lt);
}

tp_status tp_cublas_version(int version[3]) {
    TP_TRY(open_library());
    int packed = (int)lt.cublasLtGetVersion();
    memcpy(version, (int[]){packed / 10000, packed / 100 % 100, packed % 100}, 3 * sizeof *version);
    return TP_OK;
}

/* ---- What a device keeps ---- */

typedef struct {
    CUstream stream;
    void *memory;
} Workspace;

static struct {
    cublasLtHandle_t handle;
    TP_ARRAY(Workspace) workspaces;
} states[TP_DEVICES_PER_TYPE];

static size_t workspace_bytes(tp_device device) {
    return (size_t)(tp_cuda_target_of(device)->arch >= 90 ? 32 : 4) << 20;
}

/* The current stream's workspace, allocated on first use. */
static tp_status find_workspace(tp_device device, void **memory) {
    __typeof__(states->workspaces) *known = &states[device - TP_CUDA].workspaces;
    CUstream stream = tp_gpu_of(device)->stream;
    for (int i = 0; i < known->count; i++)
        if (known->at[i].stream == stream) return *memory = known->at[i].memory, TP_OK;
    if (!TP_RESERVE(*known, 1)) return TP_OUT_OF_MEMORY;
    tp_status status = tp_cuda_allocate(device, (int64_t)workspace_bytes(device), memory);
    if (!status) known->at[known->count++] = (Workspace){stream, *memory};
    return status;
}

/* ---- Plans ---- */

/* All that a plan depends on. It is hashed, so it has no padding. */
typedef struct {
    int64_t dtype, rows, cols, pitch, batch_stride, transposed, alignment;
} Matrix;

enum { A, B, D, MATRICES };

typedef struct {
    Matrix matrices[MATRICES];
    int64_t device, batch, bias_dtype /* or -1 */, scaled, tf32, fast_accumulation, block_rows[2], factored, tuned;
} Problem;

typedef struct {
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t layouts[MATRICES];
    cublasLtMatmulAlgo_t algorithm;
} Plan;

static cudaDataType_t data_type(int64_t dtype) {
    static const cudaDataType_t types[TP_DTYPE_COUNT] = {
        [TP_E4M3] = CUDA_R_8F_E4M3,  [TP_E5M2] = CUDA_R_8F_E5M2, [TP_FLOAT16] = CUDA_R_16F,
        [TP_BFLOAT16] = CUDA_R_16BF, [TP_FLOAT32] = CUDA_R_32F,  [TP_FLOAT64] = CUDA_R_64F};
    return types[dtype];
}

/* Read as column-major, a row-major matrix is its transpose already. */
static Matrix matrix_of(const tp_array *x, bool row_major) {
    int fine = row_major ? 2 : 1, coarse = 3 - fine;
    int64_t pitch = tp_max(x->strides[coarse], x->shape[fine]), batch_stride = x->shape[0] > 1 ? x->strides[0] : 0;
    int64_t offsets = x->alignment | (pitch | batch_stride) * tp_dtype_size(x->dtype);
    return (Matrix){x->dtype, x->shape[fine], x->shape[coarse], pitch, batch_stride, !row_major, offsets & -offsets};
}

static Matrix operand_of(const tp_array *x) { return matrix_of(x, x->strides[2] == 1 && x->strides[1] >= x->shape[2]); }

static Problem problem_of(tp_device device, const tp_cuda_product *product) {
    Problem problem = {
        {[A] = operand_of(product->b), [B] = operand_of(product->a), [D] = matrix_of(product->out, true)},
        device,
        product->out->shape[0],
        product->bias ? product->bias->dtype : -1,
        product->a_scale || product->b_scale,
        product->tf32 && product->a->dtype == TP_FLOAT32,
        product->fast_accumulation,
        {[A] = product->b_block_rows, [B] = product->a_block_rows},
        product->factors != NULL,
        tp_cuda_tuning()};
    return problem;
}

static tp_status describe_matrix(const Matrix *matrix, int64_t batch, cublasLtMatrixLayout_t *layout) {
    TP_TRY(LT(MatrixLayoutCreate, layout, data_type(matrix->dtype), (uint64_t)matrix->rows, (uint64_t)matrix->cols,
              matrix->pitch));
    if (batch == 1) return TP_OK;
    TP_TRY(SET(MatrixLayout, *layout, MATRIX_LAYOUT_BATCH_COUNT, int32_t, (int32_t)batch));
    return SET(MatrixLayout, *layout, MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t, matrix->batch_stride);
}

static tp_status set_pointers(const Plan *plan, const void *bias, const void *a_scale, const void *b_scale) {
    if (bias) TP_TRY(SET(MatmulDesc, plan->operation, MATMUL_DESC_BIAS_POINTER, const void *, bias));
    if (!a_scale && !b_scale) return TP_OK;
    TP_TRY(SET(MatmulDesc, plan->operation, MATMUL_DESC_A_SCALE_POINTER, const void *, b_scale));
    return SET(MatmulDesc, plan->operation, MATMUL_DESC_B_SCALE_POINTER, const void *, a_scale);
}

static tp_status describe_blocks(const Problem *problem, cublasLtMatmulDesc_t operation) {
#if CUBLAS_VERSION >= 120900
    int32_t modes[2];
    for (int i = A; i <= B; i++)
        modes[i] = problem->block_rows[i] == 1 ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
                                               : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
    TP_TRY(SET(MatmulDesc, operation, MATMUL_DESC_A_SCALE_MODE, int32_t, modes[A]));
    return SET(MatmulDesc, operation, MATMUL_DESC_B_SCALE_MODE, int32_t, modes[B]);
#else
    (void)problem, (void)operation;
    return tp_fail(TP_UNAVAILABLE, "matmul: for block scales, build with the CUDA Toolkit 12.9 or later");
#endif
}

/* Makes the plan's descriptors. `placeholder` stands for the addresses that are not known yet. */
static tp_status describe(const Problem *problem, Plan *plan, const void *placeholder) {
    const Matrix *matrices = problem->matrices;
    bool wide = matrices[D].dtype == TP_FLOAT64, biased = problem->bias_dtype >= 0;
    cublasComputeType_t sums = problem->tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    TP_TRY(LT(MatmulDescCreate, &plan->operation, wide ? CUBLAS_COMPUTE_64F : sums, wide ? CUDA_R_64F : CUDA_R_32F));
    cublasLtMatmulDesc_t operation = plan->operation;
    if (matrices[A].transposed) TP_TRY(SET(MatmulDesc, operation, MATMUL_DESC_TRANSA, int32_t, CUBLAS_OP_T));
    if (matrices[B].transposed) TP_TRY(SET(MatmulDesc, operation, MATMUL_DESC_TRANSB, int32_t, CUBLAS_OP_T));
    if (problem->fast_accumulation) TP_TRY(SET(MatmulDesc, operation, MATMUL_DESC_FAST_ACCUM, int8_t, 1));
    if (problem->block_rows[A]) TP_TRY(describe_blocks(problem, operation));
    if (problem->factored)
        TP_TRY(SET(MatmulDesc, operation, MATMUL_DESC_POINTER_MODE, int32_t, CUBLASLT_POINTER_MODE_DEVICE));
    if (biased) TP_TRY(SET(MatmulDesc, operation, MATMUL_DESC_EPILOGUE, uint32_t, CUBLASLT_EPILOGUE_BIAS));
    if (biased && problem->bias_dtype != matrices[D].dtype)
        TP_TRY(SET(MatmulDesc, operation, MATMUL_DESC_BIAS_DATA_TYPE, int32_t, data_type(problem->bias_dtype)));
    for (int i = 0; i < MATRICES; i++) TP_TRY(describe_matrix(&matrices[i], problem->batch, &plan->layouts[i]));
    const void *scale = problem->scaled ? placeholder : NULL;
    return set_pointers(plan, biased ? placeholder : NULL, scale, scale);
}

/* Tells the heuristics the alignments and the workspace. Split sums must be added up in the compute type: the other
 * schemes round each part, or use atomics. */
static tp_status set_preferences(const Problem *problem, cublasLtMatmulPreference_t limits) {
    const Matrix *m = problem->matrices;
    TP_TRY(SET(MatmulPreference, limits, MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t, (uint32_t)m[A].alignment));
    TP_TRY(SET(MatmulPreference, limits, MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t, (uint32_t)m[B].alignment));
    TP_TRY(SET(MatmulPreference, limits, MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, uint32_t, (uint32_t)m[D].alignment));
    TP_TRY(SET(MatmulPreference, limits, MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, uint32_t, (uint32_t)m[D].alignment));
    TP_TRY(SET(MatmulPreference, limits, MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t,
               CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    return SET(MatmulPreference, limits, MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t,
               workspace_bytes((tp_device)problem->device));
}

enum { MOST_CANDIDATES = 8 };

typedef struct {
    int count;
    cublasLtMatmulHeuristicResult_t at[MOST_CANDIDATES];
} Candidates;

/* Asks cuBLASLt for up to `wanted` algorithms, the most promising first. */
static tp_status find_candidates(const Problem *problem, const Plan *plan, int wanted, Candidates *candidates) {
    cublasLtMatmulPreference_t limits = NULL;
    TP_TRY(LT(MatmulPreferenceCreate, &limits));
    tp_status status = set_preferences(problem, limits);
    cublasStatus_t found = CUBLAS_STATUS_SUCCESS;
    if (!status)
        found = lt.cublasLtMatmulAlgoGetHeuristic(states[problem->device - TP_CUDA].handle, plan->operation,
                                                  plan->layouts[A], plan->layouts[B], plan->layouts[D],
                                                  plan->layouts[D], limits, wanted, candidates->at, &candidates->count);
    lt.cublasLtMatmulPreferenceDestroy(limits);
    if (found) candidates->count = 0;
    return status || found == CUBLAS_STATUS_NOT_SUPPORTED ? status : check(found);
}

/* Where a product's operands are. Those that it does not have are NULL. */
typedef struct {
    const void *a, *b, *bias, *a_scale, *b_scale;
    const float *factors;
    void *out;
    bool wide;
} Operands;

static tp_status multiply(tp_device device, const Plan *plan, const Operands *at) {
    static const double wide[] = {1, 0};
    static const float narrow[] = {1, 0};
    void *workspace = NULL;
    TP_TRY(find_workspace(device, &workspace));
    TP_TRY(set_pointers(plan, at->bias, at->a_scale, at->b_scale));
    const float *factors = at->factors ? at->factors : narrow;
    const void *alpha = at->wide ? (const void *)wide : factors,
               *beta = at->wide ? (const void *)(wide + 1) : factors + 1;
    return LT(Matmul, states[device - TP_CUDA].handle, plan->operation, alpha, at->b, plan->layouts[A], at->a,
              plan->layouts[B], beta, at->out, plan->layouts[D], at->out, plan->layouts[D], &plan->algorithm, workspace,
              workspace_bytes(device), tp_gpu_of(device)->stream);
}

/* ---- Tuning ---- */

typedef struct {
    tp_device device;
    Plan plan;
    const Candidates *candidates;
    Operands operands;
} Trial;

static tp_status try_candidate(void *context, int index) {
    Trial *trial = context;
    trial->plan.algorithm = trial->candidates->at[index].algo;
    return multiply(trial->device, &trial->plan, &trial->operands);
}

static int64_t bytes_of(const Problem *problem, int which) {
    const Matrix *matrix = &problem->matrices[which];
    int64_t elements = (problem->batch - 1) * matrix->batch_stride + matrix->cols * matrix->pitch;
    return tp_round_up(elements * tp_dtype_size((tp_dtype)matrix->dtype), 256);
}

/* Times the candidates. The operands are noise, since a card draws less power on zeros and so runs faster. The scales
 * and the bias read that noise too. */
static tp_status race(const Problem *problem, const Plan *plan, const Candidates *candidates, tp_gemm_timing *ranking) {
    const double seconds = 2e-3; /* short, since a run waits for this at each new size */
    tp_device device = (tp_device)problem->device;
    int64_t a = bytes_of(problem, B), b = bytes_of(problem, A), out = bytes_of(problem, D);
    void *scratch = NULL;
    TP_TRY(tp_cuda_allocate(device, out + a + b + 256, &scratch));
    char *noise = (char *)scratch + out, *factors = noise + a + b;
    const void *scale = problem->scaled ? noise : NULL;
    Trial trial = {device,
                   *plan,
                   candidates,
                   {noise, noise + a, problem->bias_dtype >= 0 ? noise : NULL, scale, scale,
                    problem->factored ? (const float *)factors : NULL, scratch,
                    .wide = problem->matrices[D].dtype == TP_FLOAT64}};
    tp_status status = tp_cuda_fill_noise(device, noise, a + b, (tp_dtype)problem->matrices[A].dtype);
    if (!status) status = tp_cuda_upload(device, factors, (float[]){1, 0}, 2 * sizeof(float));
    if (!status)
        status = tp_cuda_run_race(&(tp_cuda_race){device, candidates->count, seconds, try_candidate, &trial}, ranking);
    tp_cuda_free(device, scratch);
    return status;
}

/* An algorithm is plain data, valid for one version of the library on one model of GPU. */
static tp_hash saved_key(Problem problem) {
    tp_hash key = {0};
    tp_hash_text(&key, tp_brief("cublaslt %zu", lt.cublasLtGetVersion()));
    tp_hash_bytes(&key, tp_cuda_target_of((tp_device)problem.device), sizeof(tp_cuda_target));
    problem.device = 0;
    tp_hash_bytes(&key, &problem, sizeof problem);
    return key;
}

static bool load_algorithm(tp_hash key, Plan *plan) {
    size_t bytes = 0;
    const void *saved = tp_cuda_saved_winner(key, &bytes);
    return saved && bytes == sizeof plan->algorithm && memcpy(&plan->algorithm, saved, bytes);
}

static const char *product_text(const tp_cuda_product *product) {
    return tp_brief("%s %s times %s %s%s giving %s", tp_dtype_name(product->a->dtype),
                    tp_shape_text(3, product->a->shape), tp_dtype_name(product->b->dtype),
                    tp_shape_text(3, product->b->shape), product->bias ? " plus a bias" : "",
                    tp_dtype_name(product->out->dtype));
}

static void report(const tp_cuda_product *product, int count, const tp_gemm_timing *ranking) {
    for (int i = 0; i < count; i++)
        if (ranking[i].candidate == 0)
            fprintf(stderr, "taper: tuned %s: candidate %d of %d takes %.1f us, the first %.1f us\n",
                    product_text(product), ranking->candidate + 1, count, 1e6 * ranking->seconds,
                    1e6 * ranking[i].seconds);
}

static tp_status choose_algorithm(const Problem *problem, const tp_cuda_product *product, Plan *plan) {
    if (problem->tuned) TP_TRY(tp_cache_open());
    if (problem->tuned && load_algorithm(saved_key(*problem), plan)) return TP_OK;
    Candidates candidates = {0};
    TP_TRY(find_candidates(problem, plan, problem->tuned ? MOST_CANDIDATES : 1, &candidates));
    if (!candidates.count) return tp_fail(TP_FAILED, "matmul: cuBLASLt has no kernel for %s", product_text(product));
    tp_gemm_timing ranking[MOST_CANDIDATES] = {0};
    if (candidates.count > 1) {
        TP_TRY(race(problem, plan, &candidates, ranking));
        report(product, candidates.count, ranking);
    }
    plan->algorithm = candidates.at[ranking->candidate].algo;
    if (problem->tuned) tp_cuda_save_winner(saved_key(*problem), &plan->algorithm, sizeof plan->algorithm);
    return TP_OK;
}

/* ---- The routine ---- */

static tp_status make_plan(const Problem *problem, const tp_cuda_product *product, Plan *plan) {
    tp_device device = (tp_device)problem->device;
    if (problem->batch > INT32_MAX) return tp_fail(TP_INVALID, "matmul: on a GPU, a batch must be below 2^31");
    TP_TRY(open_library());
    TP_ON_DEVICE(device);
    if (!states[device - TP_CUDA].handle) TP_TRY(LT(Create, &states[device - TP_CUDA].handle));
    void *workspace = NULL;
    TP_TRY(find_workspace(device, &workspace));
    TP_TRY(describe(problem, plan, workspace));
    return choose_algorithm(problem, product, plan);
}

static void free_plan(Plan *plan) {
    if (plan->operation) lt.cublasLtMatmulDescDestroy(plan->operation);
    for (int i = 0; i < MATRICES; i++)
        if (plan->layouts[i]) lt.cublasLtMatrixLayoutDestroy(plan->layouts[i]);
    free(plan);
}

/* The library's heuristics cannot be told that a bias is badly aligned, so such a one is copied first. */
static int64_t staged_bias_bytes(const tp_cuda_product *product) {
    const tp_array *bias = product->bias;
    return bias && bias->alignment < 16 ? product->out->shape[2] * tp_dtype_size(bias->dtype) : 0;
}

tp_status tp_cuda_product_prepare(tp_call *call, const tp_cuda_product *product) {
    static tp_table plans;
    if (call->device == TP_CUDA_OFFLINE || call->device < TP_CUDA) return TP_OK;
    call->workspace_bytes = staged_bias_bytes(product);
    Problem problem = problem_of(call->device, product);
    tp_hash key = {0};
    tp_hash_bytes(&key, &problem, sizeof problem);
    call->plan = (Plan *)tp_table_get(&plans, key);
    if (call->plan) return TP_OK;

    Plan *plan = tp_calloc(1, sizeof *plan);
    if (!plan) return TP_OUT_OF_MEMORY;
    if (make_plan(&problem, product, plan) || tp_table_put(&plans, key, (uintptr_t)plan))
        return free_plan(plan), tp_failure();
    call->plan = plan;
    return TP_OK;
}

static const void *data_of(const tp_array *x) { return x ? x->data : NULL; }

tp_status tp_cuda_product_run(const tp_call *call, const tp_cuda_product *product) {
    TP_ON_DEVICE(call->device);
    Operands at = {product->a->data,          product->b->data,
                   data_of(product->bias),    data_of(product->a_scale),
                   data_of(product->b_scale), data_of(product->factors),
                   product->out->data,        product->out->dtype == TP_FLOAT64};
    if (staged_bias_bytes(product)) {
        TP_TRY(tp_cuda_copy(call->device, call->workspace, at.bias, staged_bias_bytes(product)));
        at.bias = call->workspace;
    }
    return multiply(call->device, call->plan, &at);
}
