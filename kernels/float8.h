/* The one-byte floats as storage types, in the manner of dtypes.h, which comes first. None of these saturates. */
#ifndef TP_FLOAT8_H
#define TP_FLOAT8_H

/* ---- e4m3: no infinity, so overflow gives NaN ---- */

TP_INLINE float tp_decode_e4m3(tp_e4m3 x) {
    unsigned code = x & 0x7FU;
    return tp_float((x & 0x80U) << 24 | (code == 0x7F ? 0x7FC00000 : tp_unpack(code, 3, 7)));
}

TP_INLINE tp_e4m3 tp_encode_e4m3(float x) {
    unsigned code = tp_pack(tp_bits(x) & 0x7FFFFFFF, 3, 7);
    return (tp_e4m3)((tp_bits(x) >> 24 & 0x80) | (code > 0x7F ? 0x7F : code));
}

/* ---- e5m2: the top byte of a float16 ---- */

TP_INLINE float tp_decode_e5m2(tp_e5m2 x) { return tp_decode_float16((tp_float16)(x << 8)); }

TP_INLINE tp_e5m2 tp_encode_e5m2(float x) {
    unsigned code = tp_pack(tp_bits(x) & 0x7FFFFFFF, 2, 15);
    return (tp_e5m2)((tp_bits(x) >> 24 & 0x80) | (x != x ? 0x7E : code > 0x7C ? 0x7C : code));
}

/* ---- HiFloat8: a prefix gives the widths of a sign-and-magnitude exponent and of the mantissa ---- */

TP_INLINE float tp_decode_hif8(tp_hif8 x) {
    int code = x & 0x7F;
    int exponent_width = code >= 0x60 ? 4 : code >= 0x40 ? 3 : code >= 0x20 ? 2 : code >= 0x10;
    int mantissa_width = code >= 0x60 ? 1 : code >= 0x40 ? 2 : 3;
    int lead = 1 << exponent_width >> 1, field = code >> mantissa_width;
    int distance = lead ? lead | (field & (lead - 1)) : 0;
    int exponent = code < 8 ? code - 23 : field & lead ? -distance : distance;
    int fraction = code < 8 ? 0 : (code & ((1 << mantissa_width) - 1)) << (23 - mantissa_width);
    unsigned magnitude = code == 0x6F ? 0x7F800000 : (unsigned)((exponent + 127) << 23 | fraction);
    return tp_float(code ? (x & 0x80U) << 24 | magnitude : x ? 0x7FC00000 : 0);
}

/* Nearest, ties away from zero. */
TP_INLINE tp_hif8 tp_encode_hif8(float x) {
    unsigned magnitude = tp_bits(x) & 0x7FFFFFFF;
    int exponent = (int)(magnitude >> 23) - 127, distance = exponent < 0 ? -exponent : exponent;
    unsigned rounded = magnitude + (distance < 4    ? 1U << 19
                                    : distance < 8  ? 1U << 20
                                    : distance < 16 ? 1U << 21
                                                    : 1U << 22);
    exponent = (int)(rounded >> 23) - 127;
    distance = exponent < 0 ? -exponent : exponent;
    int negative = exponent < 0, top = (int)(rounded >> 20 & 7);
    int code = distance >= 8   ? 0x60 | negative << 4 | (distance - 8) << 1 | top >> 2
               : distance >= 4 ? 0x40 | negative << 4 | (distance - 4) << 2 | top >> 1
               : distance >= 2 ? 0x20 | negative << 4 | (distance - 2) << 3 | top
               : distance      ? 0x10 | negative << 3 | top
                               : 0x08 | top;
    code = exponent > 15 ? 0x6F : exponent < -22 ? 1 : exponent < -15 ? exponent + 23 : code;
    return (tp_hif8)(x != x ? 0x80 : magnitude < 104U << 23 ? 0 : (int)(tp_bits(x) >> 24 & 0x80) | code);
}

#endif
