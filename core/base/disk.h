/* What every writer of files needs for when writing goes wrong. */
#ifndef TP_DISK_H
#define TP_DISK_H

#include "base/base.h"

bool tp_disk_full(int error);
/* Removes what killed writers left: the user's files that match `pattern`, were last written over a minute ago, and
 * are not held with flock. It looks at a folder at most once a minute. */
void tp_remove_drafts(const char *folder, const char *pattern);

#endif
