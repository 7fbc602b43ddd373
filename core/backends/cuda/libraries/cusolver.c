/* Factorisations and solves through cuSOLVER and cuBLAS. Many small matrices go to a batched function in one call, and
 * large ones one after another to a function that fills the device. */
#include "backends/cuda/libraries/cusolver.h"
#include "backends/cuda/driver/driver.h"

#include <cublas_v2.h>
#include <cusolverDn.h>
#include <float.h>

/* clang-format off */
#define BOTH(X, prefix, name) X(prefix##S##name) X(prefix##D##name)
#define SIZED(X, name) BOTH(X, cusolverDn, name) BOTH(X, cusolverDn, name##_bufferSize)
#define SOLVER_FUNCTIONS(X)                                                                                            \
    X(cusolverDnCreate) X(cusolverDnSetStream) X(cusolverDnCreateParams) X(cusolverDnCreateGesvdjInfo)                 \
    X(cusolverDnXgesvdjSetTolerance) BOTH(X, cusolverDn, potrfBatched) BOTH(X, cusolverDn, getrs)                      \
    SIZED(X, potrf) SIZED(X, getrf) SIZED(X, geqrf) SIZED(X, orgqr) SIZED(X, syevd) SIZED(X, gesvdj)                   \
    SIZED(X, gesvdjBatched)
#define BLAS_FUNCTIONS(X)                                                                                              \
    X(cublasCreate_v2) X(cublasSetStream_v2) X(cublasSetWorkspace_v2) X(cublasGetStatusString)                         \
    BOTH(X, cublas, trsm_v2) BOTH(X, cublas, trsmBatched) BOTH(X, cublas, getrfBatched) BOTH(X, cublas, getrsBatched)
/* clang-format on */

static struct { SOLVER_FUNCTIONS(TP_FUNCTION_FIELD) } solver;
static struct { BLAS_FUNCTIONS(TP_FUNCTION_FIELD) } blas;

/* CUDA 12.6 added these, so older headers and libraries lack them. */
static struct {
    cusolverStatus_t (*size)(cusolverDnHandle_t, cusolverDnParams_t, cusolverEigMode_t, cublasFillMode_t, int64_t,
                             cudaDataType, const void *, int64_t, cudaDataType, const void *, cudaDataType, size_t *,
                             size_t *, int64_t);
    cusolverStatus_t (*run)(cusolverDnHandle_t, cusolverDnParams_t, cusolverEigMode_t, cublasFillMode_t, int64_t,
                            cudaDataType, void *, int64_t, cudaDataType, void *, cudaDataType, void *, size_t, void *,
                            size_t, int *, int64_t);
} syev_batched;

typedef struct {
    cublasHandle_t blas;
    cusolverDnHandle_t solver;
    cusolverDnParams_t params;
    gesvdjInfo_t jacobi;
} Handles;

static Handles handles[TP_DEVICES_PER_TYPE];

static tp_status solver_status(cusolverStatus_t status) {
    if (!status) return TP_OK;
    if (status == CUSOLVER_STATUS_ALLOC_FAILED) return tp_fail(TP_OUT_OF_MEMORY, "linalg: cuSOLVER ran out of memory");
    return tp_fail(TP_FAILED, "linalg: cuSOLVER failed with cusolverStatus_t %d", status);
}

static tp_status blas_status(cublasStatus_t status) {
    if (!status) return TP_OK;
    return tp_fail(status == CUBLAS_STATUS_ALLOC_FAILED ? TP_OUT_OF_MEMORY : TP_FAILED, "linalg: cuBLAS: %s",
                   blas.cublasGetStatusString(status));
}

static tp_status open_libraries(void) {
    static const char *const solver_names[] = {SOLVER_FUNCTIONS(TP_FUNCTION_NAME)};
    static const char *const blas_names[] = {BLAS_FUNCTIONS(TP_FUNCTION_NAME)};
    static const char advice[] = "cuda: cuSOLVER was not found. Install the CUDA Toolkit 12 or 13, or set CUDA_HOME";
    if (solver.cusolverDnDgesvdjBatched_bufferSize) return TP_OK;
    TP_TRY(tp_cuda_find_functions(tp_cuda_open_library("libcublas", advice), TP_LENGTH(blas_names), blas_names, &blas));
    int version[3];
    TP_TRY(tp_cublas_version(version));
    void *library = tp_cuda_open_file(tp_brief("libcusolver.so.%d", version[0] - 1), advice); /* it lags by one */
    if (library && !tp_library_symbol(library, "cusolverDnXsyevBatched_bufferSize", &syev_batched.size))
        TP_TRY(tp_library_symbol(library, "cusolverDnXsyevBatched", &syev_batched.run));
    return tp_cuda_find_functions(library, TP_LENGTH(solver_names), solver_names, &solver);
}

static tp_status make_handles(Handles *own) {
    if (!own->blas) TP_TRY(blas_status(blas.cublasCreate_v2(&own->blas)));
    if (!own->solver) TP_TRY(solver_status(solver.cusolverDnCreate(&own->solver)));
    if (!own->params) TP_TRY(solver_status(solver.cusolverDnCreateParams(&own->params)));
    return own->jacobi ? TP_OK : solver_status(solver.cusolverDnCreateGesvdjInfo(&own->jacobi));
}

/* ---- A call ---- */

/* Each kind is one function, which runs twice: to size the workspace, and then to work in it. */
typedef struct {
    const tp_call *call;
    const tp_linalg_settings *settings;
    const Handles *handles;
    bool sizing, wide;
    int batch, m, n; /* of the last input */
    int64_t size, used;
} Job;

#define SOLVER(name, ...)                                                                                              \
    solver_status(job->wide ? solver.cusolverDnD##name(job->handles->solver, __VA_ARGS__)                              \
                            : solver.cusolverDnS##name(job->handles->solver, __VA_ARGS__))
#define BLAS(name, ...)                                                                                                \
    blas_status(job->wide ? blas.cublasD##name(job->handles->blas, __VA_ARGS__)                                        \
                          : blas.cublasS##name(job->handles->blas, __VA_ARGS__))

enum { THREADS = 1024, MOST_BLOCKS = 4096, BLAS_WORKSPACE = 32 << 20, JACOBI_BATCHED_UP_TO = 32 };

static void *take(Job *job, int64_t bytes) {
    int64_t at = job->used;
    job->used += tp_round_up(bytes, 256);
    return job->sizing ? NULL : job->call->workspace + at;
}

static void *in(const Job *job, int input, int index) { return tp_array_at(&job->call->inputs[input], index); }
static void *out(const Job *job, int output, int index) { return tp_array_at(&job->call->outputs[output], index); }

/* Runs a kernel of linalg.cu on about `count` threads. Sizing loads it. */
static tp_status launch(const Job *job, const char *name, int64_t count, const int64_t *words, int word_count) {
    const char *source = tp_brief("typedef %s Element;\n#include \"linalg.cu\"\n", job->wide ? "double" : "float");
    const tp_module *module = tp_cuda_builtin(job->call->device, source, name, THREADS);
    if (!module || job->sizing) return module ? TP_OK : tp_failure();
    int64_t blocks = tp_min(tp_ceil_div(count, THREADS), MOST_BLOCKS);
    return tp_cuda_launch_module(job->call->device, module, blocks, words, word_count);
}

/* Makes `size` elements of each matrix dense in `target`. A `side` transposes them. */
static tp_status copy(const Job *job, void *target, const void *source, int64_t size, int64_t stride, int side) {
    int64_t count = job->batch * size, words[] = {(intptr_t)target, (intptr_t)source, count, size, stride, side};
    if (side || (job->batch > 1 && stride != size)) return launch(job, "copy_matrices", count, words, TP_LENGTH(words));
    return job->sizing ? TP_OK : tp_cuda_copy(job->call->device, target, source, count * job->size);
}

/* The libraries work in place, so each kind starts from a copy of its last input. */
static tp_status copy_input(const Job *job, void *target) {
    const tp_array *x = &job->call->inputs[job->call->input_count - 1];
    return copy(job, target, x->data, (int64_t)job->m * job->n, x->strides[0], 0);
}

/* The addresses of the first input's matrices and of the first output's, for a batched function. */
static tp_status list_matrices(Job *job, void **inputs, void **outputs) {
    const tp_array *x = job->call->inputs, *y = job->call->outputs;
    void **list = take(job, 2 * (int64_t)job->batch * (int64_t)sizeof(void *));
    *inputs = list;
    *outputs = list ? list + job->batch : NULL;
    int64_t words[] = {(intptr_t)list, job->batch, (intptr_t)x->data, x->strides[0], (intptr_t)y->data, y->strides[0]};
    return launch(job, "list_matrices", job->batch, words, TP_LENGTH(words));
}

/* With a workspace of ours, cuBLAS allocates nothing inside a graph. */
static tp_status ready_blas(Job *job) {
    void *workspace = take(job, BLAS_WORKSPACE);
    if (job->sizing) return TP_OK;
    TP_TRY(blas_status(blas.cublasSetStream_v2(job->handles->blas, tp_gpu_of(job->call->device)->stream)));
    return blas_status(blas.cublasSetWorkspace_v2(job->handles->blas, workspace, BLAS_WORKSPACE));
}

/* A batched function gives a matrix to few multiprocessors, so it wins only with enough matrices for their size. */
static bool has_many(const Job *job, int64_t side) {
    return job->batch > 1 && side <= tp_min(64 * (int64_t)job->batch, 1024);
}

static bool is_batched(const Job *job) { return has_many(job, job->m); }

/* ---- The kinds ---- */

static tp_status cholesky(Job *job) {
    int n = job->n, room = 0;
    TP_TRY(copy_input(job, job->call->outputs->data));
    if (is_batched(job)) {
        void *unused, *l;
        TP_TRY(list_matrices(job, &unused, &l));
        return job->sizing ? TP_OK : SOLVER(potrfBatched, CUBLAS_FILL_MODE_LOWER, n, l, n, out(job, 1, 0), job->batch);
    }
    TP_TRY(SOLVER(potrf_bufferSize, CUBLAS_FILL_MODE_LOWER, n, NULL, n, &room));
    void *work = take(job, room * job->size);
    for (int i = 0; i < job->batch && !job->sizing; i++)
        TP_TRY(SOLVER(potrf, CUBLAS_FILL_MODE_LOWER, n, out(job, 0, i), n, work, room, out(job, 1, i)));
    return TP_OK;
}

static cublasOperation_t form_of(const Job *job) { return job->settings->transposed ? CUBLAS_OP_T : CUBLAS_OP_N; }

static tp_status solve_triangular(Job *job) {
    int m = job->m, n = job->n;
    cublasFillMode_t half = job->settings->upper ? CUBLAS_FILL_MODE_UPPER : CUBLAS_FILL_MODE_LOWER;
    cublasDiagType_t diagonal = job->settings->unit ? CUBLAS_DIAG_UNIT : CUBLAS_DIAG_NON_UNIT;
    const void *one = job->wide ? (const void *)&(double){1} : &(float){1};
    TP_TRY(ready_blas(job));
    TP_TRY(copy_input(job, job->call->outputs->data));
    if (is_batched(job)) {
        void *a, *x;
        TP_TRY(list_matrices(job, &a, &x));
        if (job->sizing) return TP_OK;
        return BLAS(trsmBatched, CUBLAS_SIDE_LEFT, half, form_of(job), diagonal, m, n, one, a, m, x, m, job->batch);
    }
    for (int i = 0; i < job->batch && !job->sizing; i++)
        TP_TRY(BLAS(trsm_v2, CUBLAS_SIDE_LEFT, half, form_of(job), diagonal, m, n, one, in(job, 0, i), m,
                    out(job, 0, i), m));
    return TP_OK;
}

static tp_status lu(Job *job) {
    int n = job->n, room = 0;
    TP_TRY(copy_input(job, job->call->outputs->data));
    if (is_batched(job)) {
        void *unused, *a;
        TP_TRY(ready_blas(job));
        TP_TRY(list_matrices(job, &unused, &a));
        return job->sizing ? TP_OK : BLAS(getrfBatched, n, a, n, out(job, 1, 0), out(job, 2, 0), job->batch);
    }
    TP_TRY(SOLVER(getrf_bufferSize, n, n, NULL, n, &room));
    void *work = take(job, room * job->size);
    for (int i = 0; i < job->batch && !job->sizing; i++)
        TP_TRY(SOLVER(getrf, n, n, out(job, 0, i), n, work, out(job, 1, i), out(job, 2, i)));
    return TP_OK;
}

static tp_status solve_lu(Job *job) {
    int m = job->m, n = job->n;
    TP_TRY(copy_input(job, job->call->outputs->data));
    if (is_batched(job)) {
        void *a, *x;
        TP_TRY(ready_blas(job));
        TP_TRY(list_matrices(job, &a, &x));
        if (job->sizing) return TP_OK;
        return BLAS(getrsBatched, form_of(job), m, n, a, m, in(job, 1, 0), x, m, &(int){0}, job->batch);
    }
    int *info = take(job, sizeof *info);
    for (int i = 0; i < job->batch && !job->sizing; i++)
        TP_TRY(SOLVER(getrs, form_of(job), m, n, in(job, 0, i), m, in(job, 1, i), out(job, 0, i), m, info));
    return TP_OK;
}

/* The libraries have no batched function that forms Q, so this is a kernel of ours. */
static tp_status qr_batched(Job *job, const tp_array *q) {
    void *a = job->call->outputs->data, *tau = take(job, job->batch * tp_min(job->m, job->n) * job->size);
    int64_t words[] = {(intptr_t)a, (intptr_t)tau, q ? (intptr_t)q->data : 0, job->batch,
                       job->m,      job->n,        q ? q->shape[2] : 0};
    TP_TRY(copy_input(job, a));
    return launch(job, "householder_qr", (int64_t)job->batch * THREADS, words, TP_LENGTH(words));
}

static tp_status qr(Job *job) {
    const tp_array *q = job->call->output_count == 2 ? &job->call->outputs[1] : NULL;
    int m = job->m, n = job->n, k = (int)tp_min(m, n), room = 0, q_room = 0;
    if (has_many(job, tp_max(m, n))) return qr_batched(job, q);
    TP_TRY(SOLVER(geqrf_bufferSize, m, n, NULL, m, &room));
    if (q) TP_TRY(SOLVER(orgqr_bufferSize, m, (int)q->shape[2], k, NULL, m, NULL, &q_room));
    void *tau = take(job, k * job->size), *work = take(job, tp_max(room, q_room) * job->size);
    int *info = take(job, sizeof *info);
    TP_TRY(copy_input(job, job->call->outputs->data));
    for (int i = 0; i < job->batch && !job->sizing; i++) {
        TP_TRY(SOLVER(geqrf, m, n, out(job, 0, i), m, tau, work, room, info));
        if (!q) continue;
        TP_TRY(tp_cuda_copy(job->call->device, out(job, 1, i), out(job, 0, i), job->size * m * k));
        TP_TRY(SOLVER(orgqr, m, (int)q->shape[2], k, out(job, 1, i), m, tau, work, q_room, info));
    }
    return TP_OK;
}

static tp_status eigh_batched(Job *job, cusolverEigMode_t mode, void *a) {
    const Handles *own = job->handles;
    cudaDataType type = job->wide ? CUDA_R_64F : CUDA_R_32F;
    size_t bytes = 0, host_bytes = 0;
    TP_TRY(solver_status(syev_batched.size(own->solver, own->params, mode, CUBLAS_FILL_MODE_LOWER, job->n, type, NULL,
                                           job->n, type, NULL, type, &bytes, &host_bytes, job->batch)));
    void *work = take(job, (int64_t)bytes);
    if (job->sizing) return TP_OK;
    void *host = tp_calloc(host_bytes + 1, 1);
    if (!host) return tp_failure();
    cusolverStatus_t status =
        syev_batched.run(own->solver, own->params, mode, CUBLAS_FILL_MODE_LOWER, job->n, type, a, job->n, type,
                         out(job, 0, 0), type, work, bytes, host, host_bytes, out(job, 1, 0), job->batch);
    free(host);
    return solver_status(status);
}

static tp_status eigh(Job *job) {
    bool vectors = job->call->output_count == 3;
    cusolverEigMode_t mode = vectors ? CUSOLVER_EIG_MODE_VECTOR : CUSOLVER_EIG_MODE_NOVECTOR;
    int n = job->n, room = 0;
    int64_t bytes = job->size * n * n;
    char *a = vectors ? job->call->outputs[2].data : take(job, job->batch * bytes);
    TP_TRY(copy_input(job, a));
    if (syev_batched.run && is_batched(job)) return eigh_batched(job, mode, a);
    TP_TRY(SOLVER(syevd_bufferSize, mode, CUBLAS_FILL_MODE_LOWER, n, NULL, n, NULL, &room));
    void *work = take(job, room * job->size);
    for (int i = 0; i < job->batch && !job->sizing; i++)
        TP_TRY(SOLVER(syevd, mode, CUBLAS_FILL_MODE_LOWER, n, (void *)(a + i * bytes), n, out(job, 0, i), work, room,
                      out(job, 1, i)));
    return TP_OK;
}

/* Jacobi's method. It needs room for the vectors even if they are not wanted, gives v and not its transpose, and in its
 * batched form gives all of u. */
static tp_status svd(Job *job) {
    const tp_array *outputs = job->call->outputs;
    bool vectors = job->call->output_count == 4, batched = job->batch > 1 && job->m <= JACOBI_BATCHED_UP_TO;
    cusolverEigMode_t mode = vectors ? CUSOLVER_EIG_MODE_VECTOR : CUSOLVER_EIG_MODE_NOVECTOR;
    int m = job->m, n = job->n, cols = vectors ? (int)outputs[2].shape[2] : n, room = 0;
    int64_t a_size = (int64_t)m * n, u_size = (int64_t)m * (batched ? m : cols), v_size = (int64_t)n * n;
    char *a = take(job, job->batch * a_size * job->size), *v = take(job, job->batch * v_size * job->size);
    char *u = vectors && !batched ? outputs[2].data : take(job, job->batch * u_size * job->size);
    gesvdjInfo_t jacobi = job->handles->jacobi;
    TP_TRY(solver_status(solver.cusolverDnXgesvdjSetTolerance(jacobi, job->wide ? DBL_EPSILON : FLT_EPSILON)));
    TP_TRY(batched ? SOLVER(gesvdjBatched_bufferSize, mode, m, n, NULL, m, NULL, NULL, m, NULL, n, &room, jacobi,
                            job->batch)
                   : SOLVER(gesvdj_bufferSize, mode, cols == n, m, n, NULL, m, NULL, NULL, m, NULL, n, &room, jacobi));
    void *work = take(job, room * job->size);
    TP_TRY(copy_input(job, a));
    if (batched && !job->sizing)
        TP_TRY(SOLVER(gesvdjBatched, mode, m, n, (void *)a, m, out(job, 0, 0), (void *)u, m, (void *)v, n, work, room,
                      out(job, 1, 0), jacobi, job->batch));
    for (int i = 0; i < job->batch && !batched && !job->sizing; i++) {
        int64_t at = i * job->size;
        TP_TRY(SOLVER(gesvdj, mode, cols == n, m, n, (void *)(a + at * a_size), m, out(job, 0, i),
                      (void *)(u + at * u_size), m, (void *)(v + at * v_size), n, work, room, out(job, 1, i), jacobi));
    }
    if (vectors && batched) TP_TRY(copy(job, outputs[2].data, u, (int64_t)m * cols, u_size, 0));
    return vectors ? copy(job, outputs[3].data, v, v_size, v_size, n) : TP_OK;
}

/* ---- The routine ---- */

static tp_status carry_out(const tp_call *call, bool sizing, int64_t *used) {
    static tp_status (*const KINDS[])(Job *) = {
        [TP_CHOLESKY] = cholesky,
        [TP_SOLVE_TRIANGULAR] = solve_triangular,
        [TP_LU] = lu,
        [TP_SOLVE_LU] = solve_lu,
        [TP_QR] = qr,
        [TP_EIGH] = eigh,
        [TP_SVD] = svd,
    };
    const tp_array *x = &call->inputs[call->input_count - 1];
    Job job = {call,
               call->settings,
               &handles[call->device - TP_CUDA],
               sizing,
               x->dtype == TP_FLOAT64,
               (int)x->shape[0],
               (int)x->shape[1],
               (int)x->shape[2],
               .size = tp_dtype_size(x->dtype)};
    TP_TRY(KINDS[job.settings->kind](&job));
    *used = job.used;
    return TP_OK;
}

tp_status tp_cusolver_prepare(tp_call *call) {
    TP_TRY(open_libraries());
    TP_ON_DEVICE(call->device);
    TP_TRY(make_handles(&handles[call->device - TP_CUDA]));
    return carry_out(call, true, &call->workspace_bytes);
}

tp_status tp_cusolver_run(const tp_call *call) {
    TP_ON_DEVICE(call->device);
    TP_TRY(solver_status(
        solver.cusolverDnSetStream(handles[call->device - TP_CUDA].solver, tp_gpu_of(call->device)->stream)));
    return carry_out(call, false, &(int64_t){0});
}
