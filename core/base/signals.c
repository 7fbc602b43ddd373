/* Requests to stop, and the terminal that they come from. */
#include "base/base.h"

#include <signal.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

static const int WATCHED[] = {SIGINT, SIGTERM};
static struct sigaction displaced[TP_LENGTH(WATCHED)];
static volatile sig_atomic_t arrived;
static struct timespec arrived_at;
static int depth;

/* Tools such as timeout(1) send one request as two signals, so only a later one means impatience. */
static void note(int number) {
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
    struct sigaction action = {.sa_handler = note, .sa_flags = SA_RESTART};
    sigemptyset(&action.sa_mask);
    for (int i = 0; i < TP_LENGTH(WATCHED); i++) sigaction(WATCHED[i], &action, &displaced[i]);
}

void tp_stop_watch_end(void) {
    if (!depth || --depth) return;
    for (int i = 0; i < TP_LENGTH(WATCHED); i++) sigaction(WATCHED[i], &displaced[i], NULL);
}

int tp_stop_signal(void) { return arrived; }

int tp_terminal_columns(int descriptor) {
    if (!isatty(descriptor)) return 0;
    struct winsize size;
    return ioctl(descriptor, TIOCGWINSZ, &size) || !size.ws_col ? 80 : size.ws_col;
}
