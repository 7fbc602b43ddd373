/* Opens shared libraries at run time, from the system or from the packages that the build unpacked. */
#include "base/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>

enum { DEEPEST_DEPENDENCY = 8 };

/* Opens a library from deps/lib, beside this library's folder, where the build links those that it unpacked. */
static void *open_unpacked(const char *name) {
    static const char anchor = 0;
    Dl_info self;
    const char *slash = dladdr(&anchor, &self) ? strrchr(self.dli_fname, '/') : NULL;
    if (!slash) return NULL;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s/../deps/lib/%s", (int)(slash - self.dli_fname), self.dli_fname, name);
    return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

/* Opens a library, and first any dependency that the loader's message names as missing. The loader searches our rpath
 * only for what we open ourselves. */
static void *open_with_dependencies(const char *name, int depth, const char **reason) {
    char missing[NAME_MAX + 1] = "";
    for (;;) {
        void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
        if (library) return library;
        const char *why = tp_brief("%s", dlerror());
        if (!*reason) *reason = why;
        size_t length = strcspn(why, ":");
        bool stuck =
            !depth || length >= sizeof missing || !strncmp(why, name, length) || !strncmp(why, missing, length);
        if (!stuck) snprintf(missing, sizeof missing, "%.*s", (int)length, why);
        if (stuck || strchr(missing, '/') || !open_with_dependencies(missing, depth - 1, reason))
            return open_unpacked(name);
    }
}

void *tp_library_open(const char *const *names, const char *advice) {
    const char *reason = NULL;
    for (const char *const *name = names; *name; name++) {
        void *library = open_with_dependencies(*name, DEEPEST_DEPENDENCY, &reason);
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
