/* libFuzzer: the input is the text of tp_formula. It must be refused with a message, or give a tensor.
 * The operands are so small that the plain evaluator runs every op. */
#include "taper.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TEXT = 256, COUNT = 3 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const double numbers[COUNT] = {0, -1, 2};
    static const tp_dtype dtypes[] = {TP_FLOAT32, TP_BFLOAT16, TP_INT64, TP_BOOL};
    if (size > MOST_TEXT) return 0;
    char *text = strndup((const char *)data, size);
    size_t scope = tp_scope_begin();
    tp_tensor *operands[4];
    for (int i = 0; i < 4; i++) operands[i] = tp_from_numbers(numbers, 1, &(int64_t){COUNT}, dtypes[i], TP_CPU);
    tp_tensor *x = tp_formula(text, operands[0], operands[1], operands[2], operands[3]);
    assert(x ? tp_numel(x) == COUNT || tp_numel(x) == 1 : tp_last_status() == TP_INVALID && *tp_last_error());
    tp_scope_end(scope);
    free(text);
    return 0;
}
