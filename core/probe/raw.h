/* Kernels that users write. */
#ifndef TP_PROBE_RAW_H
#define TP_PROBE_RAW_H

#include "probe/describe.h"

/* As kernels/probe/signature.h reports it. For a pointer, the last three describe what it points at. */
typedef struct {
    enum { TP_RAW_VALUE, TP_RAW_READ, TP_RAW_WRITTEN } access;
    enum {
        TP_RAW_OTHER,
        TP_RAW_REAL,
        TP_RAW_SIGNED,
        TP_RAW_UNSIGNED,
        TP_RAW_BOOL,
        TP_RAW_HALF,
        TP_RAW_BFLOAT,
        TP_RAW_E4M3,
        TP_RAW_E5M2
    } kind;
    int size, alignment;
} tp_raw_parameter;

enum { TP_RAW_MOST_PARAMETERS = 64 };

struct tp_raw_kernel {
    tp_routine routine, printer; /* the second, for kernels that write no tensor, is never dropped from a trace */
    char *name, *entry;          /* the second is the first, mangled */
    char *source;
    char **options;
    int parameter_count;
    tp_raw_parameter parameters[TP_RAW_MOST_PARAMETERS];
    tp_cuda_code code; /* for the device that it was made for */
    tp_cuda_function *functions[TP_DEVICES_PER_TYPE];
    int allowed_shared[TP_DEVICES_PER_TYPE];
    tp_table proven; /* the launches that have run without a fault */
};

/* "const float *", with tp_brief's lifetime. */
const char *tp_raw_parameter_text(const tp_raw_parameter *parameter);
/* The dtype of exactly that C type, or -1. */
tp_dtype tp_raw_parameter_dtype(const tp_raw_parameter *parameter);
/* Compiles for the device. The caller frees the code. */
tp_status tp_raw_kernel_build(const tp_raw_kernel *kernel, tp_device device, tp_cuda_code *code);

/* The routine's halves (raw_launch.c). */
tp_status tp_raw_prepare(tp_call *call);
tp_status tp_raw_run(const tp_call *call);
/* For a call of that routine: adds its code and launch to `object`. */
tp_status tp_raw_describe_call(json_t *object, tp_device device, const void *settings);

#endif
