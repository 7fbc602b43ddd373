/* Loops whose body is traced once. A body names its values by number, and -1 stands for that of an empty tensor. */

typedef struct tp_body tp_body;

/* Ops go to the new body until tp_body_end. It may lie in a trace or another body, and use their tensors. */
tp_body *tp_body_begin(void);
/* A stand-in with the layout of `like`, or with `step` that of one entry of its first dimension. */
tp_tensor *tp_body_input(tp_body *body, tp_tensor *like, bool step);
/* The value that x's whole storage has now. */
tp_status tp_body_value(tp_body *body, tp_tensor *x, int *value);
/* Borrowed: a tensor from outside that the body has used and that requires gradients, or NULL past the last. */
tp_tensor *tp_body_captured(const tp_body *body, int index);
/* Starts the body of the backward loop, which may read any value so far. Backward passes then stop at the tensors from
 * outside, and their storage counts as new: it will have the contents of that later time. */
tp_status tp_body_fork(tp_body *body);
/* Stops recording, also on failure. */
tp_status tp_body_end(tp_body *body);
void tp_body_free(tp_body *body);

/* Memory that a loop reads or writes. With both values it is carried: each step replaces `input` by `output`. */
typedef struct {
    tp_tensor *tensor;
    int input, output; /* values, or -1 */
    bool steps;        /* step t has entry t of the first dimension */
} tp_loop_operand;

/* After tp_body_end: hands over the next storage from outside that the body used, as a tensor of one dimension. That is
 * NULL past the last. `forked` says that the use came after tp_body_fork. */
tp_status tp_body_next_outer(tp_body *body, tp_loop_operand *outer, bool *forked);
/* Runs the part of the body that the outputs need, `length` times. A tensor with an output must be row-major and have
 * its storage to itself. Records no gradient. */
tp_status tp_body_loop(const tp_body *body, int64_t length, bool reversed, int count, const tp_loop_operand *operands);
