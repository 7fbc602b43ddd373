/* Finding NVIDIA's libraries at run time. */
#ifndef TP_CUDA_TOOLKIT_H
#define TP_CUDA_TOOLKIT_H

#include "base/library.h"

/* Opens the file from the loader's path, CUDA_HOME, CUDA_PATH, /usr/local/cuda or CONDA_PREFIX. Fails with `advice`. */
void *tp_cuda_open_file(const char *name, const char *advice);
/* The same for `stem`.so.13 or `stem`.so.12, whichever suits the driver. */
void *tp_cuda_open_library(const char *stem, const char *advice);

/* A library's functions are listed once, as a macro that applies X to each name. Both of these expand the name first,
 * because NVIDIA's headers pick a function's version by macro. */
#define TP_FUNCTION_FIELD(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
#define TP_FUNCTION_NAME(name) TP_QUOTED(name),
#define TP_QUOTED(name) #name
/* Fills a struct that holds nothing but the function pointers of `names`. */
tp_status tp_cuda_find_functions(void *library, int count, const char *const *names, void *table);

/* Each opens its library, and gives major, minor and patch. */
tp_status tp_cuda_driver_version(int version[3]);
tp_status tp_nvrtc_version(int version[3]);
tp_status tp_cublas_version(int version[3]);
tp_status tp_cudnn_version(int version[3]);

#endif
