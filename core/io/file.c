/* Files that are read by position, and files that appear whole or not at all. */
#include "base/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

struct tp_file {
    int descriptor;
    int64_t size;
    bool drafted; /* `draft` owns the descriptor. A device or a pipe cannot be replaced, and is written directly */
    tp_draft draft;
};

/* The status for an errno, which may be 0. */
static tp_status outcome(const char *action, int error) {
    if (!error) return TP_OK;
    if (tp_disk_full(error)) return tp_fail(TP_FAILED, "%s", tp_system_cause(error));
    return tp_fail(TP_FAILED, "cannot %s: %s", action, strerror(error));
}

static tp_file *abandon(tp_file *file) {
    tp_file_close(file);
    return NULL;
}

void tp_file_close(tp_file *file) {
    if (!file) return;
    if (file->drafted)
        tp_draft_close(&file->draft);
    else if (file->descriptor >= 0)
        close(file->descriptor);
    free(file);
}

/* ---- Reading ---- */

tp_file *tp_file_open(const char *path) {
    tp_file *file = tp_calloc(1, sizeof *file);
    if (!file) return NULL;
    struct stat about;
    file->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe would wait for its writer */
    if (file->descriptor < 0 || fstat(file->descriptor, &about)) return outcome("open it", errno), abandon(file);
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
        if (got < 0 && errno != EINTR) return outcome("read it", errno);
        done += tp_max(got, 0);
    }
    return TP_OK;
}

/* ---- Writing ---- */

tp_file *tp_file_create(const char *path) {
    if (strlen(path) >= PATH_MAX) return tp_refuse("the path is too long");
    tp_file *file = tp_calloc(1, sizeof *file);
    if (!file) return NULL;
    struct stat old;
    bool replaces = !stat(path, &old);
    file->drafted = !replaces || S_ISREG(old.st_mode);
    int error = 0;
    if (file->drafted) {
        error = tp_draft_open(&file->draft, path, replaces ? old.st_mode & 0777 : 0666);
        file->descriptor = file->draft.descriptor;
    } else {
        file->descriptor = open(path, O_WRONLY | O_CLOEXEC);
        if (file->descriptor < 0) error = errno;
    }
    return outcome("create it", error) ? abandon(file) : file;
}

tp_status tp_file_write(tp_file *file, const void *bytes, int64_t count) {
    return outcome("write it", tp_write_all(file->descriptor, bytes, (size_t)tp_max(count, 0)));
}

tp_status tp_file_rewind(tp_file *file) {
    return outcome("write it", lseek(file->descriptor, 0, SEEK_SET) < 0 ? errno : 0);
}

tp_status tp_file_commit(tp_file *file) {
    return file->drafted ? outcome("write it", tp_draft_commit(&file->draft, true)) : TP_OK;
}

tp_status tp_link_make(const char *path, const char *target) {
    unlink(path);
    return symlink(target, path) && errno != EEXIST ? outcome("make the link", errno) : TP_OK;
}
