/* Putting off the signals that would end the process, so that a run can save first; and the terminal's width. */
#include "base/base.h"

#include <signal.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

/* The first two are always put off. The rest are only where they would end the process: nohup, for one, ignores
 * SIGHUP. Schedulers send the last three before a job's time is up. */
static const int WATCHED[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGUSR1, SIGUSR2, SIGXCPU};
enum { ALWAYS_WATCHED = 2 };

static struct sigaction previous[TP_LENGTH(WATCHED)];
static volatile sig_atomic_t arrived;
static struct timespec arrived_at;
static int depth;

/* Notes the first signal. A Ctrl-C that comes a second or more after it ends the process; one that comes sooner does
 * not, since tools such as timeout(1) send one request as two signals. */
static void on_signal(int number) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (!arrived) {
        arrived_at = now;
        arrived = number;
    } else if (number == SIGINT && now.tv_sec - arrived_at.tv_sec > (now.tv_nsec < arrived_at.tv_nsec)) {
        signal(SIGINT, SIG_DFL);
        raise(SIGINT);
    }
}

void tp_stop_watch_begin(void) {
    if (depth++) return;
    arrived = 0;
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigemptyset(&action.sa_mask);
    for (int i = 0; i < TP_LENGTH(WATCHED); i++) {
        sigaction(WATCHED[i], NULL, &previous[i]);
        if (i < ALWAYS_WATCHED || previous[i].sa_handler == SIG_DFL) sigaction(WATCHED[i], &action, NULL);
    }
}

void tp_stop_watch_end(void) {
    if (!depth || --depth) return;
    for (int i = 0; i < TP_LENGTH(WATCHED); i++) {
        struct sigaction current;
        sigaction(WATCHED[i], NULL, &current);
        if (current.sa_handler == on_signal) sigaction(WATCHED[i], &previous[i], NULL);
    }
}

int tp_stop_signal(void) { return arrived; }

int tp_terminal_columns(int descriptor) {
    if (!isatty(descriptor)) return 0;
    struct winsize size;
    return ioctl(descriptor, TIOCGWINSZ, &size) || !size.ws_col ? 80 : size.ws_col;
}
