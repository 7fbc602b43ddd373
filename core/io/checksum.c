/* CRC-32C, which TensorBoard's records carry. */
#include "io/io.h"

uint32_t tp_crc32c(const void *bytes, size_t count) {
    const uint32_t reflected_polynomial = 0x82F63B78;
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < count; i++) {
        crc ^= ((const uint8_t *)bytes)[i];
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? reflected_polynomial : 0);
    }
    return ~crc;
}
