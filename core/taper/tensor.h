/* Strided tensors over shared storage: lifetime, layout and access from the host. */

typedef int tp_dtype;
enum {
    TP_BOOL,
    TP_UINT8,
    TP_INT32,
    TP_INT64,
    TP_E4M3,
    TP_E5M2,
    TP_FLOAT16,
    TP_BFLOAT16,
    TP_FLOAT32,
    TP_FLOAT64,
    TP_HIF8, /* only ever stored: such a tensor presents a nominal dtype */
    TP_INT8, /* last, so that the numbers of the others stay as released */
    TP_DTYPE_COUNT
};

const char *tp_dtype_name(tp_dtype dtype);
int tp_dtype_size(tp_dtype dtype);
bool tp_dtype_is_float(tp_dtype dtype);
/* PyTorch's promotion of two dtypes; but int8 and uint8 give int32, as there is no int16. */
tp_dtype tp_dtype_promote(tp_dtype a, tp_dtype b);
/* What `number` becomes when it is stored as `dtype`. */
double tp_dtype_round(tp_dtype dtype, double number);
/* Fails, naming `op`, if `number` is outside the dtype's range: it would wrap round, or become infinite or NaN. */
tp_status tp_dtype_check(const char *op, tp_dtype dtype, double number);

enum { TP_MAX_RANK = 8 };

typedef struct {
    tp_device device;
    tp_dtype dtype;  /* what ops see */
    tp_dtype stored; /* what memory holds: `dtype`, or TP_HIF8 */
    int rank;
    int64_t offset; /* like strides, in elements */
    int64_t shape[TP_MAX_RANK], strides[TP_MAX_RANK];
} tp_layout;

typedef struct tp_tensor tp_tensor;

size_t tp_scope_begin(void);
/* Drops the tensors returned since the matching tp_scope_begin. */
void tp_scope_end(size_t scope);
tp_tensor *tp_retain(tp_tensor *x);
void tp_release(tp_tensor *x);
/* For bindings, which open no scope: retains `x` and drops every other tensor returned so far. Returns whether a
 * device has passed its soft limit, so that it is time to collect garbage. */
bool tp_claim(tp_tensor *x);
/* For finalisers, which may run between any two calls: releases `x` at the next tp_claim or tp_sweep. */
void tp_release_later(tp_tensor *x);
void tp_sweep(void);

const tp_layout *tp_layout_of(const tp_tensor *x);
int64_t tp_numel(const tp_tensor *x);
bool tp_is_contiguous(const tp_tensor *x);
/* Whether two elements may share an address. */
bool tp_overlaps(const tp_tensor *x);
/* Equal for tensors that share storage, and never reused. */
int64_t tp_storage_id(const tp_tensor *x);
/* Counts the writes to the tensor's storage. */
int64_t tp_version(const tp_tensor *x);

tp_tensor *tp_empty(int rank, const int64_t *shape, tp_dtype dtype, tp_device device);
/* A number as an operand of pointwise ops. Like a Python scalar in PyTorch, it does not widen a tensor's dtype. */
tp_tensor *tp_scalar(double value);
tp_tensor *tp_integer(int64_t value);
tp_tensor *tp_boolean(bool value);
/* Copies row-major host memory that holds elements of `dtype`. */
tp_tensor *tp_from_bytes(const void *bytes, int rank, const int64_t *shape, tp_dtype dtype, tp_device device);
/* Copies row-major host numbers, rounding them to `dtype`. Refuses one that is outside its range. */
tp_tensor *tp_from_numbers(const double *numbers, int rank, const int64_t *shape, tp_dtype dtype, tp_device device);
/* A tensor over memory that someone else owns. `release(owner)`, if given, runs when the last view goes. */
tp_tensor *tp_adopt(void *data, const tp_layout *layout, void (*release)(void *owner), void *owner);
/* Rebinds `x` to the storage and layout of `source`. Its gradient is dropped if it no longer fits. */
tp_status tp_rebind(tp_tensor *x, tp_tensor *source);

/* The address of the first element, on the tensor's device. The caller may write through it at any time, so programs
 * no longer keep anything that they have computed from this memory. */
tp_status tp_data(tp_tensor *x, void **address);
/* Both wait for the device and copy the elements in row-major order: as stored, or as doubles. */
tp_status tp_to_bytes(tp_tensor *x, void *bytes);
tp_status tp_to_numbers(tp_tensor *x, double *numbers);

/* A read of one element that does not stall the device. */
typedef struct tp_pending tp_pending;
tp_pending *tp_item_async(tp_tensor *x);
bool tp_pending_ready(tp_pending *pending);
tp_status tp_pending_get(tp_pending *pending, double *number);
void tp_pending_free(tp_pending *pending);
