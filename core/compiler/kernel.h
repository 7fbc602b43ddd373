/* A kernel: straight-line instructions over a loop of rows x cols, and the schedule that a backend chose for them.
 *
 * Its signature is all that its source depends on. Addresses, sizes, strides and constants are its arguments, passed as
 * one array of 64-bit integers. So kernels of one signature share a function, or even a launch. */
#ifndef TP_KERNEL_H
#define TP_KERNEL_H

#include "ir/backend.h"
#include "ir/op.h"

/* What a value changes with, as bits. */
enum { TP_UNIFORM = 0, TP_BY_ROW = 1, TP_BY_COL = 2 };

/* How neighbouring columns lie in memory. */
typedef enum {
    TP_SAME,    /* on one element */
    TP_DENSE,   /* side by side, and aligned for the schedule's vectors */
    TP_STRIDED, /* any other way */
    TP_ACROSS   /* apart, while rows lie side by side: the tile schedule transposes it */
} tp_access_pattern;

/* The descriptor of an input or an output. A chunk is an input, and a part of a concatenation an output, whose map
 * covers a part of its value. */
typedef struct {
    int value; /* -1 for an index, which has no memory */
    tp_dtype dtype;
    int alignment; /* of the value's start */
    bool written;
    bool indirect; /* a gather or scatter adds to the map; a partial result has no map at all */
    tp_map map;    /* over rows x cols */

    bool split; /* if not, by_col is the whole map and takes row * cols + col */
    tp_map by_row, by_col;
    tp_access_pattern pattern;
    int side;     /* of the block schedule, like the next two; see blocks.h */
    int span;     /* by_col takes the column over this */
    int straight; /* so many aligned steps of by_col are always one stride apart */
    bool cached;  /* in shared memory, for a row too long for registers */
    int argument; /* its address, or an index's offset; then size and stride of each dimension of by_row and by_col */
} tp_access;

typedef enum {
    TP_DO_LOAD,      /* access */
    TP_DO_INDEX,     /* access */
    TP_DO_CONSTANT,  /* number */
    TP_DO_APPLY,     /* op of args */
    TP_DO_CONVERT,   /* args[0] as `type`, ready to be rounded once to `dtype` */
    TP_DO_ROUND,     /* args[0] rounded to `dtype` */
    TP_DO_BITCAST,   /* args[0] stored as the one-byte dtype `op` and read back as `dtype` */
    TP_DO_GATHER,    /* access, moved by args[0] times the pitch in `number` */
    TP_DO_TRANSPOSE, /* what the staging args[0] left, from the other side */
    TP_DO_HADAMARD,  /* of each `run` of args[0] */
    TP_DO_REDUCE,    /* folds args[0] with `op` along `axis`. A row's value, or a side output to access */
    TP_DO_STORE,     /* args[0] to access */
    TP_DO_STAGE,     /* args[0] to on-chip memory, as `dtype` */
    TP_DO_SCATTER    /* args[0] to access, moved by args[1] times the pitch; `op` is TP_SUM or TP_OVERWRITE */
} tp_instruction_kind;

typedef struct {
    tp_instruction_kind kind;
    int op;
    tp_dtype type; /* the compute dtype of its value */
    tp_dtype dtype;
    tp_axis axis;
    int per_row; /* a store that happens once a row */
    int side;    /* 1 if it works on the transposed matrix */
    int grain;   /* of a store, a reduction or a transform: the positions that each element of its node's loop covers */
    int run;     /* the elements that a row reduction or a transform takes together, if a short run or a side output */
    int exact;   /* an op that is never approximated */
    int access, arg_count, args[TP_MAX_ARITY];
    tp_element number;
    int node, input; /* where in the graph a constant comes from; node is -1 if from nowhere */
    int carry;       /* in a scan, of a load and the store that gives it the next row's value: that load + 1 */

    int level;    /* TP_BY_ROW | TP_BY_COL */
    int phase;    /* how many row reductions, one after another, it waits for */
    int span;     /* the aligned positions over which its value does not change, in the block schedule */
    int argument; /* of `number` */
    bool literal; /* the source has `number` written in, as all the kernels of its list have the same */
} tp_instruction;

static inline bool tp_is_side_output(const tp_instruction *x) { return x->kind == TP_DO_REDUCE && x->access >= 0; }

typedef enum {
    TP_POINTWISE, /* elements are independent */
    TP_ROW,       /* a row stays on chip through any number of reductions */
    TP_COLUMN,    /* threads keep their columns and walk down the rows */
    TP_TILE,      /* like TP_COLUMN, with TP_ACROSS accesses passing through shared memory */
    TP_BLOCK      /* short runs stay in a thread or a few; see blocks.h. `width` and `height` are those of a tile */
} tp_schedule_kind;

/* For kernel names and probes. With no default case, the compiler reports a schedule that has no name. */
static inline const char *tp_schedule_name(tp_schedule_kind kind) {
    switch (kind) {
    case TP_POINTWISE: return "pointwise";
    case TP_ROW: return "row";
    case TP_COLUMN: return "column";
    case TP_TILE: return "tile";
    case TP_BLOCK: return "block";
    }
    return "unknown";
}

typedef struct {
    tp_schedule_kind kind;
    int vector;        /* columns that a thread moves at once */
    int items;         /* vectors that a thread holds at once; 0 if it loops over a long row */
    int width;         /* threads along a row */
    int height;        /* threads down a column */
    int cached_cols;   /* room in shared memory for each cached access */
    int across_vector; /* rows that a thread moves at once in a TP_ACROSS access */
    int slab;          /* if not 0, blocks go down so many columns of blocks before they move across */
    int narrow;        /* positions fit 32 bits */
    int persistent;    /* as many blocks as the device runs at once share the rows, to keep partial results few */
    int long_sums;     /* a thread adds so many terms to a side output that it compensates for rounding */
} tp_schedule;

enum { TP_ARG_FLAGS, TP_ARG_ROWS, TP_ARG_COLS, TP_ARG_ROW_BLOCKS, TP_ARG_COL_BLOCKS, TP_FIXED_ARGUMENTS };
/* More arguments than this go through a table in device memory: a launch takes 4,096 bytes of arguments. */
enum { TP_MAX_ARGUMENTS = 500 };

struct tp_kernel {
    int64_t rows, cols; /* one row, until a reduction or the schedule says otherwise */
    TP_ARRAY(tp_instruction) instructions;
    TP_ARRAY(tp_access) accesses;
    int phases;      /* row reductions in sequence; stores happen after the last */
    int row_results; /* side outputs per row, which only an epilogue has */
    int col_results; /* side outputs per column */
    int totals;      /* side outputs over everything */
    bool folds_rows, scatters;
    bool raises; /* it may set a device flag */
    bool exact;
    bool exact_ops;   /* some are exact, so nothing contracts to FMA */
    bool blocked;     /* it is for the block schedule */
    int64_t line;     /* the columns that that must take, or 0 for one row */
    bool in_order;    /* one block walks all the rows of its columns, and all of a total */
    bool scans;       /* its rows are the steps of a scan, and so in order */
    bool specialized; /* the source has all arguments but addresses and TP_ARG_ROW_BLOCKS written in */
    /* The function's argument is {table, subkernels}. The table holds each subkernel's first block, then each one's
     * arguments. */
    bool listed;

    tp_schedule schedule;
    int64_t row_blocks, col_blocks; /* block b has row block b / col_blocks and column block b % col_blocks */
    int64_t row_parts;              /* of a side output per row */
    int argument_count;
};

static inline int64_t tp_kernel_blocks(const tp_kernel *kernel) { return kernel->row_blocks * kernel->col_blocks; }

/* A side output has one part per row block (per column), or per block (total). With more than one, the parts are
 * written in the compute dtype, part after part, and another kernel finishes them. */
static inline int64_t tp_kernel_parts(const tp_kernel *kernel, tp_axis axis) {
    return axis == TP_TOTAL ? tp_kernel_blocks(kernel) : axis == TP_PER_ROW ? kernel->row_parts : kernel->row_blocks;
}

/* Cuts a persistent kernel's grid to the blocks that run at once. It keeps two row blocks: it was compiled for parts.
 */
static inline void tp_kernel_limit_grid(tp_kernel *kernel, int resident_blocks) {
    kernel->row_blocks = tp_min(kernel->row_blocks, tp_max(2, resident_blocks / kernel->col_blocks));
}

/* For schedules: views the loop as rows of `cols`, and works out splits, levels, phases and arguments. Walks are left
 * as for vectors of one. */
void tp_kernel_shape(tp_kernel *kernel, int64_t cols);
/* The largest power of two, up to `most`, by which all accesses can step along a row. */
int tp_kernel_widest(const tp_kernel *kernel, int most);
/* Whether `count` elements at once along the last dimension of `along` are always aligned, up to 16 bytes. */
bool tp_access_aligned(const tp_access *access, const tp_map *along, int count);
/* The row length at which some access becomes TP_ACROSS, or 0. */
int64_t tp_kernel_transposed_cols(const tp_kernel *kernel);
/* Marks in `needed` what the given phase computes: its row reductions, or in the last phase the outputs. What is
 * uniform is left out, and with `by_rows` also what changes only by row. False if that leaves nothing. */
bool tp_kernel_phase(const tp_kernel *kernel, int phase, bool by_rows, bool *needed);

/* A constant of a compute dtype, as the argument that passes it. */
int64_t tp_constant_argument(tp_element number, tp_dtype type);
tp_hash tp_kernel_signature(const tp_kernel *kernel);
/* Fills argument_count arguments. addresses[v] is the start of value v; with NULL, address arguments are 0. */
void tp_kernel_arguments(const tp_kernel *kernel, char *const *addresses, const int64_t *flags, int64_t *arguments);

#endif
