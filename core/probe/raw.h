/* Raw kernels: CUDA source that users give to tp.kernel. raw.c compiles them, and raw_launch.c launches them. */
#ifndef TP_PROBE_RAW_H
#define TP_PROBE_RAW_H

#include "probe/describe.h"

/* A kernel's parameter, as kernels/probe/signature.h reports it. For a pointer, `kind`, `size` and `alignment` describe
 * what it points at. */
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
    tp_routine routine;
    tp_routine effectful; /* for a launch that writes no tensor, such as one that prints: a trace never drops it */
    char *name, *mangled_name;
    char *source;
    char **options;
    int parameter_count;
    tp_raw_parameter parameters[TP_RAW_MOST_PARAMETERS];
    tp_cuda_code code; /* for the device that it was made for */
    tp_cuda_function *functions[TP_DEVICES_PER_TYPE];
    int allowed_shared[TP_DEVICES_PER_TYPE];
    tp_table checked_launches; /* the sizes at which it has run without a fault */
};

/* The parameter's C type, such as "const float *", as a temporary string from tp_brief. */
const char *tp_raw_parameter_text(const tp_raw_parameter *parameter);
/* The dtype of exactly that C type, or -1. */
tp_dtype tp_raw_parameter_dtype(const tp_raw_parameter *parameter);
/* Compiles for the device. The caller frees the code. */
tp_status tp_raw_kernel_build(const tp_raw_kernel *kernel, tp_device device, tp_cuda_code *code);

/* The `prepare` and `run` of a raw kernel's routines. */
tp_status tp_raw_prepare(tp_call *call);
tp_status tp_raw_run(const tp_call *call);
/* Adds the code and the launch of such a routine's call to `object`. */
tp_status tp_raw_describe_call(json_t *object, tp_device device, const void *settings);

#endif
