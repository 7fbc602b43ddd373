/* Factorisations and solves through OpenBLAS's LAPACK. Our threads share a batch. A few large matrices go one after
 * another to OpenBLAS's own threads instead, since no caller can cut a factorisation into pieces. */
#include "backends/cpu/cpu.h"
#include "base/library.h"

#include <limits.h>

enum { TASK_WORK = 1 << 16, THREADED_WORK = 1 << 24, TASKS_PER_THREAD = 4, SCRATCH_ALIGNMENT = 64 };

/* Fortran takes every argument by address, and after them the length of each string. */
typedef const int *Size;
typedef const char *Flag;
typedef struct {
    void (*potrf)(Flag, Size, void *, Size, int *, size_t);
    void (*trsm)(Flag, Flag, Flag, Flag, Size, Size, const void *, const void *, Size, void *, Size, size_t, size_t,
                 size_t, size_t);
    void (*getrf)(Size, Size, void *, Size, int *, int *);
    void (*getrs)(Flag, Size, Size, const void *, Size, const int *, void *, Size, int *, size_t);
    void (*geqrf)(Size, Size, void *, Size, void *, void *, Size, int *);
    void (*orgqr)(Size, Size, Size, void *, Size, const void *, void *, Size, int *);
    void (*syevd)(Flag, Flag, Size, void *, Size, void *, void *, Size, int *, Size, int *, size_t, size_t);
    void (*gesdd)(Flag, Size, Size, void *, Size, void *, void *, Size, void *, Size, void *, Size, int *, int *,
                  size_t);
} Lapack;

static Lapack singles, doubles;

static tp_status load(Lapack *lapack, char prefix) {
    static const char *const NAMES[] = {"potrf", "trsm", "getrf", "getrs", "geqrf", "orgqr", "syevd", "gesdd"};
    void *library = tp_openblas();
    if (!library) return tp_failure();
    for (int i = 0; !lapack->gesdd && i < TP_LENGTH(NAMES); i++)
        TP_TRY(tp_library_symbol(library, tp_brief("%c%s_", prefix, NAMES[i]), (void **)lapack + i));
    return TP_OK;
}

/* A call's sizes, and the scratch of one task: `spare` elements, LAPACK's `work`, then its `integers`. */
typedef struct {
    const tp_call *call;
    const tp_linalg_settings *settings;
    const Lapack *lapack;
    int m, n, k;
    int64_t size, spare, work, integers, tasks;
    bool threaded;
} Job;

static Flag svd_vectors(const Job *job) {
    return job->call->output_count == 2 ? "N" : job->call->outputs[2].shape[2] > job->n ? "A" : "S";
}

/* LAPACK answers a query in the matrix's dtype, so a large float32 answer may have been rounded down. */
static int64_t asked_work(const Job *job, const double *answer) {
    return (int64_t)(tp_element_load(answer, 0, job->call->inputs->dtype).real * (1 + 0x1p-22)) + 1;
}

static void size_scratch(Job *job) {
    const tp_call *call = job->call;
    const int m = job->m, n = job->n, k = job->k, query = -1;
    int info = 0;
    double answer = 0;
    if (job->settings->kind == TP_QR) {
        const int cols = call->output_count == 2 ? (int)call->outputs[1].shape[2] : k;
        job->spare = k;
        job->lapack->geqrf(&m, &n, NULL, &m, NULL, &answer, &query, &info);
        job->work = asked_work(job, &answer);
        job->lapack->orgqr(&m, &cols, &k, NULL, &m, NULL, &answer, &query, &info);
        job->work = tp_max(job->work, asked_work(job, &answer));
    } else if (job->settings->kind == TP_EIGH) {
        /* LAPACK's own sum for these overflows silently. 64 a row leaves room for its blocked reduction. */
        bool vectors = call->output_count == 3;
        job->spare = vectors ? 0 : (int64_t)n * n;
        job->work = 1 + 64 * (int64_t)n + (vectors ? 2 * (int64_t)n * n : 0);
        job->integers = 3 + 5 * (int64_t)n;
    } else if (job->settings->kind == TP_SVD) {
        job->spare = (int64_t)m * n;
        job->integers = 8 * (int64_t)n;
        job->work = call->output_count == 2 ? 0 : 4 * (int64_t)n * n + 7 * (int64_t)n;
        if (job->work > INT_MAX) return;
        job->lapack->gesdd(svd_vectors(job), &m, &n, NULL, &m, NULL, NULL, &m, NULL, &n, &answer, &query, NULL, &info,
                           1);
        job->work = asked_work(job, &answer);
    }
}

static Job job_of(const tp_call *call) {
    const tp_array *last = &call->inputs[call->input_count - 1];
    Job job = {call,
               call->settings,
               last->dtype == TP_FLOAT32 ? &singles : &doubles,
               (int)last->shape[1],
               (int)last->shape[2],
               (int)tp_min(last->shape[1], last->shape[2]),
               .size = tp_dtype_size(last->dtype)};
    int64_t batch = last->shape[0], threads = tp_thread_count();
    double work = (double)job.m * job.n * (call->input_count > 1 ? job.m : job.k);
    job.threaded = !job.settings->repeatable && batch < threads && work >= THREADED_WORK;
    job.tasks = job.threaded || work * (double)batch < TASK_WORK ? 1 : tp_min(batch, threads * TASKS_PER_THREAD);
    size_scratch(&job);
    return job;
}

static int64_t scratch_bytes(const Job *job) {
    int64_t bytes = (job->spare + job->work) * job->size + job->integers * (int64_t)sizeof(int);
    return tp_round_up(tp_max(bytes, 1), SCRATCH_ALIGNMENT);
}

static tp_status prepare(tp_call *call) {
    TP_TRY(call->inputs->dtype == TP_FLOAT32 ? load(&singles, 's') : load(&doubles, 'd'));
    Job job = job_of(call);
    if (job.work > INT_MAX)
        return tp_fail(TP_INVALID, "%s: a matrix of (%d, %d) needs more workspace than LAPACK can count",
                       call->routine->name, job.m, job.n);
    call->workspace_bytes = job.tasks * scratch_bytes(&job);
    return TP_OK;
}

/* LAPACK works in place, so each kind starts from a copy of its last input. */
static void run_matrix(const Job *job, int64_t index, char *spare) {
    const tp_call *call = job->call;
    const Lapack *lapack = job->lapack;
    void *in[3] = {0}, *out[4] = {0};
    for (int i = 0; i < call->input_count; i++) in[i] = tp_array_at(&call->inputs[i], index);
    for (int i = 0; i < call->output_count; i++) out[i] = tp_array_at(&call->outputs[i], index);
    const int m = job->m, n = job->n, k = job->k, room = (int)job->work, integer_room = (int)job->integers;
    tp_linalg_kind kind = job->settings->kind;
    bool spared = kind == TP_SVD || (kind == TP_EIGH && !out[2]);
    void *a = spared ? spare : tp_array_at(&call->outputs[kind == TP_EIGH ? 2 : 0], index);
    memcpy(a, tp_array_at(&call->inputs[call->input_count - 1], index), (size_t)(job->size * m * n));

    char *work = spare + job->spare * job->size;
    int info = 0, *integers = (int *)(work + job->work * job->size);
    Flag form = job->settings->transposed ? "T" : "N";
    switch (kind) {
    case TP_CHOLESKY: lapack->potrf("L", &n, a, &n, out[1], 1); break;
    case TP_SOLVE_TRIANGULAR:
        lapack->trsm("L", job->settings->upper ? "U" : "L", form, job->settings->unit ? "U" : "N", &m, &n,
                     lapack == &singles ? (const void *)&(float){1} : &(double){1}, in[0], &m, a, &m, 1, 1, 1, 1);
        break;
    case TP_LU: lapack->getrf(&n, &n, a, &n, out[1], out[2]); break;
    case TP_SOLVE_LU: lapack->getrs(form, &m, &n, in[0], &m, in[1], a, &m, &info, 1); break;
    case TP_QR:
        lapack->geqrf(&m, &n, a, &m, spare, work, &room, &info);
        if (!out[1]) break;
        memcpy(out[1], a, (size_t)(job->size * m * k));
        lapack->orgqr(&m, &(int){(int)call->outputs[1].shape[2]}, &k, out[1], &m, spare, work, &room, &info);
        break;
    case TP_EIGH:
        lapack->syevd(out[2] ? "V" : "N", "L", &n, a, &n, out[0], work, &room, integers, &integer_room, out[1], 1, 1);
        break;
    case TP_SVD:
        lapack->gesdd(svd_vectors(job), &m, &n, a, &m, out[0], out[2], &m, out[3], &n, work, &room, integers, out[1],
                      1);
        break;
    }
}

static void run_task(const void *context, int64_t task) {
    const Job *job = context;
    int64_t batch = job->call->outputs->shape[0];
    char *scratch = job->call->workspace + task * scratch_bytes(job);
    for (int64_t i = batch * task / job->tasks; i < batch * (task + 1) / job->tasks; i++) run_matrix(job, i, scratch);
}

static tp_status run(const tp_call *call) {
    Job job = job_of(call);
    if (job.threaded) tp_openblas_set_threads(tp_thread_count());
    tp_parallel(job.tasks, run_task, &job);
    if (job.threaded) tp_openblas_set_threads(1);
    return TP_OK;
}

const tp_routine *tp_cpu_linalg(tp_linalg_kind kind) {
    static const tp_routine ROUTINES[] = TP_LINALG_ROUTINES(prepare, run);
    return &ROUTINES[kind];
}
