/* The disk cache. Entries appear by rename, so processes can share a folder without locks. They hold code that gets
 * loaded, so the folder and each entry must be the user's own (or root's), and writable by nobody else. */
#include "compiler/cache.h"

#include "base/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FORMAT = 1, LARGEST_FILE = 1 << 30, NAME_ROOM = 64 };

static struct {
    bool open;
    char folder[PATH_MAX - NAME_ROOM];
    int obstacle; /* the errno that keeps entries from being written, or 0 */
    atomic_bool warned;
} cache;

static const char *setting(const char *variable) {
    const char *value = getenv(variable);
    return value && *value ? value : NULL;
}

const char *tp_cache_folder(void) {
    if (cache.open) return cache.folder;
    const char *chosen = setting("TAPER_CACHE_DIR"), *caches = setting("XDG_CACHE_HOME"), *home = setting("HOME");
    if (chosen)
        snprintf(cache.folder, sizeof cache.folder, "%s", chosen);
    else if (caches || home)
        snprintf(cache.folder, sizeof cache.folder, "%s/taper", caches ? caches : tp_brief("%s/.cache", home));
    else
        snprintf(cache.folder, sizeof cache.folder, "/tmp/taper-cache-%u", geteuid());
    return cache.folder;
}

static bool is_private(const struct stat *file) {
    return (file->st_uid == geteuid() || file->st_uid == 0) && !(file->st_mode & (S_IWGRP | S_IWOTH));
}

/* Like mkdir -p. Returns an errno. */
static int make_folders(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(path, S_IRWXU);
        *slash = '/';
    }
    return mkdir(path, S_IRWXU) && errno != EEXIST ? errno : 0;
}

static tp_status exposed(const char *folder) {
    return tp_fail(TP_UNAVAILABLE,
                   "the kernel cache holds code that Taper runs, but other users can write to %s. Make it yours alone "
                   "(chmod go-w), or set TAPER_CACHE_DIR to a private folder",
                   folder);
}

/* Whoever can write to a folder above the cache can swap it for another, unless that folder is sticky. */
static tp_status check_parents(char *path) {
    struct stat parent;
    for (char *slash = strrchr(path, '/'); slash && slash != path; slash = strrchr(path, '/')) {
        *slash = 0;
        if (!stat(path, &parent) && (parent.st_mode & (S_IWOTH | S_ISVTX)) == S_IWOTH) return exposed(path);
    }
    return TP_OK;
}

tp_status tp_cache_open(void) {
    if (cache.open) return TP_OK;
    tp_cache_folder();
    cache.obstacle = make_folders(cache.folder);
    char real[PATH_MAX];
    struct stat folder;
    if (realpath(cache.folder, real) && !stat(real, &folder) && S_ISDIR(folder.st_mode)) {
        if (!is_private(&folder)) return exposed(cache.folder);
        size_t length = strlen(real);
        if (length < sizeof cache.folder) memcpy(cache.folder, real, length + 1); /* it survives a chdir */
        TP_TRY(check_parents(real));
        cache.obstacle = folder.st_mode & S_IWUSR ? 0 : EACCES;
    }
    cache.open = true;
    return TP_OK;
}

void tp_cache_path(tp_hash key, char *path) {
    snprintf(path, PATH_MAX, "%s/%016" PRIx64 "%016" PRIx64, cache.folder, key.high, key.low);
}

static tp_hash checksum(tp_hash key, const void *contents, size_t bytes) {
    tp_hash_word(&key, FORMAT);
    tp_hash_word(&key, bytes);
    tp_hash_bytes(&key, contents, bytes);
    return key;
}

char *tp_private_file_read(const char *path, size_t *bytes) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (file < 0) return NULL;
    struct stat about;
    bool usable = !fstat(file, &about) && S_ISREG(about.st_mode) && is_private(&about) && about.st_size < LARGEST_FILE;
    char *contents = usable ? malloc((size_t)about.st_size + 1) : NULL;
    if (contents && read(file, contents, (size_t)about.st_size) == about.st_size) {
        *bytes = (size_t)about.st_size;
        contents[*bytes] = 0;
    } else {
        free(contents);
        contents = NULL;
    }
    close(file);
    return contents;
}

char *tp_cache_load(tp_hash key, size_t *bytes) {
    char path[PATH_MAX];
    tp_cache_path(key, path);
    char *contents = tp_private_file_read(path, bytes);
    if (contents && *bytes >= sizeof(tp_hash)) {
        tp_hash stored;
        *bytes -= sizeof stored;
        memcpy(&stored, contents + *bytes, sizeof stored);
        contents[*bytes] = 0;
        if (tp_hash_equal(stored, checksum(key, contents, *bytes))) return contents;
    }
    free(contents);
    return NULL;
}

/* Returns an errno. It does not wait for the disk: the checksum rejects an entry that a power cut has damaged. */
static int write_entry(tp_hash key, const void *contents, size_t bytes) {
    char path[PATH_MAX];
    tp_cache_path(key, path);
    tp_remove_drafts(cache.folder, "draft-??????"); /* what Taper 0.1.0 called them */
    tp_hash sum = checksum(key, contents, bytes);
    tp_draft draft;
    int error = tp_draft_open(&draft, path, S_IRUSR | S_IWUSR);
    if (!error) error = tp_write_all(draft.descriptor, contents, bytes);
    if (!error) error = tp_write_all(draft.descriptor, &sum, sizeof sum);
    if (!error) error = tp_draft_commit(&draft, false);
    tp_draft_close(&draft);
    return error;
}

static void warn_unwritable(int error) {
    char folder[sizeof cache.folder];
    memcpy(folder, cache.folder, sizeof folder);
    tp_utf8_mask_controls(folder);
    fprintf(stderr,
            "taper: warning: cannot write to the kernel cache %s (%s), so the next run will compile again. Free some "
            "space, or set TAPER_CACHE_DIR to a folder that you can write to\n",
            folder, strerror(error));
}

bool tp_cache_store(tp_hash key, const void *contents, size_t bytes) {
    int error = cache.obstacle ? cache.obstacle : write_entry(key, contents, bytes);
    if (error && !atomic_exchange(&cache.warned, true)) warn_unwritable(error);
    return !error;
}
