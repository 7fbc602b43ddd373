/* The arguments of the kernels of generation, for C11 and for CUDA. Comes after dtypes.h. */
#ifndef TP_DECODE_ARGUMENTS_H
#define TP_DECODE_ARGUMENTS_H

/* ---- matvec.cu ---- */

/* The matrix's rows in a block, and how much of each a warp loads at once. */
enum { TP_MATVEC_ROWS = 8, TP_MATVEC_CHUNK = 256 };

typedef struct {
    const unsigned short *x, *matrix, *bias;
    unsigned short *result;
    tp_long x_stride, matrix_stride;
    int n, k;
    int constant; /* no kernel that may still be running writes the matrix */
} tp_matvec_arguments;

/* ---- The rest ---- */

enum {
    TP_STREAMS = 4,
    TP_SMALL_WARPS = 4, /* in a block of store.cu or merge.cu */
    TP_DECODE_THREADS = 256,
    TP_DECODE_ROWS = 8,  /* of queries, in a block */
    TP_DECODE_STEP = 16, /* the keys that a warp takes at once */
    TP_DECODE_PARTS = 64,
    TP_DECODE_WORDS = 256
};

/* (batch, heads, length) rows, with strides in bytes. */
typedef struct {
    char *data;
    tp_long by_batch, by_head, by_row;
} tp_rows;

typedef struct {
    const tp_long *position;
    tp_long *flags;
    tp_long capacity;
    int count, batch, heads, length;
    struct {
        tp_rows from;
        char *to;
        int bytes; /* of a row */
    } caches[2 * TP_STREAMS];
} tp_store_arguments;

/* The results of the parts of the keys, for each of (batch, queries, heads). */
typedef struct {
    float *outputs; /* (..., count, size) */
    float *peaks;   /* (..., count, 2): the largest score, and the sum of the weights with that subtracted */
    int count;
} tp_decode_parts;

typedef struct {
    tp_rows q, keys[TP_STREAMS], values[TP_STREAMS];
    const float *tables[TP_STREAMS];
    tp_decode_parts parts;
    tp_long *flags;
    int length;
    float scale;
    tp_long words[TP_DECODE_WORDS]; /* the arguments of the user's functions */
} tp_decode_arguments;

typedef struct {
    tp_decode_parts parts;
    unsigned short *output;
    float *lse;
    int rows, heads, queries, size;
} tp_merge_arguments;

#endif
