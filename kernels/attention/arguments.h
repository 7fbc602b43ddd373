/* The argument of the attention kernels, for C11 and for CUDA. Comes after dtypes.h. */
#ifndef TP_ATTENTION_ARGUMENTS_H
#define TP_ATTENTION_ARGUMENTS_H

#include "tile/tensor_map.h"

enum { TP_ATTENTION_WORDS = 256, TP_ATTENTION_SOURCES = 8 };

typedef struct {
    int batch, heads, key_heads, queries, keys;
    int ahead, behind; /* the band: how far from its own position a query may look */
    int section;       /* the heads whose streamed operands fit in L2 together */
    int last_section;  /* enough heads that the other jobs of the last section outlast its longest */
} tp_attention_sizes;

typedef struct __attribute__((aligned(128))) {
    tp_tensor_map kept[2], streamed[2], results[3];
    float *lse;           /* (batch, heads, queries) */
    float *delta;         /* likewise: the mean of the gradient of a row's weights, less that of its log-sum-exp */
    const void *out;      /* for a pass that finds delta */
    int out_vectors;      /* of 16 bytes, in one of its rows */
    const float *factors; /* of FP8 operands: of the scores, of the result, and the logarithm of the weights' */
    unsigned char *tiles; /* the kind of each tile */
    float *source_gradients[TP_ATTENTION_SOURCES];
    tp_long *flags; /* the device's */
    tp_attention_sizes sizes;
    float scale;
    tp_long words[TP_ATTENTION_WORDS]; /* the arguments of the user's functions */
} tp_attention_arguments;

#endif
