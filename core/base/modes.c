/* The current modes (gradients, autocast and the like), the clock, and places: small numbers that stand for labels such
 * as a layer's path, so that each op can record where it was made. */
#include "base/base.h"

#include <time.h>

tp_mode_set tp_mode = {.grad = true, .autocast = -1};

static TP_ARRAY(char *) labels;
static tp_table places;

tp_mode_set *tp_modes(void) { return &tp_mode; }

int tp_place(const char *label) {
    if (!*label) return 0;
    tp_hash key = {0};
    tp_hash_bytes(&key, label, strlen(label));
    int place = (int)tp_table_get(&places, key);
    if (place) return place;
    char *copy = strdup(label);
    if (!copy || !TP_RESERVE(labels, 1) || tp_table_put(&places, key, (uintptr_t)labels.count + 1)) {
        free(copy);
        tp_set_error(TP_OUT_OF_MEMORY, "out of host memory");
        return 0;
    }
    labels.at[labels.count++] = copy;
    return labels.count;
}

const char *tp_place_label(int place) { return place > 0 && place <= labels.count ? labels.at[place - 1] : ""; }

double tp_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
