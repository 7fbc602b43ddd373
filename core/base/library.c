#include "base/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>

/* The build unpacks missing packages, and links their libraries into deps/lib beside its own lib folder. */
static void *open_unpacked(const char *name) {
    static const char anchor = 0;
    Dl_info self;
    const char *slash = dladdr(&anchor, &self) ? strrchr(self.dli_fname, '/') : NULL;
    if (!slash) return NULL;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s/../deps/lib/%s", (int)(slash - self.dli_fname), self.dli_fname, name);
    return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

void *tp_library_open(const char *const *names, const char *advice) {
    const char *reason = NULL;
    for (const char *const *name = names; *name; name++) {
        void *library = dlopen(*name, RTLD_NOW | RTLD_LOCAL);
        if (!library && !reason) reason = tp_brief("%s", dlerror());
        if (!library) library = open_unpacked(*name);
        if (library) return library;
    }
    tp_set_error(TP_UNAVAILABLE, "%s (%s)", advice, reason);
    return NULL;
}

tp_status tp_library_symbol(void *library, const char *name, void *target) {
    void *symbol = dlsym(library, name);
    if (!symbol) return tp_fail(TP_UNAVAILABLE, "a library is too old: %s", dlerror());
    memcpy(target, &symbol, sizeof symbol);
    return TP_OK;
}
