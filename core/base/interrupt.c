/* Ctrl-C as an error from the next op. */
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

/* On a thread of its own. Code that runs no op, such as a plain loop or a blocked read, would never stop. */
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
        action.sa_flags = (int)(SA_RESETHAND | SA_RESTART); /* or a script would take it for the end of its input */
    }
    sigaction(SIGINT, &action, NULL);
    return TP_OK;
}
