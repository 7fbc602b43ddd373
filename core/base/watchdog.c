/* The watchdog counts its own ticks and not the clock, so a job that is suspended as a whole does not time out. */
#include "base/watchdog.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { TICKS_PER_SECOND = 10, DEFAULT_SECONDS = 1800, SECONDS_TO_ABORT = 2 };

static struct {
    pthread_mutex_t lock; /* of all the rest */
    bool started;
    int own_rank;
    double timeout; /* 0 until it is set */
    const char *what;
    int rank;
    int64_t ticks; /* spent waiting for `what` */
    const tp_watched_device *device;
} dog = {.lock = PTHREAD_MUTEX_INITIALIZER};

TP_PRINTF(1) static void end_job(const char *format, ...) {
    char cause[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    dprintf(STDERR_FILENO, "taper: rank %d ends the job: %s\n", dog.own_rank, cause);
    if (dog.device) { /* an abort can hang too, and then the alarm ends the process */
        alarm(SECONDS_TO_ABORT);
        dog.device->abort();
    }
    _exit(1);
}

static void check_deadline(int64_t ticks, const char *what, int rank) {
    static const char ADVICE[] = "If that is no fault, raise TAPER_DIST_TIMEOUT";
    if ((double)ticks <= dog.timeout * TICKS_PER_SECOND) return;
    if (rank >= 0) end_job("rank %d has not come to %s in %g seconds. %s", rank, what, dog.timeout, ADVICE);
    end_job("%s has not finished in %g seconds, so a rank has died or hangs. %s", what, dog.timeout, ADVICE);
}

static void *watch(void *unused) {
    uint32_t stuck = 0;
    for (int64_t stuck_ticks = 0;;) {
        nanosleep(&(struct timespec){.tv_nsec = 1000000000 / TICKS_PER_SECOND}, NULL);
        pthread_mutex_lock(&dog.lock);
        if (dog.what) check_deadline(++dog.ticks, dog.what, dog.rank);
        const char *what = NULL;
        uint32_t oldest = dog.device ? dog.device->oldest(&what) : 0;
        stuck_ticks = oldest == stuck ? stuck_ticks + 1 : 0;
        stuck = oldest;
        if (oldest) {
            const char *fault = dog.device->fault();
            if (fault) end_job("%s has failed: %s", what, fault);
            check_deadline(stuck_ticks, what, -1);
        }
        pthread_mutex_unlock(&dog.lock);
    }
    return unused;
}

tp_status tp_dist_set_timeout(double seconds) {
    if (!(seconds > 0)) return tp_fail(TP_INVALID, "set_timeout: the seconds must be positive, not %g", seconds);
    pthread_mutex_lock(&dog.lock);
    dog.timeout = seconds;
    pthread_mutex_unlock(&dog.lock);
    return TP_OK;
}

static tp_status read_timeout(void) {
    const char *text = getenv("TAPER_DIST_TIMEOUT");
    if (!text || !*text) return tp_dist_set_timeout(DEFAULT_SECONDS);
    char *end = NULL;
    double seconds = strtod(text, &end);
    if (!*end && seconds > 0) return tp_dist_set_timeout(seconds);
    return tp_fail(TP_INVALID, "TAPER_DIST_TIMEOUT must be a positive number of seconds, not \"%s\"", text);
}

tp_status tp_watchdog_start(void) {
    if (dog.started) return TP_OK;
    if (!dog.timeout) TP_TRY(read_timeout());
    dog.own_rank = tp_dist_rank();
    sigset_t all, before; /* signals are for the threads that were there */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int code = pthread_create(&thread, NULL, watch, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code) return tp_fail(TP_FAILED, "cannot start the watchdog: %s", strerror(code));
    pthread_detach(thread);
    dog.started = true;
    return TP_OK;
}

void tp_watchdog_await(const char *what, int rank) {
    pthread_mutex_lock(&dog.lock);
    if (what != dog.what) dog.ticks = 0; /* one wait may be for each rank in turn */
    dog.what = what;
    dog.rank = rank;
    pthread_mutex_unlock(&dog.lock);
}

void tp_watchdog_rest(void) { tp_watchdog_await(NULL, -1); }

void tp_watchdog_add(const tp_watched_device *device) {
    pthread_mutex_lock(&dog.lock);
    dog.device = device;
    pthread_mutex_unlock(&dog.lock);
}
