/* Lambdas: functions of single elements, traced from ordinary ops, that a routine runs inside its own kernel. */

/* It lasts as long as the process, and equal ones are the same one. */
typedef struct tp_lambda tp_lambda;

enum { TP_LAMBDA_READS = 32, TP_LAMBDA_RESULTS = 24, TP_LAMBDA_SOURCES = 8 };

/* Makes a parameter of one element and `rank` dimensions for each dtype. Until the end, an op that depends on a
 * parameter joins the lambda, and must map or gather one element. Any other op runs, or is traced, as usual. */
tp_status tp_lambda_begin(int count, const tp_dtype *dtypes, int rank, tp_device device, tp_tensor **parameters);
/* Ends the lambda unless it fails. `results` may hold NULLs. `reads` receives the tensors from outside that it reads,
 * and a NULL after the last unless there are TP_LAMBDA_READS. */
tp_status tp_lambda_end(int count, tp_tensor *const *results, const tp_lambda **lambda, tp_tensor **reads);
void tp_lambda_abandon(void);

/* Cuts the history of `y`, which the open lambda computed from `parameter` and others, wherever it leaves the
 * lambda. `parameter` must have a history that is older than the function's ops. Cut i gives `sources[i]`,
 * which has the shape and history of a tensor outside but no values; `elements[i]`, a new leaf for the element that was
 * read; and `positions[i]`, that element's row-major position. Each list ends as `reads` does. */
tp_status tp_lambda_cut(tp_tensor *y, tp_tensor *parameter, tp_tensor **sources, tp_tensor **elements,
                        tp_tensor **positions);
