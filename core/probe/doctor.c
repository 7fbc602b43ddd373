/* What `taper doctor` asks the core: where a library was found, and whether the kernel cache can be written. */
#include "base/library.h"
#include "compiler/cache.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <unistd.h>

const char *tp_library_file(const char *name) {
    static char path[PATH_MAX];
    void *library = tp_library_open((const char *const[]){name, NULL}, "not found");
    struct link_map *loaded = NULL;
    if (!library) return NULL;
    return !dlinfo(library, RTLD_DI_LINKMAP, &loaded) && realpath(loaded->l_name, path) ? path : name;
}

tp_status tp_cache_check(void) {
    TP_TRY(tp_cache_open());
    if (!access(tp_cache_folder(), W_OK | X_OK)) return TP_OK;
    return tp_fail(TP_UNAVAILABLE, "it cannot be written (%s), so every run compiles anew: set TAPER_CACHE_DIR",
                   strerror(errno));
}
