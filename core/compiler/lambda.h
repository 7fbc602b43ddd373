/* A lambda (taper/lambda.h) as backends see it: the instructions of a kernel of one element. */
#ifndef TP_LAMBDA_H
#define TP_LAMBDA_H

#include "compiler/source.h"

/* Instruction, access and value i are parameter i. Value parameter_count + i is read i. */
struct tp_lambda {
    tp_kernel kernel;
    int parameter_count, read_count, result_count;
    int results[TP_LAMBDA_RESULTS];   /* an instruction, or -1 */
    unsigned uses[TP_LAMBDA_RESULTS]; /* a bit for each parameter that the result depends on */
};

static inline bool tp_lambda_gives(const tp_lambda *lambda, int result) {
    return result < lambda->result_count && lambda->results[result] >= 0;
}

/* What its source depends on: with `specialized`, its constants too. */
tp_hash tp_lambda_signature(const tp_lambda *lambda, bool specialized);
/* Fills the kernel's argument_count words, given the arrays of the reads. */
void tp_lambda_arguments(const tp_lambda *lambda, const tp_array *reads, int64_t *words);
/* Writes the statements that compute a result, into a source begun for the kernel. Parameter i is the expression
 * `parameters[i]`. Returns the name of the result's value. */
const char *tp_lambda_print(tp_source *source, const tp_lambda *lambda, int result, const char *const *parameters);

/* ---- Recording ---- */

bool tp_lambda_is_open(void);
/* Whether the open lambda computed this storage. */
bool tp_lambda_owns(const tp_storage *storage);
/* Whether the node belongs in the open lambda. */
bool tp_lambda_takes(const tp_node *node);
tp_status tp_lambda_record(const tp_node *node);

#endif
