/* Collectives over the processes of a job that mpirun or srun started: MPI for CPU tensors, NCCL for GPU tensors. Each
 * library is opened at the first collective that needs it, and never without a launcher. A process that has used MPI
 * and exits with a non-zero status ends the whole job. */

/* Fails if the environment shows a job of several ranks, but does not give this process its rank and their number. */
tp_status tp_dist_check_launcher(void);
/* These four read the launcher's environment. Without one: false, 0, 1 and 0. */
bool tp_dist_launched(void);
int tp_dist_rank(void);
int tp_dist_size(void);
int tp_dist_local_rank(void);
/* A rank that has waited this long for another prints what for, and ends the job. It may be infinite. By default it is
 * the environment's TAPER_DIST_TIMEOUT, or half an hour. */
tp_status tp_dist_set_timeout(double seconds);

/* Each works in place on a contiguous buffer. Reductions are for int32, int64, float32 and float64, and sums for
 * bfloat16 too, which round after each addition. */
enum {
    TP_ALL_REDUCE,     /* `argument` is TP_SUM, TP_MAX or TP_MIN */
    TP_BROADCAST,      /* `argument` is the rank to copy from */
    TP_ALL_GATHER,     /* the buffer has one equal part per rank; fills in those of the others */
    TP_REDUCE_SCATTER, /* as TP_ALL_REDUCE, but only this rank's part gets its result */
    TP_SUM_TO_RANK     /* `argument` is the rank that gets the sum */
};

/* Starts a collective, which on a GPU runs beside later ops. Nothing may use the buffer before tp_dist_wait. Every
 * rank must start the same collectives in the same order, or all fail. Neither function records a gradient. */
tp_status tp_dist_start(int collective, tp_tensor *buffer, int argument);
/* Makes later ops wait for the collectives started so far; in a trace, for those up to this buffer's. The host does not
 * wait. */
tp_status tp_dist_wait(tp_tensor *buffer);

/* A program may start a collective before this many earlier waits, where waits with no start between them count as one.
 * So the weights of a transformer block's four products arrive while the block before it runs. */
enum { TP_DIST_LOOKAHEAD = 3 };
