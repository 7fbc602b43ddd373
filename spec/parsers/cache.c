/* libFuzzer: the input is the contents of an entry of the disk cache, and the damage done to its file. Kernels and
 * saved tuning are all read this way. The entry must load as it was stored if the file is whole, and else not at all.
 */
#include "compiler/cache.h"

#include <assert.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

enum { MOST_BYTES = 4096, ROOM = 2 * MOST_BYTES };

typedef struct {
    uint8_t kind, length;
    uint16_t at;
    char bytes[16];
} damage;

static char folder[] = "/tmp/taper-fuzz-XXXXXX";

static void remove_folder(void) { assert(!tp_path_remove(folder)); }

int LLVMFuzzerInitialize(int *count, char ***words) {
    (void)count, (void)words;
    assert(mkdtemp(folder) && !setenv("TAPER_CACHE_DIR", folder, 1) && !tp_cache_open());
    return atexit(remove_folder);
}

/* Overwrites, inserts or removes a few bytes, or cuts the file short. Gives its new size. */
static size_t apply(const damage *harm, char *file, size_t size) {
    size_t at = harm->at % (size + 1), length = harm->length % (sizeof harm->bytes + 1), kind = harm->kind % 4;
    size_t removed = kind == 3 ? size - at : kind == 1 ? 0 : (size_t)tp_min((int64_t)length, (int64_t)(size - at));
    size_t added = kind < 2 ? length : 0;
    memmove(file + at + added, file + at + removed, size - at - removed);
    memcpy(file + at, harm->bytes, added);
    return size + added - removed;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    damage harm;
    if (size < sizeof harm || size > MOST_BYTES) return 0;
    /* Under a fixed key libFuzzer learns checksums from the comparisons that it traces, and writes whole new entries.
     */
    tp_hash key = {0};
    tp_hash_bytes(&key, data, size);
    memcpy(&harm, data, sizeof harm);
    data += sizeof harm, size -= sizeof harm;
    char path[PATH_MAX], whole[ROOM], damaged[ROOM];
    tp_cache_path(key, path);
    assert(tp_cache_store(key, data, size));

    FILE *file = fopen(path, "r+b");
    size_t before = fread(whole, 1, ROOM, file);
    memcpy(damaged, whole, before);
    size_t after = apply(&harm, damaged, before);
    rewind(file);
    assert(fwrite(damaged, 1, after, file) == after && !fflush(file) && !ftruncate(fileno(file), (off_t)after));
    fclose(file);

    size_t bytes = 0;
    char *loaded = tp_cache_load(key, &bytes);
    assert((loaded != NULL) == (before == after && !memcmp(whole, damaged, before)));
    assert(!loaded || (bytes == size && !memcmp(loaded, data, size) && !loaded[size]));
    free(loaded);
    unlink(path);
    return 0;
}
