#include "backends/cuda/driver/toolkit.h"

#include <limits.h>
#include <stdio.h>

void *tp_cuda_open_file(const char *name, const char *advice) {
    const char *homes[] = {getenv("CUDA_HOME"), getenv("CUDA_PATH"), "/usr/local/cuda", getenv("CONDA_PREFIX")};
    const char *folders[] = {"lib64", "lib"};
    enum { PLACES = TP_LENGTH(homes) * TP_LENGTH(folders) };
    char paths[PLACES][PATH_MAX];
    const char *names[PLACES + 2] = {name};
    for (int i = 0, count = 1; i < PLACES; i++) {
        const char *home = homes[i / TP_LENGTH(folders)];
        if (!home || !*home) continue;
        snprintf(paths[i], PATH_MAX, "%s/%s/%s", home, folders[i % TP_LENGTH(folders)], name);
        names[count++] = paths[i];
    }
    return tp_library_open(names, advice);
}

void *tp_cuda_open_library(const char *stem, const char *advice) {
    int driver[3];
    bool older = !tp_cuda_driver_version(driver) && driver[0] == 12;
    void *library = tp_cuda_open_file(tp_brief("%s.so.%d", stem, older ? 12 : 13), advice);
    return library ? library : tp_cuda_open_file(tp_brief("%s.so.%d", stem, older ? 13 : 12), advice);
}

tp_status tp_cuda_find_functions(void *library, int count, const char *const *names, void *table) {
    if (!library) return tp_failure();
    for (int i = 0; i < count; i++) TP_TRY(tp_library_symbol(library, names[i], (void **)table + i));
    return TP_OK;
}

tp_status tp_cuda_version(const char *library, int version[3]) {
    if (!strcmp(library, "driver")) return tp_cuda_driver_version(version);
    if (!strcmp(library, "nvrtc")) return tp_nvrtc_version(version);
    if (!strcmp(library, "cublaslt")) return tp_cublas_version(version);
    if (!strcmp(library, "cudnn")) return tp_cudnn_version(version);
    return tp_fail(TP_INVALID, "cuda: unknown library '%s' (known: driver, nvrtc, cublaslt, cudnn)", library);
}

static int tuning = -1;

bool tp_cuda_tuning(void) {
    const char *asked = tuning < 0 ? getenv("TAPER_TUNE") : NULL;
    if (tuning < 0) tuning = asked && !strcmp(asked, "1");
    return tuning;
}

void tp_cuda_set_tuning(bool on) { tuning = on; }
