/* Rounding float32 values to narrow formats, for C11 and for CUDA. Comes after scalar.h.
 *
 * A "dither" in [0, 1] is the share of a step that is added to the magnitude before it is cut off: 0 rounds towards
 * zero, 1/2 to nearest with ties away, and a uniform number without bias. Every product here is exact, so contraction
 * to FMA changes no result. */
#ifndef TP_FORMATS_H
#define TP_FORMATS_H

/* ---- Range ---- */

/* `x` itself. Sets the sticky overflow status unless its magnitude is below `limit`. */
TP_INLINE float tp_watch_overflow(float x, float limit, tp_long *flags) {
#ifdef __CUDA_ARCH__
    if (!(fabsf(x) < limit)) *(int *)&flags[TP_AT_OVERFLOW] = 1; /* half the word takes one instruction less */
#else
    if (!(fabsf(x) < limit)) flags[TP_AT_OVERFLOW] = 1;
#endif
    return x;
}

TP_INLINE float tp_with_sign_of(float x, unsigned magnitude) {
    return tp_float((tp_bits(x) & 0x80000000U) | magnitude);
}

/* A magnitude above `largest` becomes `beyond`. */
TP_INLINE float tp_bound(float x, float largest, float beyond) {
    return fabsf(x) > largest ? tp_with_sign_of(x, tp_bits(beyond)) : x;
}

TP_INLINE float tp_saturate(float x, float largest) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
    asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(largest));
    return x;
#else
    return tp_bound(x, largest, largest);
#endif
}

/* The largest power of two that is at most |x|; 0 for a subnormal, and infinity for infinity and NaN. */
TP_INLINE float tp_binade(float x) { return tp_float(tp_bits(x) & 0x7F800000); }

/* 1 / x for a power of two from 2^-127 to 2^127, or NaN. */
TP_INLINE float tp_inverse_power(float x) {
    float inverse = tp_float(0x7F000000 - tp_bits(x));
    return x < 0x1p-126F ? 0x1p127F : x < 0x1p127F ? inverse : x == x ? 0x1p-127F : x;
}

/* The low or the high half of 32 random bits as a dither: they become the last bits of 128. */
TP_INLINE float tp_dither(unsigned bits, int high) {
    return tp_float(0x43000000 | (high ? bits >> 16 : bits & 0xFFFF)) - 128;
}

/* ---- HiF8 ---- */

/* HiF8 loses a bit each time the exponent's magnitude doubles, so its step is binade(x) * taper(x) / 16. The exponent
 * becomes a float by being placed in the mantissa of 2^23. */
TP_INLINE float tp_hif8_taper(float x) {
    float distance = fabsf(tp_float((tp_bits(tp_binade(x)) >> 23) + 0x4B000000) - (0x1p23F + 127));
    return tp_binade(distance > 2 ? distance : 2);
}

/* Nearest, ties away, saturating. Adding a number whose last place is the step makes the adder round, and a last bit
 * that is set turns its ties outwards. */
TP_INLINE float tp_hif8_nearest(float x) {
    x = tp_saturate(x, 32768);
    float steps = tp_binade(x) * tp_hif8_taper(x), carrier = (steps > 0x1p-18F ? steps : 0x1p-18F) * 0x1.8p19F;
    return (tp_float(tp_bits(x) | 1) + carrier) - carrier;
}

/* Overflow is left as a value above 32768, for tp_bound. */
TP_INLINE float tp_hif8_dithered(float x, float dither) {
    float size = fabsf(x), step = tp_hif8_taper(x) * 0x1p19F;
    unsigned kept = (tp_bits(size) + (unsigned)(int)(dither * step)) & -(unsigned)(int)step;
    float rounded = size >= 0x1p-22F ? tp_float(kept) : size >= (1 - dither) * 0x1p-22F ? 0x1p-22F : 0;
    return !(size < 65536) ? x : rounded == 0 ? 0 : tp_with_sign_of(x, tp_bits(rounded));
}

/* Ascend's hybrid mode: ties away near 1, and elsewhere a threshold made from the last bits of `source`, which is `x`
 * before any scaling and came from a type that lacks `missing` of float32's mantissa bits. */
TP_INLINE float tp_hif8_hybrid(float x, float source, int missing) {
    float size = fabsf(x);
    float threshold = missing ? 0.25F + 0.5F * (float)(int)(tp_bits(source) >> missing & 1)
                              : 0x1p-14F * (float)(int)(tp_bits(source) & 0x3FFF);
    return tp_hif8_dithered(x, size < 0x1p-23F ? 0 : ((size >= 0.125F) & (size < 16)) ? 0.5F : 1 - threshold);
}

/* ---- Floats with `mantissa` stored bits, subnormal below `normal`. Overflow is left for tp_bound. ---- */

TP_INLINE float tp_power_of_two(int exponent) { return tp_float((unsigned)(127 + exponent) << 23); }

/* Nearest, ties to even. */
TP_INLINE float tp_float_nearest(float x, int mantissa, float normal) {
    int dropped = 23 - mantissa;
    float size = fabsf(x), carrier = normal * tp_power_of_two(dropped);
    unsigned odd = (tp_bits(size) - tp_bits(normal) + (1U << 23)) >> dropped & 1;
    unsigned kept = (tp_bits(size) + (1U << (dropped - 1)) - 1 + odd) & -(1U << dropped);
    return x != x ? x : tp_with_sign_of(x, size < normal ? tp_bits((size + carrier) - carrier) : kept);
}

TP_INLINE float tp_float_dithered(float x, int mantissa, float normal, float dither) {
    int dropped = 23 - mantissa;
    float size = fabsf(x);
    unsigned kept = (tp_bits(size) + (unsigned)(int)(dither * tp_power_of_two(dropped))) & -(1U << dropped);
    if (normal == 0x1p-126F) return x != x ? x : tp_with_sign_of(x, kept); /* its subnormals are float32's */
    float steps = (size < normal ? size : 0) * tp_float(0x7F000000 - tp_bits(normal)) * tp_power_of_two(mantissa);
    float whole = (float)(int)steps;
    float subnormal = (steps - whole >= 1 - dither ? whole + 1 : whole) * tp_power_of_two(-mantissa) * normal;
    return x != x ? x : tp_with_sign_of(x, size < normal ? tp_bits(subnormal) : kept);
}

/* The same two in a third of the instructions, for magnitudes below 2^100 and 1 to 21 mantissa bits. Adding a number
 * whose last place is the step makes the adder round. */

TP_INLINE float tp_narrow_binade(float x, float normal) {
#ifdef __CUDA_ARCH__
    return fmaxf(tp_binade(x), normal);
#else
    return tp_binade(x) > normal ? tp_binade(x) : normal;
#endif
}

TP_INLINE float tp_narrow_nearest(float x, int mantissa, float normal) {
    float binade = tp_narrow_binade(x, normal), lift = 1.5F * tp_power_of_two(23 - mantissa);
#ifdef __CUDA_ARCH__
    return copysignf(fmaf(binade, -lift, fmaf(binade, lift, x)), x);
#else
    return copysignf((x + binade * lift) - binade * lift, x);
#endif
}

TP_INLINE float tp_narrow_dithered(float x, int mantissa, float normal, float dither) {
#ifdef __CUDA_ARCH__
    float step = tp_narrow_binade(x, normal) * tp_power_of_two(-mantissa);
    return copysignf(fmaf(step, -0x1p23F, __fmaf_rz(step, 0x1p23F, __fmaf_rz(dither, step, fabsf(x)))), x);
#else
    return tp_float_dithered(x, mantissa, normal, dither);
#endif
}

/* Between a finite value of such a format and its code. `sign` is the code's sign bit, or 0 if it has none. */

TP_INLINE int tp_float_code(float x, int mantissa, int bias, int sign) {
#ifdef __CUDA_ARCH__ /* a GPU multiplies subnormals at full speed, so one product moves the exponent of any value */
    if (bias > 0)
        return (int)(tp_bits(fabsf(x) * tp_power_of_two(bias - 127)) >> (23 - mantissa)) |
               (tp_bits(x) >> 31 ? sign : 0);
#endif
    return (int)tp_pack(tp_bits(x) & 0x7FFFFFFF, mantissa, bias) | (tp_bits(x) >> 31 ? sign : 0);
}

TP_INLINE float tp_float_value(int code, int mantissa, int bias, int sign) {
#ifdef __CUDA_ARCH__
    if (bias > 0 && sign)
        return tp_float((unsigned)(code & (sign - 1)) << (23 - mantissa) | (unsigned)(code & sign) << __clz(sign)) *
               tp_power_of_two(127 - bias);
#endif
    unsigned magnitude = (unsigned)(code & ~sign),
             moved = (magnitude << (23 - mantissa)) + ((unsigned)(127 - bias) << 23);
    float subnormal = tp_float(moved + (1U << 23)) - tp_power_of_two(1 - bias);
    return tp_float((magnitude >> mantissa ? moved : tp_bits(subnormal)) | (code & sign ? 0x80000000U : 0));
}

/* ---- FP8 codes: nearest, ties to even, saturating. Every NaN becomes 0x7F, as the instruction has it. ---- */

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890

TP_INLINE int tp_saturate_e4m3(float x) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
    return pair;
}

TP_INLINE int tp_saturate_e5m2(float x) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
    return pair;
}

#else

TP_INLINE int tp_saturate_e4m3(float x) { return x != x ? 0x7F : tp_encode_e4m3(tp_saturate(x, 448)); }
TP_INLINE int tp_saturate_e5m2(float x) { return x != x ? 0x7F : tp_encode_e5m2(tp_saturate(x, 57344)); }

#endif

#endif
