/* The text that the C and the CUDA generator have in common. Instruction i becomes `v<i>`, access i the pointer `p<i>`,
 * and the kernel's arguments are `w[]`. Results have tp_brief's lifetime. */
#ifndef TP_SOURCE_H
#define TP_SOURCE_H

#include "compiler/kernel.h"

typedef struct {
    const tp_kernel *kernel;
    tp_text text;
    int indent;
    int64_t *arguments; /* what a specialized kernel writes in */
    bool *needed;       /* per instruction, for tp_kernel_phase */
} tp_source;

/* Names the module, and writes the includes and a function for each op. `defines` goes first. */
tp_status tp_source_begin(tp_source *source, const tp_kernel *kernel, tp_module *module, const char *defines);
/* Hands the text to the module. */
tp_status tp_source_end(tp_source *source, tp_module *module);
/* One line; indentation follows the braces at its ends. */
void tp_line(tp_source *source, const char *format, ...) TP_PRINTF(2);

/* "float", "int", "tp_long" or "double". */
const char *tp_source_type(tp_dtype dtype);
/* Declares rows, cols, row_blocks, col_blocks and the pointers. */
void tp_source_declare(tp_source *source);
/* Declares `name` as the part of an access's offset that depends on the variable `row`, or on `col`. */
void tp_source_offset(tp_source *source, const char *name, int access, bool by_col);
/* The step in memory from one column to the next. */
const char *tp_source_step(const tp_source *source, int access);

/* How far a gather or a scatter moves from its map. */
const char *tp_source_pitch(const tp_source *source, const tp_instruction *x);

/* Defines v<i> for an instruction that touches no memory, or as `value` for a load, an index or a gather. */
void tp_source_define(tp_source *source, int i, const char *value);
/* Whether an instruction has an element `e<i>` of its dtype beside its value. */
static inline bool tp_source_has_bits(const tp_instruction *x) {
    return x->kind == TP_DO_LOAD || x->kind == TP_DO_GATHER || x->kind == TP_DO_BITCAST || x->kind == TP_DO_TRANSPOSE;
}
/* Defines v<i> from what was kept of it: its element if it has one, else its value. */
void tp_source_restore(tp_source *source, int i, const char *kept);
/* Writes what does not change along a row: the instructions of one level and phase, with loads through offsets r<i>. */
void tp_source_scalars(tp_source *source, int level, int phase);
/* Writes the stores that happen once a row. */
void tp_source_row_stores(tp_source *source);
/* The bits that a store or scatter writes. A loaded element `e<i>` that is only moved keeps its bits. */
const char *tp_source_stored(const tp_source *source, const tp_instruction *store);
/* Whether they come from rounding v<args[0]>. */
bool tp_source_encodes(const tp_source *source, const tp_instruction *store);
/* A reduction's starting value; the function that folds two; and the bits that a side output writes for `total`. */
const char *tp_source_identity(const tp_instruction *reduction);
const char *tp_source_folder(const tp_instruction *reduction);
const char *tp_source_result(const tp_source *source, const tp_instruction *reduction, const char *total);

/* A long sum of floats is kept in two parts, so that its error does not grow with its length: terms are added to v<i>,
 * which every few terms is carried into high<i> (TP_CARRY in kernels/scalar.h). `index` is "" or a subscript of both.
 */
void tp_source_carry(tp_source *source, int i, const char *index);
static inline bool tp_is_float_sum(const tp_instruction *x) {
    return x->kind == TP_DO_REDUCE && x->op == TP_SUM && tp_dtype_is_float(x->type);
}

void tp_source_each_side_output(tp_source *source, void (*write)(tp_source *source, int i, const tp_instruction *x));

#endif
