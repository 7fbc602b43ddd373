#include "compiler/recent.h"

#include "compiler/plan.h"

enum { PLACES = 512 };

static struct {
    tp_hash key;
    tp_recent launch;
} places[PLACES];

static tp_hash key_of(tp_device device, const tp_node *node) {
    tp_hash key = {0};
    tp_hash_word(&key, (uint64_t)device << 48 | (uint64_t)node->op << 16 | (uint64_t)node->compute << 1 | node->cast);
    tp_hash_word(&key, (uint64_t)node->count);
    for (int i = 0; i <= node->input_count; i++) {
        const tp_operand *operand = &node->operands[i];
        uint64_t misalignment = operand->storage ? (uintptr_t)operand->storage->data % 16 : 0;
        tp_hash_word(&key, (uint64_t)operand->kind << 16 | (uint64_t)operand->dtype << 8 | misalignment);
        if (operand->kind == TP_CONSTANT)
            tp_hash_word(&key, (uint64_t)operand->number.whole);
        else
            tp_map_hash(&operand->map, &key);
    }
    return key;
}

const tp_recent *tp_recent_find(tp_device device, const tp_node *node) {
    tp_hash key = key_of(device, node);
    return tp_hash_equal(places[key.high % PLACES].key, key) ? &places[key.high % PLACES].launch : NULL;
}

void tp_recent_add(tp_device device, const tp_node *node, const tp_function *function, const tp_kernel *kernel,
                   char *const *data) {
    if (kernel->argument_count > TP_RECENT_WORDS) return;
    tp_hash key = key_of(device, node);
    places[key.high % PLACES].key = key;
    tp_recent *recent = &places[key.high % PLACES].launch;
    *recent = (tp_recent){device, kernel->argument_count, &function->module, .blocks = tp_kernel_blocks(kernel)};
    memset(recent->operands, -1, sizeof recent->operands);
    tp_kernel_arguments(kernel, data, tp_device_flags(device), recent->arguments);
    for (const tp_access *access = kernel->accesses.at; access < kernel->accesses.at + kernel->accesses.count;
         access++) {
        if (access->value < 0) continue;
        recent->operands[access->argument] = (signed char)access->value;
        recent->arguments[access->argument] -= (intptr_t)data[access->value];
    }
}

tp_status tp_recent_launch(const tp_recent *recent, char *const *data) {
    int64_t arguments[TP_RECENT_WORDS];
    for (int i = 0; i < recent->argument_count; i++)
        arguments[i] = recent->arguments[i] + (recent->operands[i] < 0 ? 0 : (intptr_t)data[recent->operands[i]]);
    return tp_backend_of(recent->device)
        ->launch(recent->device, recent->module, recent->blocks, arguments, recent->argument_count);
}
