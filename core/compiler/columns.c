#include "compiler/columns.h"

#include "compiler/passes.h"

/* Position (row, column) of a loop reads element (row, first + (column ^ swap)) of the product. */
typedef struct {
    int64_t first, swap;
} Reading;

/* False if the access, whose loop has rows of `width`, is no such reading. */
static bool find_reading(const tp_access *access, const tp_node *product, int64_t width, Reading *reading) {
    const tp_map *map = &access->map;
    int64_t count = tp_map_count(map), cols = tp_column_count(product), swap = 0;
    for (int d = 0; d < map->rank; d++) swap = tp_max(swap, -map->stride[d]);
    *reading = (Reading){map->offset - swap, swap};
    if (access->written || access->indirect || access->dtype != tp_node_output(product)->dtype) return false;
    if (reading->first < 0 || reading->first + width > cols || (swap && (swap & (swap - 1) || width % (2 * swap))))
        return false;
    tp_map columns = {2, reading->first, {count / width, width}, {cols, 1}}, expected;
    tp_map order = swap ? (tp_map){3, swap, {count / swap / 2, 2, swap}, {2 * swap, -swap, 1}} : tp_map_identity(count);
    return tp_map_compose(&columns, &order, &expected) && tp_map_equal(map, &expected);
}

tp_columns tp_find_columns(const tp_plan *plan, const tp_node *product, tp_epilogue *epilogue) {
    const tp_columns none = {0};
    const tp_kernel *kernel = epilogue->kernel;
    const tp_operand *result = tp_node_output(product);
    const tp_value *value = &plan->graph->values.at[result->value];
    int64_t cols = tp_column_count(product), rows = tp_map_count(&result->map) / cols;
    if (value->base >= 0 || value->bytes != rows * cols * tp_dtype_size(result->dtype)) return none;
    if (kernel->rows * kernel->cols % rows) return none;

    int64_t width = kernel->rows * kernel->cols / rows;
    Reading readings[TP_LENGTH(epilogue->accesses)];
    int found = 0;
    for (int i = 0; i < kernel->accesses.count; i++) {
        const tp_access *access = &kernel->accesses.at[i];
        if (access->value < 0 || plan->buffers.at[access->value].owner != plan->buffers.at[result->value].owner)
            continue;
        if (found == TP_LENGTH(readings) || !find_reading(access, product, width, &readings[found])) return none;
        epilogue->accesses[found++] = i;
    }
    epilogue->parts = 1;
    if (found < 2) return found && !readings->swap ? (tp_columns){readings->first, width} : none;

    bool reversed = readings[0].first + readings[0].swap > readings[1].first + readings[1].swap;
    Reading own = readings[reversed], other = readings[!reversed];
    memcpy(epilogue->accesses, (int[]){epilogue->accesses[reversed], epilogue->accesses[!reversed]}, 2 * sizeof(int));
    if (own.swap || other.first != own.first + (other.swap ? 0 : width)) return none;
    epilogue->swap = other.swap;
    epilogue->parts = other.swap ? 1 : 2;
    return (tp_columns){own.first, epilogue->parts * width};
}

const tp_node *tp_narrow_product(tp_plan *plan, const tp_node *product, tp_columns columns) {
    if (columns.count == tp_column_count(product)) return product;
    size_t count = (size_t)product->input_count + 1;
    tp_node *narrow = tp_plan_allocate(plan, 1, sizeof *narrow);
    tp_operand *operands = tp_plan_allocate(plan, count, sizeof *operands);
    if (!narrow || !operands) return NULL;
    *narrow = *product;
    narrow->operands = memcpy(operands, product->operands, count * sizeof *operands);
    /* What comes after a and ends in as many columns is b, the bias or the result. */
    for (tp_operand *x = operands + 1; x < operands + count; x++) {
        int last = x->map.rank - 1;
        if (last < 0 || x->map.size[last] != tp_column_count(product)) continue;
        x->map.offset += columns.first * x->map.stride[last];
        x->map.size[last] = columns.count;
    }
    return narrow;
}
