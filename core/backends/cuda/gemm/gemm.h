/* The inside of our GEMM. A config and an epilogue make a design; a design is compiled into a kernel; a kernel and a
 * problem's sizes make the work that kernels/gemm/gemm.cu does. */
#ifndef TP_GEMM_H
#define TP_GEMM_H

#include "backends/cuda/driver/hopper.h"
#include "backends/cuda/gemm/product.h"
#include "compiler/plan.h"

#include "dtypes.h"
#include "gemm/arguments.h"

/* ---- Rules (rules.c) ---- */

int tp_gemm_kernel_arch(const tp_gemm_config *config);
tp_status tp_gemm_smem_limit(int arch, int64_t *bytes);

/* ---- Epilogues (epilogue.c) ---- */

/* The operands of kernels/gemm/operands.h and statistics.h. */
typedef enum {
    TP_OPERAND_INPUT,
    TP_OPERAND_VECTOR,
    TP_OPERAND_OUTPUT,
    TP_OPERAND_TRANSPOSED,
    TP_OPERAND_MIRRORED,
    TP_OPERAND_ROWS,
    TP_OPERAND_COLUMNS,
    TP_OPERAND_TOTAL,
    TP_OPERAND_STATISTIC
} tp_gemm_operand_kind;

/* How many tensor maps, and places in a slot, a staged matrix takes. */
static inline int tp_gemm_copies(tp_gemm_operand_kind kind) { return kind == TP_OPERAND_MIRRORED ? 2 : 1; }
static inline bool tp_gemm_is_matrix(tp_gemm_operand_kind kind) {
    return kind != TP_OPERAND_VECTOR && kind < TP_OPERAND_ROWS;
}

/* Operand i is the member operand<i> of the generated struct. Its address is arg 2 i and its row stride arg 2 i + 1.
 * Then come the addresses of the scales and of the device's flags, and args for the epilogue's own text. */
enum { TP_GEMM_OPERANDS = 16, TP_GEMM_SCALES = 3 };
enum {
    TP_GEMM_SCALE_ARG = 2 * TP_GEMM_OPERANDS,
    TP_GEMM_FLAGS_ARG = TP_GEMM_SCALE_ARG + TP_GEMM_SCALES,
    TP_GEMM_FREE_ARG
};

typedef struct {
    tp_gemm_operand_kind kind;
    tp_dtype dtype;
    int row_period, column_period; /* if not 0, an input is a table that repeats after so many */
    int pass;                      /* in which a statistic is folded */
} tp_gemm_operand;

/* All of an epilogue that its design depends on. It is hashed as bytes, so it has no padding. */
typedef struct {
    int parts, swap, run; /* as in operands.h */
    int passes;           /* as in statistics.h */
    int grouped;          /* as in the product */
    int b_block_rows;     /* if not 0, the product has block scales, which its main loop applies */
    int scales;           /* a bit for each scale of the product that it has */
    bool may_narrow;      /* it has a generated kernel, and the product has 16 bits and no bias; see sums.h */
    bool stageable;       /* the rows of every matrix start at multiples of 16 bytes */
    bool paired;          /* n is even, and every operand's pairs of elements are aligned */
    bool whole_tiles;     /* it may raise a flag, and must not for the zeros past the matrix's edge */
    int count;
    tp_gemm_operand operands[TP_GEMM_OPERANDS];
} tp_gemm_traits;

bool tp_gemm_has_operand(const tp_gemm_traits *traits, tp_gemm_operand_kind kind);

typedef struct {
    tp_gemm_traits traits;
    char name[40];   /* ends the kernel's name */
    tp_text prelude; /* definitions before the struct, among them a struct Fold<i> for each side output */
    tp_text members;
    tp_text begin_row; /* statements that run before each PASS for each of a lane's rows: `w`, `number`, `row` */
    tp_text apply;     /* statements for element `i` of the Patch `at`, whose loads of the product are `product<p>` */
} tp_gemm_epilogue;

/* Starts an epilogue with what belongs to the product itself: its scales, its bias, and its output unless the `fused`
 * kernel, which may be NULL, is the only reader. */
tp_gemm_epilogue tp_gemm_epilogue_begin(const tp_cuda_product *product, const tp_epilogue *fused);
/* Sets the args of what tp_gemm_epilogue_begin added, and returns how many operands that is. */
int tp_gemm_epilogue_args(const tp_cuda_product *product, const tp_epilogue *fused, tp_long *args);
/* Adds an operand whose address and row stride are multiples of `alignment` bytes. Returns its number, or -1 if full.
 */
int tp_gemm_add_operand(tp_gemm_traits *traits, tp_gemm_operand operand, int64_t alignment);
void tp_gemm_epilogue_free(tp_gemm_epilogue *epilogue);
/* Sets the args of the generated kernel that runs as the epilogue (fused.c). */
void tp_gemm_fused_args(const tp_epilogue *fused, int first_operand, tp_long *args);

/* ---- Designs (design.c, source.c) ---- */

/* A config with every automatic choice made, and the sizes that follow from it. gemm.cu explains the terms. */
typedef struct {
    tp_gemm_config config;
    tp_gemm_traits traits;
    int groups, group_m, threads, producer_registers, consumer_registers, finisher_registers;
    bool promote, narrows, relays;
    int patch_n, input_bytes, input_slot_bytes, output_slot_bytes, input_depth, output_depth, warp_bytes;
    int shared_bytes;
    struct {
        int map, offset; /* a staged matrix's tensor map and place in its slot; else -1 and 0 */
    } places[TP_GEMM_OPERANDS];
} tp_gemm_design;

/* Both sides of the cooperative tile whose promoted sums are relayed to warpgroups that only run the epilogue. */
enum { TP_GEMM_RELAYED_TILE = 128 };

/* Fails if the config breaks a rule or is not one that we build. */
tp_status tp_gemm_design_make(const tp_gemm_config *config, const tp_gemm_traits *traits, tp_gemm_design *design);
/* The columns that each partial result of a row's reduction covers. */
int tp_gemm_piece(const tp_gemm_design *design);
/* Fills in the module's source, which the caller frees, and its name and needs. */
tp_status tp_gemm_generate(const tp_gemm_design *design, const tp_gemm_epilogue *epilogue, tp_module *module);

/* The struct of operands.h that rounds to a 16-bit dtype. */
const char *tp_gemm_rounding(tp_dtype dtype);

static inline int tp_gemm_cluster_size(const tp_gemm_config *config) { return config->cluster[0] * config->cluster[1]; }

/* ---- Work (work.c) ---- */

/* The array of a gathered operand is the gather's source, whose rows are not the product's. */
static inline int64_t tp_gemm_depth(const tp_cuda_product *product) {
    return product->grouped & TP_GEMM_GATHERS_A ? product->b->shape[1] : product->a->shape[2];
}

static inline int tp_gemm_groups(const tp_cuda_product *product) {
    return (int)(product->ends ? product->ends : product->out)->shape[0];
}

typedef struct {
    tp_device device;
    int64_t m, n, k;
    char *a, *b;
    int64_t a_stride, b_stride; /* the ones that are not 1 */
    int grouped, groups;        /* as in the product, and how many it has */
    int64_t a_pitch, b_pitch;   /* as in the kernel's argument */
    bool in_teams;              /* the tiles of the same rows must run side by side */
} tp_gemm_problem;

/* Shares a problem out among at most `workers` clusters. */
tp_tile_schedule tp_gemm_share(const tp_gemm_config *config, const tp_gemm_problem *problem, int workers);
int64_t tp_gemm_workspace_bytes(const tp_gemm_config *config, const tp_tile_schedule *work);
/* Fills in everything but the args, which the caller has set, and Stream-K's memory. */
tp_status tp_gemm_arguments_fill(const tp_gemm_design *design, const tp_gemm_problem *problem, int workers,
                                 tp_gemm_arguments *arguments);

/* ---- Choices (choose.c) ---- */

/* The product, marked as symmetric where computing half of it is the faster. tp_gemm_can_read must hold. */
tp_cuda_product tp_gemm_halved(tp_device device, const tp_cuda_product *product);
/* Whether our kernel runs a product with no epilogue, and with which config. tp_gemm_can_read must hold. */
tp_status tp_gemm_choose_plain(const tp_call *call, const tp_cuda_product *product, tp_gemm_config *config, bool *ours);
bool tp_gemm_worth_fusing(const tp_call *call, const tp_cuda_product *product);
tp_gemm_config tp_gemm_choose_fused(const tp_call *call, const tp_cuda_product *product, const tp_gemm_traits *traits);
/* Whether a design with several passes has room for its teams, in rows of `n` columns, and leaves few blocks over. */
bool tp_gemm_teams_fit(const tp_call *call, const tp_gemm_design *design, int64_t n);
tp_gemm_config tp_gemm_choose_grouped(const tp_cuda_product *product, bool fused);

/* ---- Kernels (launch.c) ---- */

static inline bool tp_gemm_is_column_major(const tp_array *x) {
    return x->strides[2] != 1 || x->strides[1] < x->shape[2];
}
/* Whether the TMA can read both operands where they lie, on a device that has one. */
bool tp_gemm_can_read(tp_device device, const tp_cuda_product *product);
/* `config` with the architecture, dtypes and layouts of the product. */
tp_gemm_config tp_gemm_config_for(tp_gemm_config config, const tp_cuda_product *product);

/* A function that lasts as long as the process, and may not be loaded yet. */
tp_function *tp_gemm_function_for(tp_device device, const tp_gemm_design *design, const tp_gemm_epilogue *epilogue);
const tp_gemm_design *tp_gemm_design_of(const tp_function *function);
/* The two halves of a routine. The function becomes the call's, and `arguments` comes with its args set. */
tp_status tp_gemm_kernel_prepare(tp_call *call, tp_function *function, const tp_cuda_product *product);
tp_status tp_gemm_kernel_run(const tp_call *call, const tp_cuda_product *product, tp_gemm_arguments *arguments);

#endif
