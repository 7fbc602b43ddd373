/* What Lua's io library lacks: folders, kinds of file, flushing to disk, locks, and mapped files. */
#include "base/base.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static tp_status refused(const char *verb, const char *path) {
    return tp_fail(TP_FAILED, "cannot %s %s: %s", verb, path, tp_system_cause(errno));
}

void tp_path_describe(const char *path, tp_path_info *info) {
    struct stat status;
    *info = (tp_path_info){.kind = TP_PATH_ABSENT};
    if (stat(path, &status)) {
        refused("open", path);
        return;
    }
    int kind = S_ISREG(status.st_mode) ? TP_PATH_FILE : S_ISDIR(status.st_mode) ? TP_PATH_FOLDER : TP_PATH_OTHER;
    *info = (tp_path_info){kind, status.st_size, status.st_dev, status.st_ino};
}

const char *tp_folder_names(const char *path, int *bytes) {
    static tp_text names;
    DIR *folder = opendir(path);
    if (!folder) {
        refused("list", path);
        return NULL;
    }
    names.count = 0;
    names.failed = false;
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..")) tp_print(&names, "%s%c", entry->d_name, 0);
    closedir(folder);
    *bytes = names.count;
    return names.failed ? NULL : names.count ? names.at : "";
}

tp_status tp_folder_make(const char *path) {
    char prefix[PATH_MAX];
    size_t length = strlen(path);
    errno = length ? ENAMETOOLONG : ENOENT;
    if (!length || length >= sizeof prefix) return refused("make the folder", path);
    for (size_t end = 1; end <= length; end++) {
        if (end < length && path[end] != '/') continue;
        snprintf(prefix, sizeof prefix, "%.*s", (int)end, path);
        if (!mkdir(prefix, 0777)) continue;
        int reason = errno;
        struct stat status;
        if (!stat(prefix, &status) && S_ISDIR(status.st_mode)) continue;
        errno = reason == EEXIST ? ENOTDIR : reason;
        return refused("make the folder", path);
    }
    return TP_OK;
}

const char *tp_folder_scratch(void) {
    static char path[PATH_MAX];
    const char *parent = getenv("TMPDIR");
    snprintf(path, sizeof path, "%s/taper-XXXXXX", parent && *parent ? parent : "/tmp");
    if (mkdtemp(path)) return path;
    refused("make the folder", path);
    return NULL;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

tp_status tp_path_remove(const char *path) {
    return nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS) && errno != ENOENT ? refused("remove", path) : TP_OK;
}

tp_status tp_path_sync(const char *path) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return refused("open", path);
    /* EINVAL: this file system cannot flush a folder, and has no need to. */
    tp_status status = fsync(descriptor) && errno != EINVAL ? refused("write", path) : TP_OK;
    close(descriptor);
    return status;
}

int tp_path_lock(const char *path) {
    int descriptor = open(path, O_WRONLY | O_CLOEXEC); /* NFS locks only files that are open to write */
    if (descriptor < 0) descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return -errno;
    if (!flock(descriptor, LOCK_EX | LOCK_NB)) return descriptor;
    int error = errno;
    close(descriptor);
    return -error;
}

void tp_path_unlock(int descriptor) { close(descriptor); }

tp_status tp_path_truncate(const char *path, int64_t bytes) {
    return truncate(path, bytes) ? refused("write", path) : TP_OK;
}

const void *tp_file_map(const char *path, int64_t bytes) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    void *start = descriptor < 0 ? MAP_FAILED : mmap(NULL, (size_t)bytes, PROT_READ, MAP_SHARED, descriptor, 0);
    if (start == MAP_FAILED) refused("read", path);
    if (descriptor >= 0) close(descriptor);
    return start == MAP_FAILED ? NULL : start;
}

void tp_file_unmap(const void *start, int64_t bytes) { munmap((void *)start, (size_t)bytes); }

void tp_file_prefetch(const void *start, int64_t bytes) {
    size_t into_page = (uintptr_t)start % (size_t)sysconf(_SC_PAGESIZE);
    madvise((char *)start - into_page, (size_t)bytes + into_page, MADV_WILLNEED);
}
