/* Errors, devices, memory and modes. */

typedef int tp_status;
enum {
    TP_OK,
    TP_INVALID,       /* the caller broke a rule */
    TP_OUT_OF_MEMORY, /* nothing changed: free memory and repeat the call */
    TP_UNAVAILABLE,   /* a device, library or compiler is missing */
    TP_FAILED,        /* a device, library or compiler reported a fault */
    TP_INTERRUPTED    /* tp_interrupt() was called */
};

const char *tp_last_error(void);
tp_status tp_last_status(void);
/* Makes the next op fail with TP_INTERRUPTED. Safe in a signal handler. */
void tp_interrupt(void);
/* Seconds on a monotonic clock. */
double tp_clock(void);

/* A device is its type times TP_DEVICES_PER_TYPE plus its index. */
typedef int tp_device;
enum { TP_DEVICES_PER_TYPE = 64, TP_CPU = 0, TP_CUDA = TP_DEVICES_PER_TYPE, TP_DEVICE_LIMIT = 2 * TP_DEVICES_PER_TYPE };

/* Parses "cpu", "cuda" or "cuda:N" and opens that device. */
tp_status tp_device_open(const char *name, tp_device *device);
const char *tp_device_name(tp_device device);
/* 0 when the type's driver or hardware is missing; tp_last_error() then names the piece. */
int tp_device_count(const char *type);
/* Waits for the device's work, and reports a bad index that it met. */
tp_status tp_synchronize(tp_device device);

typedef struct {
    int64_t live, peak, reserved; /* bytes in use, their maximum, and bytes held from the system */
} tp_memory_stats;

void tp_memory(tp_device device, tp_memory_stats *stats);
void tp_memory_reset_peak(tp_device device);
/* Gives cached blocks back to the system. */
void tp_memory_trim(tp_device device);
/* Allocations that would take the device's live bytes past `bytes` fail. 0 lifts the limit. */
void tp_memory_set_limit(tp_device device, int64_t bytes);
/* Lets `count` allocations succeed and fails the next one, once. A negative count cancels that. */
void tp_memory_fail_after(int64_t count);
/* Moves every device's soft limit to 40% above its live bytes. Call it after a collection. */
void tp_memory_collected(void);

/* The core's own host memory, for tests: requests made, those that tp_heap_fail refused, and blocks taken less blocks
 * freed. All count from tp_heap_watch(true). */
typedef struct {
    int64_t requests, refused, blocks;
} tp_heap_stats;

void tp_heap_watch(bool on);
void tp_heap_counts(tp_heap_stats *stats);
/* While watched, lets `after` requests succeed and fails the next `count`. */
void tp_heap_fail(int64_t after, int64_t count);

typedef struct {
    bool grad;       /* ops are recorded on the tape */
    bool tf32;       /* float32 products may use TF32 */
    bool repeatable; /* every op gives the same bits on every run */
    int autocast;    /* the tp_dtype that products run in, or -1 */
    int place;       /* what is running, from tp_place(); it labels the ops of a trace */
    bool exact;      /* the ops of a trace round as eager ones do, in a program that is not exact too */
} tp_mode_set;

/* The modes in force. Callers change them in place. */
tp_mode_set *tp_modes(void);
/* Interns a label such as a layer path. 0 is the empty label, and what any gets if memory runs out. */
int tp_place(const char *label);
const char *tp_place_label(int place);

/* Restarts the random stream of every device. */
tp_status tp_seed(uint64_t seed);
