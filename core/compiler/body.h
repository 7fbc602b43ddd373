/* A loop's body, from its recording (body.c) to the loop that runs it (loop.c). */
#ifndef TP_BODY_H
#define TP_BODY_H

#include "compiler/record.h"

struct tp_body {
    tp_graph graph;
    tp_recording outer;
    tp_body *enclosing; /* the body that was open before, even if suspended */
    bool open, failed, uses_grad;
    int forked_at; /* the first slot of the backward half, or -1 */
    int next_outer;
    TP_ARRAY(int) stand_ins;        /* slots */
    TP_ARRAY(tp_tensor *) captured; /* counted */
    tp_table noted;                 /* the addresses of those */
    tp_table dtypes;                /* from a storage's id to a tensor's dtype << 8 | stored dtype, + 1 */
};

/* The innermost body between tp_body_begin and tp_body_end, or NULL. */
extern tp_body *tp_open_body;
/* Tells the bodies that ops go to that they use `x`, and with `grad`, x's gradient. */
void tp_body_note(tp_tensor *x, bool grad);
/* Whether ops go to the backward half of a body. */
bool tp_body_forked(void);

#endif
