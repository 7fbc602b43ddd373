/* The runtime: dtypes, layouts, storage, the allocator and devices. It holds memory and runs no op, and may use only
 * base/. Backends register their devices with it (device.h). This header has the inside of tensors and storage. */
#ifndef TP_TENSOR_H
#define TP_TENSOR_H

#include "base/base.h"

typedef struct tp_block tp_block;

/* One element in a compute dtype. Both integer types use `whole`, both float types `real`. */
typedef union {
    double real;
    int64_t whole;
} tp_element;

typedef struct tp_storage {
    int references;
    tp_device device;
    int64_t bytes;
    int64_t id;     /* grows with each storage made */
    int64_t writes; /* its version: grows with each write */
    char *data;
    bool deferred; /* has no memory: it is yet to be computed, or was a temporary of a graph that has ended */
    bool graphed;  /* it has been part of a graph */
    bool exposed;  /* code outside has its address, and may write it without a change of version */
    tp_block *block;
    void (*release)(void *owner); /* for adopted memory */
    void *owner;
} tp_storage;

/* Where a gradient goes: to one output of a tape node. */
typedef struct {
    struct tp_tape_node *node;
    int output;
} tp_edge;

struct tp_tensor {
    tp_storage *storage; /* NULL for a number, which has dtype int64 or float64; a boolean is "stored" as bool */
    tp_layout layout;
    int references;
    tp_element number;

    bool wants_grad;           /* set on leaves */
    tp_edge history;           /* counted */
    tp_tensor *grad;           /* counted */
    tp_tensor *base;           /* counted: the tensor that this one is a view of */
    int64_t rewrites;          /* how many writes changed its history; a view has the count that it last saw */
    struct tp_tape_node *leaf; /* uncounted: gathers this leaf's gradient, while a tape refers to it */
    int64_t first_use;         /* a leaf's: the tape's sequence number at its first use since a backward pass ended */
    TP_ARRAY(int) hooks;       /* a leaf's */
    int64_t noted, grad_noted; /* the last trace that took note of it, and of its gradient */
    bool traced;               /* made during a trace */
    int64_t latest_body;       /* tp_latest_body when it was made */
};

/* Set by the tape. Releases the history, gradient and hooks of a tensor that is being freed. */
extern void (*tp_drop_autograd_state)(tp_tensor *x);
/* What tp_tracing reports. The compiler keeps it current. */
extern bool tp_trace_is_open;
/* The id of the loop body that began last; ids grow. The compiler keeps it current. */
extern int64_t tp_latest_body;

/* ---- Memory (allocator.c) ---- */

/* Blocks are aligned to 512 bytes, and ordered on the device's current stream. */
tp_block *tp_allocate(tp_device device, int64_t bytes);
void tp_deallocate(tp_block *block);
char *tp_block_data(const tp_block *block);
/* Whether a device has passed its soft limit, so that it is time to collect garbage. */
bool tp_memory_pressed(void);

/* ---- Storage and tensors (tensor.c) ---- */

/* A deferred storage with one reference. */
tp_storage *tp_storage_new(tp_device device, int64_t bytes);
tp_status tp_storage_allocate(tp_storage *storage);
void tp_storage_release(tp_storage *storage);

/* A tensor with no history over `storage`, which it retains. */
tp_tensor *tp_tensor_new(tp_storage *storage, const tp_layout *layout);
/* A dense tensor whose storage is deferred until an op writes it. */
tp_tensor *tp_result(const tp_layout *layout);
/* Hands a reference to the innermost scope. */
tp_tensor *tp_scoped(tp_tensor *x);
/* Whether `x` is a tensor rather than NULL or a number; sets the error for a number. */
bool tp_given(const char *op, const tp_tensor *x);
/* Also checks that `dim` is one of x's. */
bool tp_given_dim(const char *op, const tp_tensor *x, int dim);
/* Whether two tensors share a device; sets the error if not. */
bool tp_same_device(const char *op, const tp_tensor *a, const tp_tensor *b);

/* The value of a number from tp_scalar, tp_integer or tp_boolean. */
static inline double tp_number_of(const tp_tensor *x) {
    return x->layout.dtype == TP_FLOAT64 ? x->number.real : (double)x->number.whole;
}

/* tp_dtype_check for a number that fills elements, which may also be a mask's stand-in for -infinity. */
tp_status tp_dtype_check_fill(const char *op, tp_dtype dtype, double number);

/* tp_dtype_check_fill if `x` is a number; TP_OK for a tensor. */
static inline tp_status tp_check_number(const char *op, tp_dtype dtype, const tp_tensor *x) {
    return x->storage ? TP_OK : tp_dtype_check_fill(op, dtype, tp_number_of(x));
}

/* TP_OK for a tensor, else the last failure. */
static inline tp_status tp_made(const tp_tensor *x) { return x ? TP_OK : tp_failure(); }

/* tp_requires_grad, without telling the open trace that `x` is used. */
static inline bool tp_needs_grad(tp_tensor *x) { return x->wants_grad || !tp_is_leaf(x); }

static inline char *tp_address(const tp_tensor *x) {
    return x->storage->data + x->layout.offset * tp_dtype_size(x->layout.stored);
}

/* ---- Layouts (layout.c) ---- */

#define TP_SHAPE_TEXT(x) tp_shape_text((x)->layout.rank, (x)->layout.shape)

/* Checks a shape from outside, and makes the row-major layout for it. */
tp_status tp_layout_make(tp_layout *layout, int rank, const int64_t *shape, tp_dtype dtype, tp_device device);
/* The row-major layout with the shape and device of `like`. */
tp_layout tp_layout_dense(const tp_layout *like, tp_dtype dtype);
int64_t tp_layout_count(const tp_layout *layout);
/* Elements from the first to just past the last; 0 if empty. */
int64_t tp_layout_span(const tp_layout *layout);
/* Whether the last element of a layout from outside is near enough for that not to overflow. */
bool tp_layout_addressable(const tp_layout *layout);
bool tp_layout_contiguous(const tp_layout *layout);
/* Whether no two elements can share an address. May say no for interleaved strides that never meet. */
bool tp_layout_distinct(const tp_layout *layout);
bool tp_layout_same_shape(const tp_layout *a, const tp_layout *b);
bool tp_layout_equal(const tp_layout *a, const tp_layout *b);
/* Widens the shape in `shape` to take in `other`; false if they do not broadcast. */
bool tp_layout_broadcast(tp_layout *shape, const tp_layout *other);
/* Makes `layout` a view with the given shape, with zero strides where it repeats; false if it cannot. */
bool tp_layout_expand(tp_layout *layout, int rank, const int64_t *shape);
/* The dimensions from the largest stride to the smallest. */
void tp_layout_order(const tp_layout *layout, int order[TP_MAX_RANK]);
tp_layout tp_layout_permuted(const tp_layout *layout, const int *order);

/* ---- Dtypes (dtype.c) ---- */

/* The dtype that kernels hold such values in: int32, int64, float32 or float64. */
tp_dtype tp_dtype_compute(tp_dtype dtype);
static inline bool tp_dtype_is_fp8(tp_dtype dtype) { return dtype == TP_E4M3 || dtype == TP_E5M2; }

/* tp_dtype_check without the error. Fractions count as held by integer dtypes, which truncate them. */
bool tp_dtype_holds(tp_dtype dtype, double number);

tp_element tp_element_load(const void *data, int64_t index, tp_dtype dtype);
void tp_element_store(void *data, int64_t index, tp_dtype dtype, tp_element value);
/* From the compute dtype `from` to the compute dtype of `to`, ready to be stored as `to` with one rounding. */
tp_element tp_element_convert(tp_element value, tp_dtype from, tp_dtype to);

#endif
