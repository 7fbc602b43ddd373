/* Compiling a user's kernel, and learning its signature from the compiler. */
#include "probe/raw.h"

#include "compiler/cache.h"

#include <ctype.h>
#include <stdio.h>

static const struct {
    int kind, size;
    const char *text;
    tp_dtype dtype;
} TYPES[] = {{TP_RAW_REAL, 4, "float", TP_FLOAT32},
             {TP_RAW_REAL, 8, "double", TP_FLOAT64},
             {TP_RAW_SIGNED, 1, "char", -1},
             {TP_RAW_SIGNED, 2, "short", -1},
             {TP_RAW_SIGNED, 4, "int", TP_INT32},
             {TP_RAW_SIGNED, 8, "long long", TP_INT64},
             {TP_RAW_UNSIGNED, 1, "unsigned char", TP_UINT8},
             {TP_RAW_UNSIGNED, 2, "unsigned short", -1},
             {TP_RAW_UNSIGNED, 4, "unsigned", -1},
             {TP_RAW_UNSIGNED, 8, "unsigned long long", -1},
             {TP_RAW_BOOL, 1, "bool", TP_BOOL},
             {TP_RAW_HALF, 2, "__half", TP_FLOAT16},
             {TP_RAW_BFLOAT, 2, "__nv_bfloat16", TP_BFLOAT16},
             {TP_RAW_E4M3, 1, "__nv_fp8_e4m3", TP_E4M3},
             {TP_RAW_E5M2, 1, "__nv_fp8_e5m2", TP_E5M2}};

static int type_of(const tp_raw_parameter *parameter) {
    for (int i = 0; i < TP_LENGTH(TYPES); i++)
        if (TYPES[i].kind == (int)parameter->kind && TYPES[i].size == parameter->size) return i;
    return -1;
}

const char *tp_raw_parameter_text(const tp_raw_parameter *parameter) {
    int type = type_of(parameter);
    const char *other = parameter->size == 1 ? "void" : tp_brief("<%d-byte type>", parameter->size);
    return tp_brief("%s%s%s", parameter->access == TP_RAW_READ ? "const " : "", type < 0 ? other : TYPES[type].text,
                    parameter->access == TP_RAW_VALUE ? "" : " *");
}

tp_dtype tp_raw_parameter_dtype(const tp_raw_parameter *parameter) {
    int type = type_of(parameter);
    return type < 0 ? -1 : TYPES[type].dtype;
}

static tp_status build(const tp_raw_kernel *kernel, tp_device device, const char *source, tp_cuda_code *code) {
    int arch = tp_cuda_target_of(device)->arch;
    *code = (tp_cuda_code){source, kernel->mangled_name ? kernel->mangled_name : kernel->name, arch,
                           .specific = arch == 90, .options = (const char *const *)kernel->options};
    TP_TRY(tp_cuda_build(1, code));
    code->source = kernel->source;
    return TP_OK;
}

tp_status tp_raw_kernel_build(const tp_raw_kernel *kernel, tp_device device, tp_cuda_code *code) {
    return build(kernel, device, kernel->source, code);
}

static tp_status no_such_kernel(const tp_raw_kernel *kernel) {
    return tp_fail(TP_INVALID,
                   "kernel: the source has no __global__ function named %s; it must be outside any namespace, and "
                   "neither a template nor overloaded",
                   kernel->name);
}

static tp_status find_mangled_name(tp_raw_kernel *kernel, const char *ptx) {
    const char *entry = strstr(ptx, tp_brief(".entry %s(", kernel->name));
    if (!entry) entry = strstr(ptx, tp_brief(".entry _Z%zu%s", strlen(kernel->name), kernel->name));
    if (!entry) return no_such_kernel(kernel);
    entry += strlen(".entry ");
    kernel->mangled_name = strndup(entry, strcspn(entry, "("));
    return kernel->mangled_name ? TP_OK : tp_fail(TP_OUT_OF_MEMORY, "out of host memory");
}

static tp_status read_parameters(tp_raw_kernel *kernel, const char *ptx) {
    static const char note[] = "// tp_parameter ";
    for (const char *at = strstr(ptx, note); at; at = strstr(at, note)) {
        if (kernel->parameter_count == TP_RAW_MOST_PARAMETERS)
            return tp_fail(TP_INVALID, "kernel: %s has more than %d parameters", kernel->name, TP_RAW_MOST_PARAMETERS);
        int numbers[4];
        at += strlen(note);
        for (int i = 0; i < TP_LENGTH(numbers); i++) numbers[i] = (int)strtol(at, (char **)&at, 0);
        tp_raw_parameter parameter = {numbers[0], numbers[1], numbers[2], numbers[3]};
        kernel->parameters[kernel->parameter_count++] = parameter;
        if (parameter.access == TP_RAW_VALUE && parameter.kind == TP_RAW_OTHER)
            return tp_fail(TP_INVALID, "kernel: parameter %d of %s is neither a number nor a pointer; pass its parts",
                           kernel->parameter_count, kernel->name);
    }
    return TP_OK;
}

/* Compiles the kernel and finds its parameters. For those the source is compiled again with probe/signature.h, which
 * makes the compiler write each parameter's type into the PTX as a comment. */
static tp_status compile_and_inspect(tp_raw_kernel *kernel, tp_device device) {
    TP_TRY(tp_raw_kernel_build(kernel, device, &kernel->code));
    TP_TRY(find_mangled_name(kernel, kernel->code.ptx));
    tp_cuda_code_free(&kernel->code); /* build again: registers and spills are logged under the mangled name */
    TP_TRY(tp_raw_kernel_build(kernel, device, &kernel->code));

    tp_text annotated = {0};
    tp_print(&annotated, "%s\n#define TP_KERNEL %s\n#include \"probe/signature.h\"\n", kernel->source, kernel->name);
    tp_cuda_code code = {0};
    tp_status status = annotated.failed ? TP_OUT_OF_MEMORY : build(kernel, device, annotated.at, &code);
    if (status == TP_FAILED && strstr(tp_last_error(), "overloaded")) status = no_such_kernel(kernel);
    if (!status) status = read_parameters(kernel, code.ptx);
    tp_cuda_code_free(&code);
    free(annotated.at);
    return status;
}

static void free_kernel(tp_raw_kernel *kernel) {
    for (char **option = kernel->options; option && *option; option++) free(*option);
    tp_cuda_code_free(&kernel->code);
    free(kernel->options);
    free(kernel->name);
    free(kernel->mangled_name);
    free(kernel->source);
    free(kernel);
}

static bool is_identifier(const char *name) {
    size_t length = 0;
    while (isalnum((unsigned char)name[length]) || name[length] == '_') length++;
    return length && length < 200 && !name[length] && !isdigit((unsigned char)*name);
}

tp_raw_kernel *tp_raw_kernel_new(tp_device device, const char *name, const char *source, const char *const *options) {
    static tp_table kernels;
    if (!is_identifier(name)) return tp_refuse("kernel: the name must be a C identifier of under 200 characters");
    if (device < TP_CUDA) return tp_refuse("kernel: CUDA source cannot be compiled for %s", tp_device_name(device));
    if (device != TP_CUDA_OFFLINE && tp_device_ready(device)) return NULL;
    tp_hash key = {0};
    tp_hash_word(&key, (uint64_t)tp_cuda_target_of(device)->arch);
    tp_hash_text(&key, name);
    tp_hash_text(&key, source);
    int count = 0;
    while (options && options[count]) tp_hash_text(&key, options[count++]);
    tp_raw_kernel *kernel = (tp_raw_kernel *)tp_table_get(&kernels, key);
    if (kernel) return kernel;

    kernel = tp_calloc(1, sizeof *kernel);
    if (!kernel) return NULL;
    kernel->name = strdup(name);
    kernel->source = strdup(source);
    kernel->options = tp_calloc((size_t)count + 1, sizeof *kernel->options);
    bool copied = kernel->name && kernel->source && kernel->options;
    for (int i = 0; copied && i < count; i++) copied = (kernel->options[i] = strdup(options[i]));
    if (!copied) tp_set_error(TP_OUT_OF_MEMORY, "out of host memory");
    kernel->effectful = kernel->routine = (tp_routine){kernel->name, .prepare = tp_raw_prepare, .run = tp_raw_run};
    kernel->effectful.has_effects = true;
    if (copied && !compile_and_inspect(kernel, device) && !tp_table_put(&kernels, key, (uintptr_t)kernel))
        return kernel;
    free_kernel(kernel);
    return NULL;
}

const char *tp_raw_kernel_describe(const tp_raw_kernel *kernel) {
    json_t *description = json_object(), *parameters = json_array();
    for (int i = 0; i < kernel->parameter_count; i++) {
        const tp_raw_parameter *parameter = &kernel->parameters[i];
        json_array_append_new(parameters, json_pack("{sssbsb}", "type", tp_raw_parameter_text(parameter), "pointer",
                                                    parameter->access != TP_RAW_VALUE, "written",
                                                    parameter->access == TP_RAW_WRITTEN));
    }
    json_object_set_new(description, "parameters", parameters);
    tp_describe_code(description, &kernel->code);
    return tp_json_text(description);
}
