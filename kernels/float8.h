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

#ifdef __CUDACC__
#define TP_FOLDABLE static __device__ constexpr
#else
#define TP_FOLDABLE TP_INLINE
#endif

/* From a code to the bits of its float32. */
TP_FOLDABLE unsigned tp_hif8_to_bits(int x) {
    int code = x & 0x7F;
    int exponent_width = code >= 0x60 ? 4 : code >= 0x40 ? 3 : code >= 0x20 ? 2 : code >= 0x10;
    int mantissa_width = code >= 0x60 ? 1 : code >= 0x40 ? 2 : 3;
    int lead = 1 << exponent_width >> 1, field = code >> mantissa_width;
    int distance = lead ? lead | (field & (lead - 1)) : 0;
    int exponent = code < 8 ? code - 23 : field & lead ? -distance : distance;
    int fraction = code < 8 ? 0 : (code & ((1 << mantissa_width) - 1)) << (23 - mantissa_width);
    unsigned magnitude = code == 0x6F ? 0x7F800000 : (unsigned)((exponent + 127) << 23 | fraction);
    return code ? (x & 0x80U) << 24 | magnitude : x ? 0x7FC00000 : 0;
}

/* From the bits of a number to the nearest code, ties away from zero. Only the top 13 bits matter. */
TP_FOLDABLE int tp_hif8_from_bits(unsigned bits) {
    unsigned magnitude = bits & 0x7FFFFFFF;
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
    return magnitude < 104U << 23 ? 0 : (int)(bits >> 24 & 0x80) | code;
}

#ifdef __CUDACC__

/* That arithmetic holds a GPU to a third of its bandwidth, so there the compiler works it into tables, which stay in
 * the first-level cache. As templates, they cost only the kernels that use them. */
template <int> struct tp_hif8_values {
    tp_bfloat16 at[256];
    __device__ constexpr tp_hif8_values() : at() {
        for (int code = 0; code < 256; code++) at[code] = (tp_bfloat16)(tp_hif8_to_bits(code) >> 16);
    }
};

/* By the top 13 bits of a float32: its code or, as 16 bits, that code's value. Zero below 2^-23, and infinity from
 * 2^16. A NaN whose top bits are those of infinity must first be made quiet. */
template <typename Entry> struct tp_hif8_roundings {
    Entry at[2 << 12];
    __device__ constexpr tp_hif8_roundings() : at() {
        for (unsigned top = 104 << 4; top < 1 << 12; top++) {
            int code = top < 143 << 4 ? tp_hif8_from_bits(top << 19) : top <= 255 << 4 ? 0x6F : 0x80;
            bool value = sizeof(Entry) == 2;
            at[top] = (Entry)(value ? tp_hif8_to_bits(code) >> 16 : code);
            at[top | 1 << 12] = (Entry)(code == 0x80 ? at[top] : at[top] | (value ? 0x8000 : 0x80));
        }
    }
};

template <typename Table> __device__ constexpr Table tp_tabulated{};

/* Adding zero quiets a NaN, and HiF8 has one zero. */
TP_INLINE unsigned tp_hif8_place(float x) { return tp_bits(__fadd_rn(x, 0)) >> 19; }

template <int N = 0> TP_INLINE float tp_decode_hif8(tp_hif8 x) {
    return tp_decode_bfloat16(tp_tabulated<tp_hif8_values<N>>.at[x]);
}

template <typename Entry = tp_hif8> TP_INLINE tp_hif8 tp_encode_hif8(float x) {
    return tp_tabulated<tp_hif8_roundings<Entry>>.at[tp_hif8_place(x)];
}

template <typename Entry = tp_bfloat16> TP_INLINE float tp_round_hif8(float x) {
    return tp_decode_bfloat16(tp_tabulated<tp_hif8_roundings<Entry>>.at[tp_hif8_place(x)]);
}

#else

TP_INLINE float tp_decode_hif8(tp_hif8 x) { return tp_float(tp_hif8_to_bits(x)); }
TP_INLINE tp_hif8 tp_encode_hif8(float x) { return (tp_hif8)(x != x ? 0x80 : tp_hif8_from_bits(tp_bits(x))); }
TP_INLINE float tp_round_hif8(float x) { return tp_decode_hif8(tp_encode_hif8(x)); }

#endif

#endif
