/* Fusing ops: briefly inside eager code, or once for many replays. */

/* Ops between begin and end are gathered and run as fused kernels. Only tensors still referenced at the end get
 * memory. Regions nest, and inside a trace they do nothing. After TP_OUT_OF_MEMORY call end again, or abandon. */
void tp_fuse_begin(void);
tp_status tp_fuse_end(void);
void tp_fuse_abandon(void);
/* Runs what the open region has gathered so far, which abandoning it then cannot lose. */
tp_status tp_fuse_flush(void);

/* A traced function, ready to replay. */
typedef struct tp_program tp_program;
/* Memory for temporaries, shared by the variants of one function. */
typedef struct tp_arena tp_arena;

typedef struct {
    bool exact;      /* round where eager does: no FMA contraction, no approximate functions */
    bool unfused;    /* one kernel per op; on the CPU, the plain evaluator */
    tp_arena *arena; /* NULL: the program gets its own */
} tp_compile_options;

tp_arena *tp_arena_new(void);
void tp_arena_release(tp_arena *arena);

/* Starts recording ops instead of running them. `stand_ins` receives the tensors to use for `arguments`. */
tp_status tp_trace_begin(int count, tp_tensor *const *arguments, tp_tensor **stand_ins);
/* Lets the program make cheap values again instead of holding them across its peak of memory, for up to `share` more
 * memory traffic than its library calls have. */
void tp_trace_recompute(double share);
/* Lets it make `x` where it is read, outside that share, if that moves at most `price` bytes for each that it spares.
 */
void tp_trace_make_late(const tp_tensor *x, float price);
/* Ends the trace, also on failure. Nothing has run yet. */
tp_program *tp_trace_end(int count, tp_tensor *const *results, const tp_compile_options *options);
void tp_trace_abandon(void);
bool tp_tracing(void);
/* Between these two, ops run at once, outside any trace or tp_when_begin. */
void tp_trace_suspend(void);
void tp_trace_resume(void);
/* Keeps the ops before and after it in separate kernels, and stops reuse of earlier results. For recomputing. */
void tp_trace_fence(void);

/* ---- A compiled backward, for a function whose results leave the trace with their history ---- */

/* Whether a backward pass could still go through `x`. */
bool tp_trace_differentiable(tp_tensor *x);
/* The same for each of several, in one walk of their tape. */
tp_status tp_trace_find_differentiable(int count, tp_tensor *const *tensors, bool *found);
/* Borrowed: a tensor from outside that the trace has used, or NULL past the last. */
tp_tensor *tp_trace_captured(int index);
/* Opens a second trace inside the first, which tp_trace_end or tp_trace_abandon returns to. `grads` receives a
 * row-major stand-in for the gradient of each result. The second program's arguments are those, then what it borrowed.
 */
tp_status tp_trace_fork(int count, tp_tensor *const *results, tp_tensor **grads);
/* Borrowed: the bytes of a storage that the second trace read from the first, or NULL past the last. With `made`, those
 * that the first must give as results; without, captured ones, which must not change in between. */
tp_tensor *tp_trace_lent(int index, bool made);

/* ---- Replaying ---- */

/* NULL if the program is valid for these arguments and the tensors that it captured; else what differs. */
const char *tp_program_mismatch(tp_program *program, int count, tp_tensor *const *arguments);
tp_status tp_program_run(tp_program *program, tp_tensor *const *arguments, tp_tensor **results);
void tp_program_free(tp_program *program);

/* While on, all that runs on the CPU is also compiled for the offline CUDA target, and fails if that does. Those
 * kernels never run, so they are optimised less. */
void tp_rehearse(bool on);
/* The same and faster: most kernels wait until this is turned off, which fails if one of them does. */
tp_status tp_rehearse_in_batches(bool on);

typedef struct {
    int ops, kernels, calls; /* primitives kept; launches of generated kernels; library calls */
    int64_t arena_bytes;
    int64_t captures; /* how often the steps were recorded as a device graph */
} tp_program_stats;

void tp_program_describe(const tp_program *program, tp_program_stats *stats);
