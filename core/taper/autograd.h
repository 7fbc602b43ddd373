/* Reverse-mode gradients. Code outside the core (a custom gradient, a hook, a recompute) is never called from here:
 * it is named by a positive token, and a backward pass pauses to let its caller run it. */

bool tp_requires_grad(tp_tensor *x);
tp_status tp_set_requires_grad(tp_tensor *x, bool on);
bool tp_is_leaf(tp_tensor *x);
/* Borrowed; NULL when there is none. */
tp_tensor *tp_grad(tp_tensor *x);
/* NULL clears it. */
tp_status tp_set_grad(tp_tensor *x, tp_tensor *grad);

typedef struct {
    int token;
    int input_count, output_count, saved_count;
    tp_tensor **inputs, **outputs, **saved;
    bool recompute; /* record even if no input needs a gradient, and save tensors with their history */
} tp_custom_node;

/* Puts one node on the tape, and replaces each of node->outputs by an alias whose gradient leads to it. */
tp_status tp_record_custom(tp_custom_node *custom);
/* Makes passes pause with x's whole gradient, which the caller may replace. */
tp_status tp_add_hook(tp_tensor *x, int token);
/* A token that the tape no longer refers to, or 0. */
int tp_released_token(void);

typedef struct tp_backward tp_backward;

typedef struct {
    int token; /* 0: the pass has finished */
    int grad_count, saved_count, input_count;
    tp_tensor **grads;  /* borrowed; NULL for an output that no gradient reached */
    tp_tensor **saved;  /* borrowed */
    const bool *wanted; /* per input */
} tp_pause;

/* With `count` > 0 the pass finds the gradients of `inputs` and leaves every .grad alone. */
tp_backward *tp_backward_new(bool retain_graph, int count, tp_tensor *const *inputs);
/* Makes a pass that has inputs record its own ops, so that its results can be differentiated in turn. Call it before
 * the first seed. Pauses then lend tensors with their history, and an answer that has none cannot be differentiated. */
void tp_backward_create_graph(tp_backward *pass);
/* In a pass without inputs, gives each leaf its gradient as soon as the pass is back at the leaf's first use, and not
 * at the end. A leaf that several recomputes use then gets it in parts. Call it before the first seed. */
void tp_backward_early_leaves(tp_backward *pass);
/* Adds `grad` (NULL: ones, for one element) to the gradient of `x`. Also allowed during a pause. */
tp_status tp_backward_seed(tp_backward *pass, tp_tensor *x, tp_tensor *grad);
/* Runs to the next pause or to the end. After TP_OUT_OF_MEMORY it can be called again. */
tp_status tp_backward_run(tp_backward *pass, tp_pause *pause);
/* During a pause: gives the gradient of one input, or for a hook (input 0) the replacement. */
tp_status tp_backward_answer(tp_backward *pass, int input, tp_tensor *grad);
/* Borrowed: the gradient found for inputs[index], or NULL. */
tp_tensor *tp_backward_result(tp_backward *pass, int index);
void tp_backward_free(tp_backward *pass);

/* A whole pass from a one-element tensor, for tapes with no tokens. */
tp_status tp_backpropagate(tp_tensor *loss);
