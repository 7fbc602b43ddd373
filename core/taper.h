/* Taper's C interface. Include this header alone: the files under taper/ are its chapters, and the Lua FFI
 * declarations are generated from it.
 *
 * Errors.    A function that fails returns NULL or a non-zero tp_status, and tp_last_error() says why. A function
 *            given a NULL tensor fails without replacing that message, so calls nest and need one check at the end.
 * Ownership. A returned tensor belongs to the innermost scope (tp_scope_begin) unless its function says "borrowed".
 *            tp_retain makes it outlive the scope.
 * Positions. Dimensions and indices count from 0 here; the Lua layer converts.
 * Threads.   Call the library from one thread. */
#ifndef TAPER_H
#define TAPER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* clang-format off */
#pragma GCC visibility push(default)
#include "taper/runtime.h"
#include "taper/tensor.h"
#include "taper/ops.h"
#include "taper/linalg.h"
#include "taper/convolution.h"
#include "taper/autograd.h"
#include "taper/compile.h"
#include "taper/scan.h"
#include "taper/lambda.h"
#include "taper/cuda.h"
#include "taper/attention.h"
#include "taper/decode.h"
#include "taper/precision.h"
#include "taper/files.h"
#include "taper/data.h"
#include "taper/http.h"
#include "taper/tokenizer.h"
#include "taper/unicode.h"
#include "taper/process.h"
#include "taper/probe.h"
#include "taper/editor.h"
#include "taper/gemm.h"
#include "taper/dist.h"
#pragma GCC visibility pop
/* clang-format on */

#endif
