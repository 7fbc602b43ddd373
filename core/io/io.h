/* Data in and out of the process: files that are replaced atomically, tensors' elements in files, DLPack and HTTP.
 * The file formats themselves are in lua/taper/io, which calls these through taper/files.h and taper/http.h.
 * This folder is a leaf: it may use every layer up to ops/, and nothing in the core uses it. */
#ifndef TP_IO_H
#define TP_IO_H

#include "base/library.h"
#include "ops/ops.h"

#endif
