/* The hash that runs record of their files. It is stored, so unlike the core's own keys it must never change. */
#include "base/base.h"

#include <inttypes.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

const char *tp_digest(const void *bytes, size_t count) {
    XXH128_hash_t hash = XXH3_128bits(bytes, count);
    return tp_brief("%016" PRIx64 "%016" PRIx64, (uint64_t)hash.high64, (uint64_t)hash.low64);
}
