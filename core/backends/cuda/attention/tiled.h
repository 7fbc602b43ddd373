/* Our own attention kernels for Hopper (kernels/attention/): source.c writes one, and tiled.c launches it. */
#ifndef TP_CUDA_TILED_H
#define TP_CUDA_TILED_H

#include "compiler/lambda.h"
#include "dtypes.h"

#include "attention/arguments.h"

/* All that a kernel's source depends on, beside the user's functions. It is hashed, so it has no padding. */
typedef struct {
    int pass, dtype;
    int qk_size, v_size; /* the heads' sizes, rounded up to whole panels */
    int step, stages;
    int jobs; /* whose kept operands have room at once */
    int finds_delta;
    int ragged; /* a length is not a whole number of tiles */
    int run;    /* of rounded probabilities; 0 in the other passes */
    int specialized;
    tp_attention_sizes sizes; /* zeros unless it is specialized */
} tp_tiled_design;

tp_status tp_tiled_generate(const tp_tiled_design *design, const tp_lambda *functions, const char *name,
                            tp_module *module);
int tp_tiled_shared_bytes(const tp_tiled_design *design);

#endif
