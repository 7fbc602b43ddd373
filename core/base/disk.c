#include "base/disk.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { ABANDONED_AFTER_SECONDS = 60, REMEMBERED_FOLDERS = 64 };

bool tp_disk_full(int error) { return error == ENOSPC || error == EDQUOT; }

const char *tp_system_cause(int error) {
    if (!tp_disk_full(error)) return strerror(error);
    return tp_brief("the disk is full (%s); free some space or write elsewhere", strerror(error));
}

/* Listing a large folder for every file written would take quadratic time. */
static bool tidied_lately(const char *folder, time_t now) {
    static _Thread_local struct {
        tp_hash folder;
        time_t at;
    } tidied[REMEMBERED_FOLDERS];
    tp_hash key = {0};
    tp_hash_bytes(&key, folder, strlen(folder));
    size_t i = key.high % REMEMBERED_FOLDERS;
    if (tp_hash_equal(tidied[i].folder, key) && now - tidied[i].at < ABANDONED_AFTER_SECONDS) return true;
    tidied[i].folder = key;
    tidied[i].at = now;
    return false;
}

/* The age stands in for the lock where a file system has none, or does not share it between machines. */
static bool abandoned(int folder, const char *name, time_t now) {
    struct stat about;
    if (fstatat(folder, name, &about, AT_SYMLINK_NOFOLLOW) || !S_ISREG(about.st_mode)) return false;
    if (about.st_uid != geteuid() || now - about.st_mtime < ABANDONED_AFTER_SECONDS) return false;
    int file = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (file < 0) return false;
    bool held = flock(file, LOCK_SH | LOCK_NB) && errno == EWOULDBLOCK;
    close(file);
    return !held;
}

void tp_remove_drafts(const char *folder, const char *pattern) {
    time_t now = time(NULL);
    DIR *listing = tidied_lately(folder, now) ? NULL : opendir(folder);
    if (!listing) return;
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (!fnmatch(pattern, entry->d_name, 0) && abandoned(dirfd(listing), entry->d_name, now))
            unlinkat(dirfd(listing), entry->d_name, 0);
    closedir(listing);
}
