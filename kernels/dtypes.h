/* How each dtype is stored, for C11 and for CUDA through NVRTC. Includes nothing.
 *
 * For a dtype NAME: tp_NAME is what memory holds, tp_decode_NAME widens it to the type that kernels compute in (int,
 * tp_long, float or double), and tp_encode_NAME rounds to it. The portable code is free of branches so that CPU loops
 * vectorise; an instruction replaces it only where both give the same bits. */
#ifndef TP_DTYPES_H
#define TP_DTYPES_H

#ifdef __CUDACC__
#define TP_INLINE static __device__ __forceinline__
#else
#define TP_INLINE static inline __attribute__((always_inline, unused))
#endif

typedef long long tp_long;
typedef unsigned long long tp_ulong;
typedef unsigned char tp_bool, tp_uint8, tp_e4m3, tp_e5m2, tp_hif8;
typedef signed char tp_int8;
typedef unsigned short tp_float16, tp_bfloat16;
typedef int tp_int32;
typedef tp_long tp_int64;
typedef float tp_float32;
typedef double tp_float64;

typedef union {
    float real;
    unsigned bits;
} tp_word32;
typedef union {
    double real;
    tp_long bits;
} tp_word64;

TP_INLINE unsigned tp_bits(float x) {
    tp_word32 word;
    word.real = x;
    return word.bits;
}
TP_INLINE float tp_float(unsigned bits) {
    tp_word32 word;
    word.bits = bits;
    return word.real;
}
TP_INLINE double tp_double(tp_long bits) {
    tp_word64 word;
    word.bits = bits;
    return word.real;
}

#define TP_INFINITY tp_float(0x7F800000U)
#define TP_NAN tp_float(0x7FC00000U)

/* ---- Conversions between the types that kernels compute in ---- */

/* Truncates, saturates, and takes NaN to 0, as the GPU does. C leaves these cases undefined. */
TP_INLINE tp_long tp_truncate(double x) {
    return x != x ? 0 : x >= 0x1p63 ? 0x7FFFFFFFFFFFFFFFLL : x <= -0x1p63 ? -0x7FFFFFFFFFFFFFFFLL - 1 : (tp_long)x;
}

/* Rounds to odd, so that rounding the result to a narrower float gives what one rounding of `x` would. */
TP_INLINE float tp_narrow(double x) {
    float nearest = (float)x;
    unsigned away = x < 0 ? nearest < x : nearest > x;
    return nearest == x || x != x ? nearest : tp_float((tp_bits(nearest) - away) | 1U);
}

/* ---- Types that need no conversion ---- */

TP_INLINE int tp_decode_bool(tp_bool x) { return x != 0; }
TP_INLINE int tp_decode_uint8(tp_uint8 x) { return x; }
TP_INLINE int tp_decode_int8(tp_int8 x) { return x; }
TP_INLINE int tp_decode_int32(tp_int32 x) { return x; }
TP_INLINE tp_long tp_decode_int64(tp_int64 x) { return x; }
TP_INLINE float tp_decode_float32(tp_float32 x) { return x; }
TP_INLINE double tp_decode_float64(tp_float64 x) { return x; }
TP_INLINE tp_bool tp_encode_bool(int x) { return x != 0; }
TP_INLINE tp_uint8 tp_encode_uint8(int x) { return (tp_uint8)x; }
TP_INLINE tp_int8 tp_encode_int8(int x) { return (tp_int8)x; }
TP_INLINE tp_int32 tp_encode_int32(int x) { return x; }
TP_INLINE tp_int64 tp_encode_int64(tp_long x) { return x; }
TP_INLINE tp_float32 tp_encode_float32(float x) { return x; }
TP_INLINE tp_float64 tp_encode_float64(double x) { return x; }

/* ---- IEEE-like floats with `mantissa` stored bits and an exponent `bias`, without their sign ---- */

/* The nearest code, ties to even. Past the format's range the code just keeps growing. */
TP_INLINE unsigned tp_pack(unsigned magnitude, int mantissa, int bias) {
    int dropped = 23 - mantissa;
    /* Adding a power of two whose last place is the subnormal step makes the adder round. */
    unsigned carrier = (unsigned)(128 - bias + dropped) << 23;
    unsigned subnormal = tp_bits(tp_float(magnitude) + tp_float(carrier)) - carrier;
    unsigned half = (1U << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
    unsigned normal = (magnitude - ((unsigned)(127 - bias) << 23) + half) >> dropped;
    return magnitude < (unsigned)(128 - bias) << 23 ? subnormal : normal;
}

TP_INLINE unsigned tp_unpack(unsigned code, int mantissa, int bias) {
    unsigned subnormal = tp_bits((float)(int)code * tp_float((unsigned)(128 - bias - mantissa) << 23));
    return code >> mantissa ? (code << (23 - mantissa)) + ((unsigned)(127 - bias) << 23) : subnormal;
}

/* ---- 16 bits ---- */

TP_INLINE float tp_decode_bfloat16(tp_bfloat16 x) { return tp_float((unsigned)x << 16); }

/* The GPU's paired conversion is four times as fast as its single one, and with a zero it leaves a float32. */
TP_INLINE float tp_round_bfloat16(float x) {
    unsigned bits = tp_bits(x);
#ifdef __CUDA_ARCH__
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.0F));
    return tp_float(bits);
#else
    return tp_float((x != x ? 0x7FFF0000 : bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
#endif
}

TP_INLINE tp_bfloat16 tp_encode_bfloat16(float x) { return (tp_bfloat16)(tp_bits(tp_round_bfloat16(x)) >> 16); }

TP_INLINE float tp_decode_float16(tp_float16 x) {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x));
    return value;
#else
    unsigned code = x & 0x7FFFU, sign = (x & 0x8000U) << 16;
    return tp_float(code > 0x7C00 ? 0x7FFFFFFF : sign | (code == 0x7C00 ? 0x7F800000 : tp_unpack(code, 10, 15)));
#endif
}

TP_INLINE tp_float16 tp_encode_float16(float x) {
#ifdef __CUDA_ARCH__
    tp_float16 code;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(x));
    return code;
#else
    unsigned code = tp_pack(tp_bits(x) & 0x7FFFFFFF, 10, 15);
    return (tp_float16)(x != x ? 0x7FFF : (tp_bits(x) >> 16 & 0x8000) | (code > 0x7C00 ? 0x7C00 : code));
#endif
}

#endif
