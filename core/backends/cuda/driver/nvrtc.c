/* Source to CUBIN or PTX. A cache entry holds the log, the PTX and the CUBIN, the first two ending in a zero byte. */
#include "backends/cuda/driver/code.h"
#include "backends/cuda/driver/toolkit.h"
#include "compiler/cache.h"

#include <stdio.h>

/* Declared here, so that kernels can be compiled and inspected by a build that had no toolkit. 0 is success. */
static struct {
    int (*version)(int *major, int *minor);
    int (*arch_count)(int *count);
    int (*archs)(int *archs);
    const char *(*error_text)(int result);
    int (*create)(void **program, const char *source, const char *name, int headers, const void *, const void *);
    int (*destroy)(void **program);
    int (*compile)(void *program, int count, const char *const *options);
    struct {
        int (*size)(void *program, size_t *bytes);
        int (*get)(void *program, char *contents);
    } parts[3];
} nvrtc;

static const char *const NAMES[] = {"nvrtcVersion",
                                    "nvrtcGetNumSupportedArchs",
                                    "nvrtcGetSupportedArchs",
                                    "nvrtcGetErrorString",
                                    "nvrtcCreateProgram",
                                    "nvrtcDestroyProgram",
                                    "nvrtcCompileProgram",
                                    "nvrtcGetProgramLogSize",
                                    "nvrtcGetProgramLog",
                                    "nvrtcGetPTXSize",
                                    "nvrtcGetPTX",
                                    "nvrtcGetCUBINSize",
                                    "nvrtcGetCUBIN"};

enum { LOG, PTX, CUBIN, PARTS };
enum { MOST_ARCHS = 64, OWN_OPTIONS = 7, MOST_OPTIONS = 256 };

static struct { int major, minor, arch_count, archs[MOST_ARCHS]; /* in ascending order */ } known;

static tp_status open_nvrtc(void) {
    if (known.arch_count) return TP_OK;
    static const char advice[] = "cuda: NVRTC was not found. Install the CUDA Toolkit 12 or 13, or set CUDA_HOME";
    TP_TRY(tp_cuda_find_functions(tp_cuda_open_library("libnvrtc", advice), TP_LENGTH(NAMES), NAMES, &nvrtc));
    int count = 0;
    if (nvrtc.version(&known.major, &known.minor) || nvrtc.arch_count(&count) || count < 1 || count > MOST_ARCHS ||
        nvrtc.archs(known.archs))
        return tp_fail(TP_FAILED, "cuda: NVRTC does not say which GPUs it supports");
    /* NVRTC opens this by its bare name, which fails off the loader's path unless it is loaded already. */
    tp_cuda_open_file(tp_brief("libnvrtc-builtins.so.%d.%d", known.major, known.minor), "");
    known.arch_count = count;
    return TP_OK;
}

tp_status tp_nvrtc_version(int version[3]) {
    TP_TRY(open_nvrtc());
    memcpy(version, (int[]){known.major, known.minor, 0}, 3 * sizeof *version);
    return TP_OK;
}

/* Names the target for a GPU: CUBIN if NVRTC knows it, else PTX. CUBIN needs no assembler in the driver, so it also
 * loads where the driver is older than NVRTC. */
const char *tp_cuda_target_name(int arch) {
    if (open_nvrtc()) return NULL;
    for (int i = known.arch_count - 1; i >= 0; i--)
        if (known.archs[i] <= arch) return tp_brief("%s_%d", known.archs[i] == arch ? "sm" : "compute", known.archs[i]);
    tp_set_error(TP_UNAVAILABLE, "cuda: NVRTC %d.%d supports compute capability %d and later, not %d", known.major,
                 known.minor, known.archs[0], arch);
    return NULL;
}

static bool wants_cubin(const tp_cuda_code *code) { return code->target[0] == 's'; }

static tp_status choose_target(tp_cuda_code *code) {
    const char *target = tp_cuda_target_name(code->arch);
    if (!target) return tp_failure();
    snprintf(code->target, sizeof code->target, "%s%s", target, code->specific ? "a" : "");
    if (code->specific && !wants_cubin(code))
        return tp_fail(TP_UNAVAILABLE, "cuda: %s needs sm_%da, which NVRTC %d.%d does not know", code->name, code->arch,
                       known.major, known.minor);
    return TP_OK;
}

/* Lists NVRTC's options. Returns their number, or -1 if the caller gave too many. */
static int list_options(const tp_cuda_code *code, const char **options) {
    int count = 0;
    options[count++] = tp_brief("--gpu-architecture=%s", code->target);
    options[count++] = "--std=c++17";
    options[count++] = code->exact ? "--fmad=false" : "--fmad=true";
    if (wants_cubin(code)) options[count++] = "--ptxas-options=-v";
    bool recent = known.major * 100 + known.minor >= 1209;
    if (recent) options[count++] = "--no-cache"; /* a hit there has no log */
    if (recent && code->fast_compile) options[count++] = "--Ofast-compile=mid";
    if (recent && code->fast_compile) options[count++] = "--minimal"; /* no textures, no runtime API */
    for (int i = 0; code->options && code->options[i]; i++) {
        if (i == MOST_OPTIONS) return -1;
        options[count++] = code->options[i];
    }
    return count;
}

/* The first `count` parts of a program, one after another. */
static char *gather(void *program, int count, size_t *bytes) {
    size_t sizes[PARTS] = {0};
    *bytes = 0;
    for (int i = 0; i < count; i++) {
        if (nvrtc.parts[i].size(program, &sizes[i])) sizes[i] = 0;
        *bytes += sizes[i];
    }
    char *entry = tp_calloc(*bytes + PARTS, 1), *at = entry;
    for (int i = 0; entry && i < count; i++) {
        if (sizes[i]) nvrtc.parts[i].get(program, at);
        at += i == CUBIN ? sizes[i] : strlen(at) + 1;
    }
    if (entry) *bytes = (size_t)(at - entry);
    return entry;
}

static char *compile(const tp_cuda_code *code, const char *source, int count, const char **options, size_t *bytes) {
    void *program = NULL;
    int result = nvrtc.create(&program, source, "kernel", 0, NULL, NULL);
    if (result) return tp_set_error(TP_FAILED, "cuda: NVRTC failed: %s", nvrtc.error_text(result)), NULL;
    result = nvrtc.compile(program, count, options);
    char *entry = gather(program, result ? LOG + 1 : wants_cubin(code) ? CUBIN + 1 : PTX + 1, bytes);
    nvrtc.destroy(&program);
    if (!entry || !result) return entry;
    tp_source_rejected(tp_brief("NVRTC %d.%d for %s", known.major, known.minor, code->target), code->name,
                       *entry ? entry : nvrtc.error_text(result), code->source);
    free(entry);
    return NULL;
}

/* The number just before `label`, if that comes before `end`. */
static int number_before(const char *report, const char *end, const char *label) {
    const char *at = strstr(report, label);
    if (!at || at > end) return 0;
    while (at > report && at[-1] >= '0' && at[-1] <= '9') at--;
    return (int)strtol(at, NULL, 10);
}

void tp_cuda_read_usage(tp_cuda_code *code) {
    const char *report = strstr(code->log, tp_brief("entry function '%s'", code->name));
    const char *used = report ? strstr(report, ": Used ") : NULL;
    if (!used) return;
    const char *end = strchrnul(used, '\n');
    code->registers = number_before(used, end, " registers");
    code->shared_bytes = number_before(used, end, " bytes smem");
    code->spill_bytes = number_before(report, end, " bytes spill stores");
    code->stack_bytes = number_before(report, end, " bytes stack frame");
}

/* All that NVRTC is given, and its hash. */
typedef struct {
    const char *options[OWN_OPTIONS + MOST_OPTIONS];
    int option_count;
    char *source; /* expanded, for the caller to free */
    tp_hash key;
} Input;

static tp_status prepare_input(tp_cuda_code *code, Input *input) {
    *input = (Input){0};
    TP_TRY(choose_target(code));
    input->option_count = list_options(code, input->options);
    if (input->option_count < 0)
        return tp_fail(TP_INVALID, "cuda: %s has more than %d options for NVRTC", code->name, MOST_OPTIONS);
    input->source = tp_source_expand(code->source);
    if (!input->source) return tp_failure();
    tp_hash_text(&input->key, tp_brief("nvrtc %d.%d", known.major, known.minor));
    for (int i = 0; i < input->option_count; i++) tp_hash_text(&input->key, input->options[i]);
    tp_hash_text(&input->key, input->source);
    return TP_OK;
}

tp_status tp_cuda_code_key(tp_cuda_code *code, tp_hash *key) {
    Input input;
    TP_TRY(prepare_input(code, &input));
    free(input.source);
    *key = input.key;
    return TP_OK;
}

static tp_status build_one(void *codes, int index) {
    tp_cuda_code *code = (tp_cuda_code *)codes + index;
    Input input;
    TP_TRY(prepare_input(code, &input));
    size_t bytes = 0;
    code->log = tp_cache_load(input.key, &bytes);
    if (!code->log) {
        code->log = compile(code, input.source, input.option_count, input.options, &bytes);
        if (code->log && !code->uncached) tp_cache_store(input.key, code->log, bytes);
    }
    free(input.source);
    if (!code->log) return tp_failure();
    code->ptx = strchr(code->log, 0) + 1;
    const char *rest = strchr(code->ptx, 0) + 1;
    code->cubin_bytes = bytes - (size_t)(rest - code->log);
    code->cubin = code->cubin_bytes ? rest : NULL;
    tp_cuda_read_usage(code);
    return TP_OK;
}

tp_status tp_cuda_build(int count, tp_cuda_code *codes) {
    for (int i = 0; i < count; i++) codes[i].log = NULL;
    TP_TRY(open_nvrtc());
    tp_status status = tp_compile_each(count, build_one, codes);
    for (int i = 0; status && i < count; i++) tp_cuda_code_free(&codes[i]);
    return status;
}

void tp_cuda_code_free(tp_cuda_code *code) {
    free(code->log);
    code->ptx = code->cubin = code->log = NULL;
}
