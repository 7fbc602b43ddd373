/* Runs a generated kernel as the epilogue of a product: finds how it reaches memory there, and checks that it can. */
#include "backends/cuda/gemm/fused.h"

/* ---- Accesses ---- */

static bool is_transposed(const tp_access *access) {
    return access->by_row.rank == 1 && access->by_row.stride[0] == 1 && access->by_col.rank == 1;
}

/* From one row of a matrix in memory to the next. */
static int64_t row_stride(const tp_access *access) {
    const tp_map *rows = is_transposed(access) ? &access->by_col : &access->by_row;
    return rows->rank ? rows->stride[rows->rank - 1] : 0;
}

/* After how many positions a side of a table starts again; 0 if the map does not repeat like that. */
static int period_of(const tp_map *side) { return side->rank == 2 && !side->stride[0] ? (int)side->size[1] : 0; }

/* Whether it is rows of neighbours in memory. Those that it loads may repeat along either side, from a patch's start.
 */
static bool is_matrix(const tp_kernel *kernel, const tp_access *access) {
    int rows = access->written ? 0 : period_of(&access->by_row),
        cols = access->written ? 0 : period_of(&access->by_col);
    return access->by_row.rank == 1 + !!rows && access->by_col.rank == 1 + !!cols && rows % 16 == 0 &&
           row_stride(access) >= (cols ? cols : kernel->cols);
}

int tp_gemm_route(const tp_epilogue *fused, const tp_instruction *x) {
    static const int FOLDS[] = {
        [TP_PER_ROW] = TP_OPERAND_ROWS, [TP_PER_COLUMN] = TP_OPERAND_COLUMNS, [TP_TOTAL] = TP_OPERAND_TOTAL};
    if (is_statistic(x)) return x->type == TP_FLOAT32 ? TP_OPERAND_STATISTIC : UNFIT;
    if (x->access < 0) return COMPUTED;
    const tp_access *access = &fused->kernel->accesses.at[x->access];
    if (part_loaded(fused, x) >= 0) return PRODUCT;
    if (tp_is_side_output(x)) return x->type == TP_FLOAT32 ? FOLDS[x->axis] : UNFIT;
    if (is_held(x) || (x->per_row && fused->kernel->folds_rows)) return HELD;
    if (x->kind == TP_DO_INDEX && access->split) return POSITION;
    if ((x->kind != TP_DO_LOAD && x->kind != TP_DO_STORE) || !access->split) return UNFIT;
    if (is_transposed(access)) {
        bool bytes = x->kind == TP_DO_STORE && tp_dtype_size(access->dtype) == 1;
        return bytes && row_stride(access) >= fused->kernel->rows ? TP_OPERAND_TRANSPOSED : UNFIT;
    }
    if (tp_dtype_size(access->dtype) > 4 || access->pattern != TP_DENSE) return UNFIT;
    if (x->kind == TP_DO_LOAD && !access->by_row.rank && access->by_col.rank == 1) return TP_OPERAND_VECTOR;
    if (!is_matrix(fused->kernel, access)) return UNFIT;
    return x->kind == TP_DO_LOAD ? TP_OPERAND_INPUT : TP_OPERAND_OUTPUT;
}

/* Operands and held values are numbered in the order of their instructions, here, in the args below and in the source.
 */
static bool add_operands(tp_gemm_traits *traits, const tp_epilogue *fused) {
    const tp_kernel *kernel = fused->kernel;
    for (int i = 0, arg = TP_GEMM_FREE_ARG, statistics = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        int route = tp_gemm_route(fused, x);
        if (route == UNFIT || (route == HELD && ++arg > TP_GEMM_ARGS)) return false;
        if (route == TP_OPERAND_STATISTIC) {
            tp_gemm_operand statistic = {TP_OPERAND_STATISTIC, TP_FLOAT32, .pass = x->phase - 1};
            if (++statistics > TP_GEMM_STATISTICS || tp_gemm_add_operand(traits, statistic, 16) < 0) return false;
        }
        if (route < 0 || x->access < 0) continue;
        const tp_access *access = &kernel->accesses.at[x->access];
        int64_t alignment =
            access->alignment | (access->map.offset | row_stride(access)) * tp_dtype_size(access->dtype);
        tp_gemm_operand operand = {(tp_gemm_operand_kind)route, tp_is_side_output(x) ? TP_FLOAT32 : access->dtype,
                                   period_of(&access->by_row), .column_period = period_of(&access->by_col)};
        if (operand.row_period && traits->grouped) return false; /* a group's patches start anywhere */
        if (route == TP_OPERAND_ROWS && x->run < kernel->cols) traits->run = x->run;
        if (tp_gemm_add_operand(traits, operand, alignment) < 0) return false;
    }
    return true;
}

void tp_gemm_fused_args(const tp_epilogue *fused, int first_operand, tp_long *args) {
    const tp_kernel *kernel = fused->kernel;
    tp_long *operand = args + 2L * first_operand, *held = args + TP_GEMM_FREE_ARG;
    args[TP_GEMM_FLAGS_ARG] = fused->arguments[TP_ARG_FLAGS];
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        int route = tp_gemm_route(fused, x);
        if (route == HELD) *held++ = fused->arguments[kernel->accesses.at[x->access].argument];
        if (route < 0) continue;
        *operand++ = x->access < 0 ? 0 : fused->arguments[kernel->accesses.at[x->access].argument];
        *operand++ = x->access < 0 ? 0 : row_stride(&kernel->accesses.at[x->access]);
    }
}

/* ---- Fusing ---- */

static bool raises_by_column(const tp_kernel *kernel) {
    for (int i = 0; i < kernel->instructions.count; i++) {
        const tp_instruction *x = &kernel->instructions.at[i];
        if (x->kind == TP_DO_APPLY && tp_op_table[x->op].traits & TP_TRAIT_RAISES && !is_held(x)) return true;
    }
    return false;
}

/* A side output must come in parts; and a flag must not be raised for the zeros past the matrix's edge. */
static bool suits(const tp_gemm_design *design, const tp_kernel *kernel) {
    const tp_gemm_config *config = &design->config;
    int64_t height = (int64_t)config->tile[0] * config->cluster[0],
            width = (int64_t)config->tile[1] / design->traits.parts * config->cluster[1];
    bool ragged = design->traits.grouped || kernel->rows % height || kernel->cols % width;
    return !(ragged && design->traits.whole_tiles) &&
           (kernel->rows > design->group_m || !(kernel->col_results || kernel->totals));
}

static tp_status fuse(tp_call *call, const tp_cuda_product *product, tp_gemm_epilogue *epilogue) {
    tp_kernel *kernel = call->epilogue->kernel;
    int first_operand = epilogue->traits.count;
    if (kernel->argument_count > TP_MAX_ARGUMENTS || !add_operands(&epilogue->traits, call->epilogue)) return TP_OK;
    epilogue->traits.whole_tiles = raises_by_column(kernel);
    tp_gemm_config config = tp_gemm_choose_fused(call, product, &epilogue->traits);
    tp_gemm_design design;
    if (tp_gemm_design_make(&config, &epilogue->traits, &design) || !suits(&design, kernel) ||
        !tp_gemm_teams_fit(call, &design, kernel->cols))
        return TP_OK;
    kernel->specialized = true;
    kernel->schedule.kind = TP_TILE;
    kernel->row_blocks = tp_ceil_div(kernel->rows, design.group_m);
    if (product->grouped) kernel->row_blocks = kernel->rows / design.group_m + tp_gemm_groups(product) + 1;
    kernel->row_parts = tp_ceil_div(design.traits.run ? design.traits.run : kernel->cols, tp_gemm_piece(&design));
    kernel->col_blocks = 4 * tp_ceil_div(kernel->cols, config.tile[1] / design.traits.parts);
    TP_TRY(tp_gemm_print_fused(epilogue, call->epilogue, first_operand));
    call->epilogue->function = tp_gemm_function_for(call->device, &design, epilogue);
    return call->epilogue->function ? TP_OK : tp_failure();
}

/* Whether the kernel's rows are the product's, and it may run several times over them. */
static bool holds_rows(const tp_call *call, const tp_cuda_product *product) {
    const tp_kernel *kernel = call->epilogue->kernel;
    return kernel->cols == product->out->shape[2] && call->epilogue->parts == 1 && !product->grouped &&
           !product->symmetric && !kernel->raises;
}

tp_status tp_gemm_fuse_epilogue(tp_call *call, const tp_cuda_product *product) {
    tp_kernel *kernel = call->epilogue->kernel;
    int64_t n = product->out->shape[2] / call->epilogue->parts;
    if (!tp_gemm_can_read(call->device, product) || kernel->exact || kernel->exact_ops || kernel->blocked ||
        (kernel->folds_rows && !holds_rows(call, product)) || kernel->scatters ||
        (kernel->col_results && kernel->cols != n) || (kernel->row_results && n % kernel->cols))
        return TP_OK;
    int64_t cols = kernel->cols;
    tp_kernel_shape(kernel, n); /* which also counts the passes that the choices go by */
    tp_cuda_product own = call->epilogue->symmetric ? tp_gemm_halved(call->device, product) : *product;
    tp_gemm_epilogue epilogue = tp_gemm_epilogue_begin(&own, call->epilogue);
    tp_status status = tp_gemm_worth_fusing(call, product) ? fuse(call, &own, &epilogue) : TP_OK;
    tp_gemm_epilogue_free(&epilogue);
    if (!call->epilogue->function) tp_kernel_shape(kernel, cols);
    return status;
}
