/* Turns Ctrl-C into an error from the next op. */
#include "base/base.h"

#include <errno.h>
#include <signal.h>
#include <time.h>

static timer_t watchdog;
static bool watchdog_made;

bool tp_take_interrupt(void) { return tp_check_interrupt() != TP_OK; }

static void on_interrupt(int number) { (void)number, tp_interrupt(); }

static void on_fatal_interrupt(int number) {
    on_interrupt(number);
    timer_settime(watchdog, 0, &(struct itimerspec){.it_value.tv_sec = 1}, NULL);
}

/* Ends the process if no op has taken the interrupt after a second: a plain loop or a blocked read runs none. The
 * timer calls it on a thread of its own. */
static void on_timeout(union sigval unused) {
    (void)unused;
    if (!tp_take_interrupt()) return;
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_UNBLOCK, &all, NULL);
    signal(SIGINT, SIG_DFL);
    raise(SIGINT);
}

tp_status tp_catch_interrupts(bool fatal) {
    struct sigaction action = {.sa_handler = on_interrupt};
    if (fatal) {
        struct sigevent event = {.sigev_notify = SIGEV_THREAD, .sigev_notify_function = on_timeout};
        if (!watchdog_made && timer_create(CLOCK_MONOTONIC, &event, &watchdog))
            return tp_fail(TP_FAILED, "cannot make a timer: %s", strerror(errno));
        watchdog_made = true;
        action.sa_handler = on_fatal_interrupt;
        /* Without SA_RESTART an interrupted read would look like the end of the input. */
        action.sa_flags = (int)(SA_RESETHAND | SA_RESTART);
    }
    sigaction(SIGINT, &action, NULL);
    return TP_OK;
}
