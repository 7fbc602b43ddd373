/* Collectives on the CPU, through MPI. The library is opened at run time, so a build needs no MPI. Open MPI's handles
 * are addresses and those of MPICH and its relatives are ints; both are passed as one machine word. */
#include "backends/cpu/cpu.h"
#include "base/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>

typedef intptr_t Handle;

enum { WORLD, BYTE, INT32, INT64, FLOAT32, FLOAT64, SUM, MAX, MIN, HANDLE_COUNT };

static const struct {
    const char *open_mpi;
    Handle mpich;
} HANDLES[HANDLE_COUNT] = {
    [WORLD] = {"ompi_mpi_comm_world", 0x44000000}, [BYTE] = {"ompi_mpi_byte", 0x4c00010d},
    [INT32] = {"ompi_mpi_int32_t", 0x4c000439},    [INT64] = {"ompi_mpi_int64_t", 0x4c00083a},
    [FLOAT32] = {"ompi_mpi_float", 0x4c00040a},    [FLOAT64] = {"ompi_mpi_double", 0x4c00080b},
    [SUM] = {"ompi_mpi_op_sum", 0x58000003},       [MAX] = {"ompi_mpi_op_max", 0x58000001},
    [MIN] = {"ompi_mpi_op_min", 0x58000002},
};

static struct {
    int (*Init_thread)(int *count, char ***arguments, int wanted, int *provided);
    int (*Finalize)(void);
    int (*Abort)(Handle ranks, int status);
    int (*Comm_size)(Handle ranks, int *size);
    int (*Allreduce)(Handle source, void *target, int count, Handle type, Handle op, Handle ranks);
    int (*Reduce_scatter_block)(Handle source, void *target, int count, Handle type, Handle op, Handle ranks);
    int (*Bcast)(void *data, int count, Handle type, int root, Handle ranks);
    int (*Allgather)(Handle source, int sent, Handle sent_type, void *target, int count, Handle type, Handle ranks);
    Handle handles[HANDLE_COUNT], in_place;
    int size; /* 0 until it has started */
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
#undef LOAD
    bool open_mpi = dlsym(library, HANDLES[WORLD].open_mpi);
    for (int i = 0; i < HANDLE_COUNT; i++)
        mpi.handles[i] = open_mpi ? (Handle)dlsym(library, HANDLES[i].open_mpi) : HANDLES[i].mpich;
    mpi.in_place = open_mpi ? 1 : -1;
    return TP_OK;
}

static tp_status check(int code, const char *what) {
    return code ? tp_fail(TP_FAILED, "MPI failed to %s, with code %d", what, code) : TP_OK;
}

/* Runs at exit. After a failure it aborts the job: MPI_Finalize would wait for ranks that are waiting for this one. */
static void leave(int status, void *unused) {
    (void)unused;
    (void)fflush(NULL);
    if (status)
        mpi.Abort(mpi.handles[WORLD], status);
    else
        mpi.Finalize();
}

static tp_status join(void) {
    enum { THREAD_FUNNELED = 1 };
    int provided = 0;
    TP_TRY(load());
    TP_TRY(check(mpi.Init_thread(NULL, NULL, THREAD_FUNNELED, &provided), "start"));
    on_exit(leave, NULL); /* this library is linked with -z nodelete, so `leave` is still there */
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

static tp_status reduce(const tp_collective *request, const tp_array *buffer, int count) {
    static const int TYPES[] = {[TP_INT32] = INT32, [TP_INT64] = INT64, [TP_FLOAT32] = FLOAT32, [TP_FLOAT64] = FLOAT64};
    static const int OPS[] = {[TP_SUM] = SUM, [TP_MAX] = MAX, [TP_MIN] = MIN};
    Handle type = mpi.handles[TYPES[buffer->dtype]], op = mpi.handles[OPS[request->argument]];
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

static tp_status finished(tp_device device) {
    (void)device;
    return TP_OK;
}

const tp_transport tp_mpi_transport = {open_mpi, start, finished};
