/* Collectives on the CPU, through MPI. The library is opened at run time, so a build needs no MPI. Open MPI's handles
 * are addresses and those of MPICH and its relatives are ints; both are passed as one machine word. */
#include "backends/cpu/cpu.h"
#include "base/library.h"
#include "base/watchdog.h"

#include "dtypes.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>

typedef intptr_t Handle;

enum { WORLD, BYTE, UINT16, INT32, INT64, FLOAT32, FLOAT64, SUM, MAX, MIN, HANDLE_COUNT };

static const struct {
    const char *open_mpi;
    Handle mpich;
} HANDLES[HANDLE_COUNT] = {
    [WORLD] = {"ompi_mpi_comm_world", 0x44000000}, [BYTE] = {"ompi_mpi_byte", 0x4c00010d},
    [INT32] = {"ompi_mpi_int32_t", 0x4c000439},    [INT64] = {"ompi_mpi_int64_t", 0x4c00083a},
    [FLOAT32] = {"ompi_mpi_float", 0x4c00040a},    [FLOAT64] = {"ompi_mpi_double", 0x4c00080b},
    [SUM] = {"ompi_mpi_op_sum", 0x58000003},       [MAX] = {"ompi_mpi_op_max", 0x58000001},
    [MIN] = {"ompi_mpi_op_min", 0x58000002},       [UINT16] = {"ompi_mpi_uint16_t", 0x4c00023c},
};

typedef void Reducer(void *source, void *target, int *count, void *type);

/* What a rank has come to a meeting for. */
typedef struct {
    int64_t token;
    char what[120];
} Note;

static struct {
    int (*Init_thread)(int *count, char ***arguments, int wanted, int *provided);
    int (*Finalize)(void);
    int (*Abort)(Handle ranks, int status);
    int (*Comm_size)(Handle ranks, int *size);
    int (*Allreduce)(Handle source, void *target, int count, Handle type, Handle op, Handle ranks);
    int (*Reduce_scatter_block)(Handle source, void *target, int count, Handle type, Handle op, Handle ranks);
    int (*Bcast)(void *data, int count, Handle type, int root, Handle ranks);
    int (*Allgather)(Handle source, int sent, Handle sent_type, void *target, int count, Handle type, Handle ranks);
    int (*Reduce)(Handle source, void *target, int count, Handle type, Handle op, int root, Handle ranks);
    int (*Op_create)(Reducer *reducer, int commutes, Handle *op);
    int (*Isend)(const void *data, int count, Handle type, int rank, int tag, Handle ranks, Handle *request);
    int (*Recv)(void *data, int count, Handle type, int rank, int tag, Handle ranks, Handle status);
    int (*Wait)(Handle *request, Handle status);
    Handle handles[HANDLE_COUNT], in_place, no_status, bfloat16_sum;
    Handle *requests; /* one per rank; permanent */
    int size;         /* 0 until it has started */
} mpi;

static tp_status load(void) {
    static const char *const OPEN_MPI_FIRST[] = {"libmpi.so.40", "libmpi.so.12", "libmpich.so.12", NULL};
    bool from_mpich = getenv("MPI_LOCALRANKID") || (getenv("PMI_SIZE") && !getenv("SLURM_STEP_NUM_TASKS"));
    void *library = tp_library_open(OPEN_MPI_FIRST + from_mpich,
                                    "a job of several processes needs MPI: install openmpi-bin, or put your "
                                    "launcher's libmpi on LD_LIBRARY_PATH");
    if (!library) return tp_failure();
#define LOAD(name) TP_TRY(tp_library_symbol(library, "MPI_" #name, (void *)&mpi.name))
    LOAD(Init_thread);
    LOAD(Finalize);
    LOAD(Abort);
    LOAD(Comm_size);
    LOAD(Allreduce);
    LOAD(Reduce_scatter_block);
    LOAD(Bcast);
    LOAD(Allgather);
    LOAD(Reduce);
    LOAD(Op_create);
    LOAD(Isend);
    LOAD(Recv);
    LOAD(Wait);
#undef LOAD
    bool open_mpi = dlsym(library, HANDLES[WORLD].open_mpi);
    for (int i = 0; i < HANDLE_COUNT; i++)
        mpi.handles[i] = open_mpi ? (Handle)dlsym(library, HANDLES[i].open_mpi) : HANDLES[i].mpich;
    mpi.in_place = open_mpi ? 1 : -1;
    mpi.no_status = open_mpi ? 0 : 1;
    return TP_OK;
}

static tp_status check(int code, const char *what) {
    return code ? tp_fail(TP_FAILED, "MPI failed to %s, with code %d", what, code) : TP_OK;
}

/* ---- Meeting ---- */

static const char END[] = "the end of its program";

/* Each rank hears from every other, and not through a tree, so that it can name the one that is missing. Sets
 * `dissenter` to the first rank that came for something else, or -1, and `other` to its note. */
static tp_status exchange_notes(Note *own, bool watched, int *dissenter, Note *other) {
    enum { TAG = 0x7470 };
    Handle byte = mpi.handles[BYTE], world = mpi.handles[WORLD];
    const Note sent = *own;
    int self = tp_dist_rank(), code = 0;
    *dissenter = -1;
    for (int rank = 0; rank < mpi.size && !code; rank++)
        if (rank != self) code = mpi.Isend(&sent, sizeof sent, byte, rank, TAG, world, &mpi.requests[rank]);
    for (int rank = 0; rank < mpi.size && !code; rank++) {
        if (rank == self) continue;
        Note note = {0};
        if (watched) tp_watchdog_await(sent.what, rank);
        code = mpi.Recv(&note, sizeof note, byte, rank, TAG, world, mpi.no_status);
        if (!code) code = mpi.Wait(&mpi.requests[rank], mpi.no_status);
        if (note.token != sent.token) own->token = tp_min(tp_min(own->token, note.token), 0);
        if (*dissenter < 0 && strcmp(note.what, sent.what) != 0) *dissenter = rank, *other = note;
    }
    tp_watchdog_rest();
    return check(code, "reach the other ranks");
}

static tp_status meet(const char *what, int64_t *token) {
    Note own = {.token = token ? *token : 0}, other;
    snprintf(own.what, sizeof own.what, "%s", what);
    int dissenter;
    TP_TRY(exchange_notes(&own, true, &dissenter, &other));
    if (token) *token = own.token;
    if (dissenter < 0) return TP_OK;
    return tp_fail(TP_FAILED, "the ranks call different collectives: rank %d is at %s, but rank %d at %s",
                   tp_dist_rank(), what, dissenter, other.what);
}

/* ---- Starting and ending ---- */

/* Runs at exit. After a failure it aborts the job: MPI_Finalize would wait for ranks that are waiting for this one.
 * Otherwise the others may work on for any time, but a collective of theirs fails at once. */
static void leave(int status, void *unused) {
    (void)unused;
    (void)fflush(NULL);
    tp_watchdog_add(NULL);
    if (status) mpi.Abort(mpi.handles[WORLD], status);
    Note own = {0}, other;
    memcpy(own.what, END, sizeof END);
    for (int dissenter = mpi.size == tp_dist_size() ? 0 : -1; dissenter >= 0;)
        if (exchange_notes(&own, false, &dissenter, &other)) mpi.Abort(mpi.handles[WORLD], 1);
    mpi.Finalize();
}

/* NOLINTNEXTLINE(readability-non-const-parameter): MPI's signature */
static void add_bfloat16(void *source, void *target, int *count, void *type) {
    (void)type;
    const uint16_t *terms = source;
    uint16_t *sums = target;
    for (int i = 0; i < *count; i++)
        sums[i] = tp_encode_bfloat16(tp_decode_bfloat16(sums[i]) + tp_decode_bfloat16(terms[i]));
}

static tp_status join(void) {
    enum { THREAD_FUNNELED = 1 };
    int provided = 0;
    TP_TRY(load());
    TP_TRY(tp_watchdog_start());
    if (!mpi.requests) mpi.requests = tp_calloc((size_t)tp_dist_size(), sizeof *mpi.requests);
    if (!mpi.requests) return TP_OUT_OF_MEMORY;
    tp_watchdog_await("the start of MPI", -1);
    int code = mpi.Init_thread(NULL, NULL, THREAD_FUNNELED, &provided);
    tp_watchdog_rest();
    TP_TRY(check(code, "start"));
    on_exit(leave, NULL); /* this library is linked with -z nodelete, so `leave` is still there */
    TP_TRY(check(mpi.Op_create(add_bfloat16, true, &mpi.bfloat16_sum), "define a sum"));
    return check(mpi.Comm_size(mpi.handles[WORLD], &mpi.size), "count the ranks");
}

static tp_status open_mpi(tp_device device) {
    (void)device;
    if (!mpi.size) TP_TRY(join());
    if (mpi.size == tp_dist_size()) return TP_OK;
    return tp_fail(TP_UNAVAILABLE,
                   "the launcher started %d processes, but MPI sees %d: use the mpirun that belongs to this MPI "
                   "library, or srun --mpi=pmix",
                   tp_dist_size(), mpi.size);
}

/* ---- Collectives ---- */

static tp_status reduce(const tp_collective *request, const tp_array *buffer, int count) {
    static const int TYPES[] = {
        [TP_BFLOAT16] = UINT16, [TP_INT32] = INT32, [TP_INT64] = INT64, [TP_FLOAT32] = FLOAT32, [TP_FLOAT64] = FLOAT64};
    static const int OPS[] = {[TP_SUM] = SUM, [TP_MAX] = MAX, [TP_MIN] = MIN};
    Handle type = mpi.handles[TYPES[buffer->dtype]];
    Handle op = buffer->dtype == TP_BFLOAT16 ? mpi.bfloat16_sum : mpi.handles[OPS[tp_collective_reducer(request)]];
    if (request->collective == TP_SUM_TO_RANK) {
        bool gets = request->argument == tp_dist_rank();
        return check(mpi.Reduce(gets ? mpi.in_place : (Handle)buffer->data, gets ? buffer->data : NULL, count, type, op,
                                request->argument, mpi.handles[WORLD]),
                     "reduce");
    }
    if (request->collective == TP_ALL_REDUCE)
        return check(mpi.Allreduce(mpi.in_place, buffer->data, count, type, op, mpi.handles[WORLD]), "reduce");
    int part = count / mpi.size;
    TP_TRY(check(mpi.Reduce_scatter_block(mpi.in_place, buffer->data, part, type, op, mpi.handles[WORLD]), "reduce"));
    size_t bytes = (size_t)part * (size_t)tp_dtype_size(buffer->dtype); /* MPI leaves the result in the first part */
    memmove(buffer->data + bytes * (size_t)tp_dist_rank(), buffer->data, bytes);
    return TP_OK;
}

/* Runs the whole collective. MPI has no progress thread, so a non-blocking one would overlap with nothing. */
static tp_status start(tp_device device, const tp_collective *request, const tp_array *buffer) {
    (void)device;
    bool reduces = tp_collective_reduces(request->collective);
    int64_t count = buffer->shape[0] * (reduces ? 1 : tp_dtype_size(buffer->dtype));
    if (count > INT_MAX)
        return tp_fail(TP_INVALID, "MPI moves at most %d %s at once; split the tensor", INT_MAX,
                       reduces ? "elements" : "bytes");
    if (reduces) return reduce(request, buffer, (int)count);
    Handle byte = mpi.handles[BYTE], world = mpi.handles[WORLD];
    if (request->collective == TP_BROADCAST)
        return check(mpi.Bcast(buffer->data, (int)count, byte, request->argument, world), "broadcast");
    return check(mpi.Allgather(mpi.in_place, 0, byte, buffer->data, (int)count / mpi.size, byte, world), "gather");
}

static tp_status finished(tp_device device, const tp_array *buffer) {
    (void)device;
    (void)buffer;
    return TP_OK;
}

const tp_transport tp_mpi_transport = {.open = open_mpi, .meet = meet, .start = start, .wait = finished};
