/* Fits y = 3x - 1 by gradient descent through Taper's C interface, with the step compiled once and replayed.
 *
 *     cc regression.c $(pkg-config --cflags --libs taper) -o regression && ./regression */
#include <stdio.h>
#include <taper.h>

enum { POINTS = 5, STEPS = 200 };

static tp_tensor *column(int64_t rows, const double *numbers) {
    return tp_from_numbers(numbers, 2, (int64_t[]){rows, 1}, TP_FLOAT32, TP_CPU);
}

static tp_status descend(tp_tensor *parameter) {
    tp_tensor *values = tp_detach(parameter);
    tp_status status = tp_copy(values, tp_formula("a - 0.01 * b", values, tp_grad(parameter), NULL, NULL));
    return status ? status : tp_set_grad(parameter, NULL);
}

/* A failed call gives NULL, which makes the next one fail too, so one check serves a whole expression. */
static tp_program *compile_step(tp_tensor *x, tp_tensor *y, tp_tensor *slope, tp_tensor *offset) {
    if (tp_trace_begin(0, NULL, NULL)) return NULL;
    tp_tensor *errors = tp_formula("square(a + b - c)", tp_matmul(x, slope), offset, y, NULL);
    tp_tensor *loss = tp_reduce(TP_SUM, errors, 3 /* both dimensions */, false, TP_FLOAT32);
    if (tp_backpropagate(loss) || descend(slope) || descend(offset)) {
        tp_trace_abandon();
        return NULL;
    }
    return tp_trace_end(0, NULL, &(tp_compile_options){0});
}

int main(void) {
    size_t scope = tp_scope_begin();
    tp_tensor *x = column(POINTS, (double[]){-2, -1, 0, 1, 2}), *y = column(POINTS, (double[]){-7, -4, -1, 2, 5});
    tp_tensor *slope = column(1, (double[]){0}), *offset = column(1, (double[]){0});

    bool failed = tp_set_requires_grad(slope, true) || tp_set_requires_grad(offset, true);
    tp_program *step = failed ? NULL : compile_step(x, y, slope, offset);
    failed = !step;
    for (int i = 0; i < STEPS && !failed; i++) failed = tp_program_run(step, NULL, NULL);

    double found[2];
    if (failed || tp_to_numbers(slope, &found[0]) || tp_to_numbers(offset, &found[1])) {
        fprintf(stderr, "%s\n", tp_last_error());
        return 1;
    }
    printf("y = %.3f x %+.3f\n", found[0], found[1]);
    tp_program_free(step);
    tp_scope_end(scope);
    return 0;
}
