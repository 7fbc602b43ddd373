/* The watchdog: a thread that ends this process, and so its job, when it has waited too long for the other ranks. A
 * wait inside MPI, NCCL or the driver cannot be broken off, so there is no error to return. */
#ifndef TP_WATCHDOG_H
#define TP_WATCHDOG_H

#include "base/base.h"

/* Starts the thread, the first time. */
tp_status tp_watchdog_start(void);

/* Until tp_watchdog_rest, this thread waits for `what`, which must last as long. `rank` is whom for, or -1 for all. */
void tp_watchdog_await(const char *what, int rank);
void tp_watchdog_rest(void);

/* A device, whose collectives run after the host has moved on. The watchdog's thread calls all three. */
typedef struct {
    /* The number of the oldest work that is not done, and its name; 0 if there is none. */
    uint32_t (*oldest)(const char **what);
    /* Why the link to the other ranks has failed, or NULL. */
    const char *(*fault)(void);
    void (*abort)(void);
} tp_watched_device;

void tp_watchdog_add(const tp_watched_device *device);

#endif
