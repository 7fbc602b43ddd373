/* Work in a copy of this process, whose result comes back through a pipe. */
#include "base/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

tp_status tp_child_start(tp_child *child) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return tp_fail(TP_FAILED, "cannot make a pipe: %s", strerror(errno));
    pid_t parent = getpid(), id = fork();
    if (id < 0) {
        tp_set_error(TP_FAILED, "cannot start a process: %s", strerror(errno));
        close(ends[0]), close(ends[1]);
        return tp_failure();
    }
    /* A child shares its parent's locks, so it must not outlive it. Ctrl-C is the parent's to handle. */
    if (!id && (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)) _exit(1);
    if (!id) signal(SIGINT, SIG_IGN);
    close(ends[id ? 1 : 0]);
    *child = (tp_child){.id = id, .pipe = ends[id ? 0 : 1]};
    return TP_OK;
}

void tp_child_exit(const tp_child *child, const void *bytes, int64_t count) {
    _exit(tp_write_all(child->pipe, &count, sizeof count) || tp_write_all(child->pipe, bytes, (size_t)count));
}

tp_status tp_child_read(const tp_child *child, void *bytes, int64_t count) {
    for (int64_t done = 0; done < count;) {
        ssize_t got = read(child->pipe, (char *)bytes + done, (size_t)(count - done));
        if (!got || (got < 0 && errno != EINTR))
            return tp_fail(TP_FAILED, "a worker process ended early; it may have been killed for lack of memory");
        done += tp_max(got, 0);
    }
    return TP_OK;
}

void tp_child_close(const tp_child *child) {
    kill(child->id, SIGKILL);
    close(child->pipe);
    while (waitpid(child->id, NULL, 0) < 0 && errno == EINTR) continue;
}
