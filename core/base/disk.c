#include "base/disk.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdatomic.h>
#include <stdio.h>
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

/* Whether this search was made in the last minute. Listing a folder for every file written would be quadratic. */
static bool tidied_lately(const char *folder, const char *pattern, time_t now) {
    static _Thread_local struct {
        tp_hash folder;
        time_t at;
    } tidied[REMEMBERED_FOLDERS];
    tp_hash key = {0};
    tp_hash_bytes(&key, folder, strlen(folder));
    tp_hash_bytes(&key, pattern, strlen(pattern));
    size_t i = key.high % REMEMBERED_FOLDERS;
    if (tp_hash_equal(tidied[i].folder, key) && now - tidied[i].at < ABANDONED_AFTER_SECONDS) return true;
    tidied[i].folder = key;
    tidied[i].at = now;
    return false;
}

/* Whether a draft's writer is dead. A live writer holds a lock, but some file systems have no locks or do not share
 * them between machines, so the draft must also be old. */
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
    DIR *listing = tidied_lately(folder, pattern, now) ? NULL : opendir(folder);
    if (!listing) return;
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (!fnmatch(pattern, entry->d_name, 0) && abandoned(dirfd(listing), entry->d_name, now))
            unlinkat(dirfd(listing), entry->d_name, 0);
    closedir(listing);
}

int tp_write_all(int descriptor, const void *bytes, size_t count) {
    for (size_t done = 0; done < count;) {
        ssize_t written = write(descriptor, (const char *)bytes + done, count - done);
        if (written < 0 && errno != EINTR) return errno;
        done += (size_t)tp_max(written, 0);
    }
    return 0;
}

int tp_draft_open(tp_draft *draft, const char *target, mode_t mode) {
    static atomic_uint drafts;
    *draft = (tp_draft){.descriptor = -1};
    if (strlen(target) >= PATH_MAX) return ENAMETOOLONG;
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", target);
    snprintf(draft->target, sizeof draft->target, "%s", target);
    snprintf(draft->folder, sizeof draft->folder, "%s", dirname(copy));
    snprintf(draft->name, sizeof draft->name, "%s/.taper-%d-%u.tmp", draft->folder, (int)getpid(), drafts++);
    tp_remove_drafts(draft->folder, ".taper-[0-9]*-[0-9]*.tmp");
    unlink(draft->name); /* left by a dead process with the same number */
    /* Naming a nameless file takes /proc, and not every file system can make one. */
    if (!access("/proc/self/fd", X_OK)) draft->descriptor = open(draft->folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
    if (draft->descriptor < 0) {
        draft->descriptor = open(draft->name, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
        if (draft->descriptor < 0) return errno;
        draft->named = true;
    }
    flock(draft->descriptor, LOCK_EX | LOCK_NB); /* tells tp_remove_drafts that the writer is alive */
    return 0;
}

int tp_draft_commit(tp_draft *draft, bool durable) {
    if (durable && fsync(draft->descriptor)) return errno;
    char nameless[64];
    snprintf(nameless, sizeof nameless, "/proc/self/fd/%d", draft->descriptor);
    if (!draft->named && linkat(AT_FDCWD, nameless, AT_FDCWD, draft->name, AT_SYMLINK_FOLLOW)) return errno;
    draft->named = true;
    if (rename(draft->name, draft->target)) return errno;
    draft->named = false;
    int folder = durable ? open(draft->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (folder < 0) return 0;
    fsync(folder); /* makes the new name last; some file systems refuse, and the file is whole either way */
    close(folder);
    return 0;
}

void tp_draft_close(tp_draft *draft) {
    if (draft->descriptor >= 0) close(draft->descriptor);
    if (draft->named) unlink(draft->name);
}
