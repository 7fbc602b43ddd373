/* Runs a generated kernel as the epilogue of a product: checks that it can, and writes its source. */
#include "backends/cuda/gemm/gemm.h"

#include "backends/cuda/codegen/generate.h"
#include "compiler/source.h"

#include <stdio.h>

/* ---- Accesses ---- */

/* How an access reaches the epilogue: through an operand of some kind, or as one of these. */
enum { UNFIT = -1, PRODUCT = -2, SCALAR = -3 };

static int64_t row_stride(const tp_access *access) { return access->by_row.rank ? access->by_row.stride[0] : 0; }

static int route_of(const tp_epilogue *fused, const tp_instruction *x) {
    const tp_access *access = &fused->kernel->accesses.at[x->access];
    if (x->access == fused->access) return PRODUCT;
    if (tp_is_side_output(x))
        return x->type != TP_FLOAT32 ? UNFIT : x->axis == TP_TOTAL ? TP_OPERAND_TOTAL : TP_OPERAND_COLUMNS;
    if ((x->kind != TP_DO_LOAD && x->kind != TP_DO_STORE) || !access->split) return UNFIT;
    if (x->kind == TP_DO_LOAD && x->level == TP_UNIFORM) return SCALAR;
    if (tp_dtype_size(access->dtype) > 4 || access->by_col.rank != 1 || access->pattern != TP_DENSE) return UNFIT;
    if (x->kind == TP_DO_LOAD && !access->by_row.rank) return TP_OPERAND_VECTOR;
    if (access->by_row.rank != 1 || row_stride(access) < fused->kernel->cols) return UNFIT;
    return x->kind == TP_DO_LOAD ? TP_OPERAND_INPUT : TP_OPERAND_OUTPUT;
}

/* Operands and scalars are numbered in the order of their instructions, here and in the text and the args below. */
static bool add_operands(tp_gemm_epilogue *epilogue, const tp_epilogue *fused) {
    const tp_kernel *kernel = fused->kernel;
    for (int i = 0, arg = TP_GEMM_FREE_ARG; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        if (x->access < 0) continue;
        const tp_access *access = &kernel->accesses.at[x->access];
        int route = route_of(fused, x);
        if (route == UNFIT || (route == SCALAR && ++arg > TP_GEMM_ARGS)) return false;
        if (route < 0) continue;
        int64_t alignment =
            access->alignment | (access->map.offset | row_stride(access)) * tp_dtype_size(access->dtype);
        tp_dtype dtype = tp_is_side_output(x) ? TP_FLOAT32 : access->dtype;
        if (tp_gemm_add_operand(epilogue, (tp_gemm_operand_kind)route, dtype, alignment) < 0) return false;
    }
    return true;
}

void tp_gemm_fused_args(const tp_epilogue *fused, int first_operand, tp_long *args) {
    const tp_kernel *kernel = fused->kernel;
    tp_long *operand = args + 2L * first_operand, *scalar = args + TP_GEMM_FREE_ARG;
    args[TP_GEMM_FLAGS_ARG] = fused->arguments[TP_ARG_FLAGS];
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        int route = x->access < 0 ? UNFIT : route_of(fused, x);
        if (route == SCALAR) *scalar++ = fused->arguments[kernel->accesses.at[x->access].argument];
        if (route < 0) continue;
        *operand++ = fused->arguments[kernel->accesses.at[x->access].argument];
        *operand++ = row_stride(&kernel->accesses.at[x->access]);
    }
}

/* ---- Text ---- */

static const char *rounded(const char *value, tp_dtype dtype) {
    return dtype == TP_FLOAT32 ? value : tp_brief("%s::round(%s)", tp_gemm_rounding(dtype), value);
}

static void print_operand(tp_source *source, tp_gemm_epilogue *epilogue, int i, int operand) {
    const tp_instruction *x = &source->kernel->instructions.at[i];
    if (x->kind == TP_DO_LOAD) {
        tp_source_define(source, i, tp_brief("operand%d[i]", operand));
    } else if (x->kind == TP_DO_STORE) {
        const char *value = tp_dtype_size(x->dtype) == 2 ? tp_brief("v%d", x->args[0]) : tp_source_stored(source, x);
        tp_line(source, "operand%d.set(i, %s);", operand, value);
    } else {
        tp_print(&epilogue->prelude,
                 "struct Fold%d {\n    TP_METHOD static float identity() { return %s; }\n"
                 "    TP_METHOD static float fold(float a, float b) { return %s(a, b); }\n};\n",
                 operand, tp_source_identity(x), tp_source_folder(x));
        tp_line(source, "operand%d.add(at, i, v%d);", operand, x->args[0]);
    }
}

static void print_scalar(tp_source *source, tp_gemm_epilogue *epilogue, int i, int arg) {
    const char *dtype = tp_dtype_name(source->kernel->instructions.at[i].dtype);
    tp_print(&epilogue->members, "    tp_%s scalar%d;\n", dtype, i);
    tp_print(&epilogue->prepare, "        scalar%d = __ldg((tp_%s *)args[%d]);\n", i, dtype, arg);
    tp_source_define(source, i, tp_brief("scalar%d", i));
}

/* The product is rounded to its dtype, as if it had been through memory, so that fusing changes no result. */
static tp_status print_kernel(tp_gemm_epilogue *epilogue, const tp_epilogue *fused, int operand) {
    const tp_kernel *kernel = fused->kernel;
    tp_source text, *source = &text;
    tp_module module = {0};
    TP_TRY(tp_cuda_begin_source(source, kernel, &module, "schedules.cuh"));
    size_t named = strlen(epilogue->name);
    snprintf(epilogue->name + named, sizeof epilogue->name - named, "%.32s", strchr(module.name, '_'));
    epilogue->prelude = source->text;
    source->text = epilogue->apply;
    source->indent = 2;
    if (kernel->raises) tp_line(source, "tp_long *const flags = (tp_long *)at.arguments.args[%d];", TP_GEMM_FLAGS_ARG);
    for (int i = 0, arg = TP_GEMM_FREE_ARG; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        const char *dtype = tp_dtype_name(x->dtype);
        if (x->kind == TP_DO_ROUND && tp_dtype_size(x->dtype) == 2) {
            tp_line(source, "const float v%d = %s;", i, rounded(tp_brief("v%d", x->args[0]), x->dtype));
        } else if (x->access < 0) {
            tp_source_define(source, i, NULL);
        } else if (route_of(fused, x) == PRODUCT) {
            tp_line(source, "const float v%d = %s;", i, rounded("product", x->dtype));
            tp_line(source, "const tp_%s e%d = tp_encode_%s(product);", dtype, i, dtype);
        } else if (route_of(fused, x) == SCALAR) {
            print_scalar(source, epilogue, i, arg++);
        } else {
            print_operand(source, epilogue, i, operand++);
        }
    }
    epilogue->apply = source->text;
    return tp_source_end(source, &module);
}

/* ---- Fusing ---- */

/* A side output must come in parts; and a flag must not be raised for the zeros past the matrix's edge. */
static bool suits(const tp_gemm_design *design, const tp_kernel *kernel) {
    const tp_gemm_config *config = &design->config;
    int64_t height = (int64_t)config->tile[0] * config->cluster[0],
            width = (int64_t)config->tile[1] * config->cluster[1];
    bool ragged = kernel->rows % height || kernel->cols % width;
    return !(kernel->raises && ragged) && (kernel->rows > design->group_m || !(kernel->col_results || kernel->totals));
}

static tp_status fuse(tp_call *call, const tp_cuda_product *product, tp_gemm_epilogue *epilogue) {
    tp_kernel *kernel = call->epilogue->kernel;
    int first_operand = epilogue->count;
    if (kernel->argument_count > TP_MAX_ARGUMENTS || !add_operands(epilogue, call->epilogue)) return TP_OK;
    tp_gemm_config config = tp_gemm_choose_fused(product, epilogue->count);
    tp_gemm_design design;
    if (tp_gemm_design_make(&config, epilogue, &design) || !suits(&design, kernel)) return TP_OK;
    kernel->specialized = true;
    kernel->schedule.kind = TP_TILE;
    kernel->row_blocks = tp_ceil_div(kernel->rows, design.group_m);
    kernel->col_blocks = 4 * tp_ceil_div(kernel->cols, config.tile[1]);
    TP_TRY(print_kernel(epilogue, call->epilogue, first_operand));
    call->epilogue->function = tp_gemm_function_for(call->device, &design, epilogue);
    return call->epilogue->function ? TP_OK : tp_failure();
}

tp_status tp_gemm_fuse_epilogue(tp_call *call, const tp_cuda_product *product) {
    tp_kernel *kernel = call->epilogue->kernel;
    int64_t n = product->out->shape[2];
    if (!tp_gemm_can_read(call->device, product) || kernel->exact || kernel->exact_ops || kernel->blocked ||
        kernel->folds_rows || kernel->scatters || (kernel->col_results && kernel->cols != n) ||
        !tp_gemm_worth_fusing(call, product))
        return TP_OK;
    int64_t cols = kernel->cols;
    tp_kernel_shape(kernel, n);
    tp_gemm_epilogue epilogue = tp_gemm_epilogue_begin(product, call->epilogue->keeps);
    tp_status status = fuse(call, product, &epilogue);
    tp_gemm_epilogue_free(&epilogue);
    if (!call->epilogue->function) tp_kernel_shape(kernel, cols);
    return status;
}
