/* Writing a file so that it appears whole or not at all. Files that users save and the kernel cache both go this way.
 * The functions that return an int give an errno, or 0, and may run on any thread. */
#ifndef TP_DISK_H
#define TP_DISK_H

#include "base/base.h"

#include <limits.h>
#include <sys/types.h>

/* A file that is being written. Where the file system allows, it has no name until it is committed, so a killed
 * process leaves nothing behind. */
typedef struct {
    int descriptor;
    bool named; /* `name` exists */
    char target[PATH_MAX], folder[PATH_MAX], name[PATH_MAX + 64];
} tp_draft;

/* Starts a draft that will replace `target`. Close it even if this fails. */
int tp_draft_open(tp_draft *draft, const char *target, mode_t mode);
/* Gives the draft its target's name. With `durable` it waits for the disk, so the file also survives a power cut. */
int tp_draft_commit(tp_draft *draft, bool durable);
/* Closes the draft, and discards it unless it was committed. */
void tp_draft_close(tp_draft *draft);

int tp_write_all(int descriptor, const void *bytes, size_t count);

bool tp_disk_full(int error);
/* Removes what killed writers left: the user's files that match `pattern`, were last written over a minute ago, and
 * are not held with flock. It looks at a folder at most once a minute. */
void tp_remove_drafts(const char *folder, const char *pattern);

#endif
