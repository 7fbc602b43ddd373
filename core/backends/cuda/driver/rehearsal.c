/* Checks that generated kernels compile and fit on the offline target, without keeping their code. NVRTC takes longer
 * to start than to compile a small kernel, so the kernels wait in a queue and are compiled many to a source. The disk
 * cache gets an empty entry for each kernel that has passed. */
#include "backends/cuda/driver/code.h"
#include "compiler/cache.h"

#include <stdio.h>

enum { BATCH_SIZE = 32 };

typedef struct {
    tp_module module; /* owns its source */
    tp_cuda_target target;
    tp_hash key;
    size_t header_bytes; /* the source up to the end of its #include line */
    int batch;
} Queued;

typedef struct {
    const Queued *first;
    int count;
    tp_text source;
} Batch;

static TP_ARRAY(Queued) queue;
static tp_table queued_keys;

static tp_cuda_code code_of(const Queued *kernel) {
    tp_cuda_code code = tp_cuda_code_for(&kernel->target, &kernel->module);
    code.fast_compile = code.uncached = true;
    return code;
}

/* The key of the kernel's code, and all else that decides whether a block fits. */
static tp_status find_key(Queued *kernel) {
    tp_cuda_code code = code_of(kernel);
    TP_TRY(tp_cuda_code_key(&code, &kernel->key));
    tp_hash_word(&kernel->key, (uint64_t)kernel->module.threads);
    tp_hash_word(&kernel->key, (uint64_t)kernel->module.shared_bytes);
    tp_hash_bytes(&kernel->key, &kernel->target, sizeof kernel->target);
    return TP_OK;
}

static bool has_passed(tp_hash key) {
    size_t bytes = 0;
    char *entry = tp_cache_load(key, &bytes);
    bool found = entry;
    free(entry);
    return found;
}

tp_status tp_cuda_rehearse(tp_device device, const tp_module *module) {
    const char *include = strstr(module->source, "#include");
    Queued kernel = {*module, *tp_cuda_target_of(device),
                     .header_bytes = include ? (size_t)(strchrnul(include, '\n') - module->source) : 0};
    TP_TRY(tp_cache_open());
    TP_TRY(find_key(&kernel));
    if (tp_table_get(&queued_keys, kernel.key) || has_passed(kernel.key)) return TP_OK;
    if (!TP_RESERVE(queue, 1)) return TP_OUT_OF_MEMORY;
    kernel.module.source = strdup(module->source);
    if (!kernel.module.source) return tp_fail(TP_OUT_OF_MEMORY, "out of host memory");
    queue.at[queue.count++] = kernel;
    return tp_table_put(&queued_keys, kernel.key, 1);
}

/* ---- Batches ---- */

static bool can_join(const Batch *batch, const Queued *kernel) {
    const Queued *first = batch->first;
    return batch->count < BATCH_SIZE && first->target.arch == kernel->target.arch &&
           first->module.exact == kernel->module.exact && first->header_bytes == kernel->header_bytes &&
           !memcmp(first->module.source, kernel->module.source, kernel->header_bytes);
}

/* Returns the number of batches. Each kernel gets a namespace, and its entry point ends in its place in the queue. */
static int write_batches(Batch *batches) {
    int count = 0;
    for (int i = 0; i < queue.count; i++) {
        Queued *kernel = &queue.at[i];
        const char *name = kernel->module.name, *source = kernel->module.source;
        for (kernel->batch = 0; kernel->batch < count && !can_join(&batches[kernel->batch], kernel);) kernel->batch++;
        Batch *batch = &batches[kernel->batch];
        if (kernel->batch == count) {
            count++;
            batch->first = kernel;
            tp_print(&batch->source, "%.*s\n", (int)kernel->header_bytes, source);
        }
        batch->count++;
        tp_print(&batch->source, "namespace kernel%d {\n#define %s(...) %s_%d(__VA_ARGS__)\n%s\n#undef %s\n}\n", i,
                 name, name, i, source + kernel->header_bytes, name);
    }
    return count;
}

/* After a batch has failed: replaces its error by that of the first kernel that fails alone, if one does. */
static void blame_one_kernel(void) {
    for (int i = 0; i < queue.count; i++) {
        tp_cuda_code code = code_of(&queue.at[i]);
        if (tp_cuda_build(1, &code)) return;
        tp_cuda_code_free(&code);
    }
}

static tp_status check_fit(int index, const tp_cuda_code *batch) {
    const Queued *kernel = &queue.at[index];
    char name[sizeof kernel->module.name + 16];
    snprintf(name, sizeof name, "%s_%d", kernel->module.name, index);
    tp_cuda_code code = *batch;
    code.name = name;
    tp_cuda_read_usage(&code);
    if (!tp_cuda_estimate_blocks(&kernel->target, &kernel->module, &code))
        return tp_cuda_no_fit(&kernel->module, &code);
    tp_cache_store(kernel->key, "", 0);
    return TP_OK;
}

static tp_status check_queue(Batch *batches, tp_cuda_code *codes) {
    int count = write_batches(batches);
    for (int b = 0; b < count; b++) {
        if (batches[b].source.failed) return TP_OUT_OF_MEMORY;
        codes[b] = code_of(batches[b].first);
        codes[b].source = batches[b].source.at;
        codes[b].name = "a batch of kernels";
    }
    tp_status status = tp_cuda_build(count, codes);
    if (status) return blame_one_kernel(), status;
    for (int i = 0; i < queue.count && !status; i++) status = check_fit(i, &codes[queue.at[i].batch]);
    for (int b = 0; b < count; b++) tp_cuda_code_free(&codes[b]);
    return status;
}

tp_status tp_cuda_finish_rehearsal(void) {
    if (!queue.count) return TP_OK;
    Batch *batches = tp_calloc((size_t)queue.count, sizeof *batches);
    tp_cuda_code *codes = tp_calloc((size_t)queue.count, sizeof *codes);
    tp_status status = batches && codes ? check_queue(batches, codes) : TP_OUT_OF_MEMORY;
    for (int i = 0; i < queue.count; i++) {
        if (batches) free(batches[i].source.at);
        free(queue.at[i].module.source);
        tp_table_remove(&queued_keys, queue.at[i].key);
    }
    queue.count = 0;
    free(batches);
    free(codes);
    return status;
}
