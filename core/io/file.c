/* Files that are read by position, and files that appear whole or not at all. */
#include "base/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

struct tp_file {
    int descriptor;
    int64_t size;
    bool direct;  /* a device or a pipe, which cannot be replaced */
    bool drafted; /* `draft` exists; until then the file has no name, so a killed process leaves nothing behind */
    char path[PATH_MAX], folder[PATH_MAX], draft[PATH_MAX + 64];
};

static tp_status system_failure(const char *action) {
    if (tp_disk_full(errno)) return tp_fail(TP_FAILED, "%s", tp_system_cause(errno));
    return tp_fail(TP_FAILED, "cannot %s: %s", action, strerror(errno));
}

static tp_file *abandon(tp_file *file) {
    tp_file_close(file);
    return NULL;
}

void tp_file_close(tp_file *file) {
    if (!file) return;
    if (file->descriptor >= 0) close(file->descriptor);
    if (file->drafted) unlink(file->draft);
    free(file);
}

/* ---- Reading ---- */

tp_file *tp_file_open(const char *path) {
    tp_file *file = tp_calloc(1, sizeof *file);
    if (!file) return NULL;
    struct stat about;
    file->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe would wait for its writer */
    if (file->descriptor < 0 || fstat(file->descriptor, &about)) return system_failure("open it"), abandon(file);
    if (!S_ISREG(about.st_mode)) {
        tp_set_error(TP_INVALID, "it is %s", S_ISDIR(about.st_mode) ? "a folder, not a file" : "not a regular file");
        return abandon(file);
    }
    file->size = about.st_size;
    return file;
}

int64_t tp_file_size(const tp_file *file) { return file->size; }

tp_status tp_file_read(tp_file *file, int64_t offset, void *bytes, int64_t count) {
    for (int64_t done = 0; done < count;) {
        ssize_t got = pread(file->descriptor, (char *)bytes + done, (size_t)(count - done), offset + done);
        if (!got) return tp_fail(TP_INVALID, "the file is cut short: it ends before byte %" PRId64, offset + count);
        if (got < 0 && errno != EINTR) return system_failure("read it");
        done += tp_max(got, 0);
    }
    return TP_OK;
}

/* ---- Writing ---- */

static void name_draft(tp_file *file) {
    static unsigned drafts;
    snprintf(file->draft, sizeof file->draft, "%s/.taper-%d-%u.tmp", file->folder, (int)getpid(), drafts++);
    unlink(file->draft); /* left by a dead process with the same number */
}

static int open_draft(tp_file *file, mode_t mode) {
    tp_remove_drafts(file->folder, ".taper-[0-9]*-[0-9]*.tmp");
    name_draft(file);
    /* Naming a nameless file takes /proc, and not every file system can make one. */
    int descriptor = access("/proc/self/fd", X_OK) ? -1 : open(file->folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
    if (descriptor < 0) {
        descriptor = open(file->draft, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
        file->drafted = descriptor >= 0;
    }
    if (descriptor >= 0) flock(descriptor, LOCK_EX | LOCK_NB); /* tells tp_remove_drafts that its writer lives */
    return descriptor;
}

tp_file *tp_file_create(const char *path) {
    if (strlen(path) >= PATH_MAX) return tp_refuse("the path is too long");
    tp_file *file = tp_calloc(1, sizeof *file);
    if (!file) return NULL;
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    snprintf(file->path, sizeof file->path, "%s", path);
    snprintf(file->folder, sizeof file->folder, "%s", dirname(copy));
    struct stat old;
    bool replaces = !stat(path, &old);
    file->direct = replaces && !S_ISREG(old.st_mode);
    file->descriptor =
        file->direct ? open(path, O_WRONLY | O_CLOEXEC) : open_draft(file, replaces ? old.st_mode & 0777 : 0666);
    return file->descriptor < 0 ? (system_failure("create it"), abandon(file)) : file;
}

tp_status tp_file_write(tp_file *file, const void *bytes, int64_t count) {
    for (int64_t done = 0; done < count;) {
        ssize_t put = write(file->descriptor, (const char *)bytes + done, (size_t)(count - done));
        if (put < 0 && errno != EINTR) return system_failure("write it");
        done += tp_max(put, 0);
    }
    return TP_OK;
}

tp_status tp_file_commit(tp_file *file) {
    if (file->direct) return TP_OK;
    if (fsync(file->descriptor)) return system_failure("write it");
    const char *nameless = tp_brief("/proc/self/fd/%d", file->descriptor);
    if (!file->drafted && linkat(AT_FDCWD, nameless, AT_FDCWD, file->draft, AT_SYMLINK_FOLLOW))
        return system_failure("create it");
    file->drafted = true;
    if (rename(file->draft, file->path)) return system_failure("replace it");
    file->drafted = false;
    int folder = open(file->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) return TP_OK;
    fsync(folder); /* makes the new name last; some file systems refuse, and the file is whole either way */
    close(folder);
    return TP_OK;
}

tp_status tp_link_make(const char *path, const char *target) {
    unlink(path);
    return symlink(target, path) && errno != EEXIST ? system_failure("make the link") : TP_OK;
}
