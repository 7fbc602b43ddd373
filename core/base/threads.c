/* The thread pool. Workers spin briefly between jobs, since a training step is hundreds of short ones, then sleep. */
#include "base/base.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

enum { MOST_THREADS = 256, SPINS = 2000 };

static struct {
    int threads;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    void (*task)(const void *context, int64_t index);
    const void *context;
    int64_t count;
    atomic_llong unclaimed, unfinished; /* a worker may read the job only while it holds a claimed task */
    atomic_int sleepers;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

static void work(void) {
    long long left = pool.unclaimed;
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&pool.unclaimed, &left, left - 1)) continue;
        pool.task(pool.context, pool.count - left);
        pool.unfinished--;
        left = pool.unclaimed;
    }
}

static void *worker(void *unused) {
    for (;;) {
        for (int spin = 0; spin < SPINS && pool.unclaimed <= 0; spin++) sched_yield();
        if (pool.unclaimed <= 0) {
            pthread_mutex_lock(&pool.lock);
            pool.sleepers++;
            while (pool.unclaimed <= 0) pthread_cond_wait(&pool.wake, &pool.lock);
            pool.sleepers--;
            pthread_mutex_unlock(&pool.lock);
        }
        work();
    }
    return unused;
}

int tp_thread_count(void) {
    static int threads;
    if (threads) return threads;
    const char *asked = getenv("TAPER_THREADS");
    cpu_set_t cores;
    long count = asked ? strtol(asked, NULL, 10) : 0;
    if (count < 1) count = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
    return threads = (int)tp_min(count, MOST_THREADS);
}

/* Signals stay with the caller's thread. A worker that cannot start only leaves more work to the others. */
static void start_workers(void) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool.threads = 1; pool.threads < tp_thread_count(); pool.threads++) {
        pthread_t thread;
        if (!pthread_create(&thread, NULL, worker, NULL)) pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void tp_parallel(int64_t count, void (*task)(const void *context, int64_t index), const void *context) {
    if (count == 1) task(context, 0);
    if (count <= 1) return;
    if (!pool.threads) start_workers();
    pool.task = task;
    pool.context = context;
    pool.count = count;
    pool.unfinished = count;
    pool.unclaimed = count;
    if (pool.sleepers) {
        pthread_mutex_lock(&pool.lock);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.lock);
    }
    work();
    while (pool.unfinished) sched_yield();
}
