/* The functions that the op table's expressions call, for C11 and for CUDA. Comes after dtypes.h and, in C, math.h.
 *
 * TP_APPROXIMATE, when a kernel defines it, selects the GPU's approximate instructions. On the CPU, float32 exp, log
 * and tanh are written out without branches: they vectorise, and every lane gives the evaluator's bits. */
#ifndef TP_SCALAR_H
#define TP_SCALAR_H

/* The macros expect T to be the type that the op computes in. TP_MATH(sin, x) is sinf or sin accordingly. */
#define TP_MATH(name, x) (TP_IS_SINGLE ? (T)name##f((float)(x)) : (T)name((double)(x)))
#define TP_IS_REAL ((T)0.5 != 0)
#define TP_IS_SINGLE (sizeof(T) == sizeof(float))

/* Kahan's summation of high + low: moves `low` into `high`, and leaves in `low` what that addition rounded off. Once
 * the sum is infinite or NaN, nothing is left. */
#define TP_CARRY(type, high, low)                                                                                      \
    do {                                                                                                               \
        const type sum_ = (high) + (low), rest_ = (low) - (sum_ - (high));                                             \
        (high) = sum_;                                                                                                 \
        (low) = rest_ - rest_ == 0 ? rest_ : 0;                                                                        \
    } while (0)

/* ---- exp, log, tanh ---- */

#if defined(__CUDA_ARCH__) && defined(TP_APPROXIMATE)

TP_INLINE float tp_expf(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504F));
    return x;
}
TP_INLINE float tp_logf(float x) { return logf(x); }
TP_INLINE float tp_tanhf(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}
TP_INLINE float tp_divide(float a, float b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

/* a / b for a b of at least 1, which need not be scaled into range. Past 2^126 it counts as infinite. */
TP_INLINE float tp_shrinkf(float a, float b) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
    return a * b;
}

/* In a function that starts with TP_EXACTLY, these hide the approximate ones. */
namespace exact {
TP_INLINE float tp_expf(float x) { return expf(x); }
TP_INLINE float tp_tanhf(float x) { return tanhf(x); }
TP_INLINE float tp_divide(float a, float b) { return a / b; }
TP_INLINE float tp_shrinkf(float a, float b) { return a / b; }
} // namespace exact
#define TP_EXACTLY using exact::tp_expf, exact::tp_tanhf, exact::tp_divide, exact::tp_shrinkf;

#elif defined(__CUDACC__)

TP_INLINE float tp_expf(float x) { return expf(x); }
TP_INLINE float tp_logf(float x) { return logf(x); }
TP_INLINE float tp_tanhf(float x) { return tanhf(x); }
TP_INLINE float tp_divide(float a, float b) { return a / b; }

#else

/* x = n ln 2 + r with |r| <= ln 2 / 2, then Taylor's series. 2^n is applied in two halves to reach the subnormals.
 * What rounds to zero, such as a masked score, is not computed: a product that underflows is very slow on Intel. */
TP_INLINE float tp_expf(float x) {
    float bounded = x < -104.0F ? 0 : x > 89.0F ? 89.0F : x;
    float shifted = bounded * 1.44269504F + 0x1.8p23F, n = shifted - 0x1.8p23F;
    float r = (bounded - n * 0x1.62e4p-1F) - n * 0x1.7f7d1cp-20F;
    float tail = 1.0F / 2 + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)))));
    int power = (int)(tp_bits(shifted) - 0x4B400000U), half = power >> 1;
    float value = (1 + (r + r * r * tail)) * tp_float((unsigned)(half + 127) << 23) *
                  tp_float((unsigned)(power - half + 127) << 23);
    return x < -104.0F ? 0 : value;
}

/* x = 2^n (1 + f) with 1 + f in [sqrt(1/2), sqrt 2), then the series of 2 atanh(f / (2 + f)). */
TP_INLINE float tp_logf(float x) {
    int tiny = x < 0x1p-126F;
    unsigned bits = tp_bits(tiny ? x * 0x1p24F : x) - 0x3F3504F3U;
    float n = (float)(((int)bits >> 23) - (tiny ? 24 : 0)), f = tp_float((bits & 0x7FFFFF) + 0x3F3504F3U) - 1;
    float s = f / (2 + f), z = s * s, series = z * (2.0F / 3 + z * (2.0F / 5 + z * (2.0F / 7 + z * (2.0F / 9))));
    float value = n * 0x1.62e4p-1F + (f + (n * 0x1.7f7d1cp-20F - s * (f - series)));
    return x == 0 ? -TP_INFINITY : x < 0 ? TP_NAN : x < TP_INFINITY ? value : x;
}

/* Near zero, Lambert's continued fraction, where the exponential form would cancel. */
TP_INLINE float tp_tanhf(float x) {
    float size = fabsf(x), z = x * x;
    float above = size < 0.75F ? size * z * (315 + 14 * z) : 2;
    float below = size < 0.75F ? 945 + z * (420 + 15 * z) : tp_expf(2 * size) + 1;
    return copysignf((size < 0.75F ? size : 1) - above / below, x);
}

TP_INLINE float tp_divide(float a, float b) { return a / b; }

#endif

#ifndef TP_EXACTLY
#define TP_EXACTLY
#define tp_shrinkf tp_divide
#endif

#define tp_exp(x) (TP_IS_SINGLE ? (T)tp_expf((float)(x)) : (T)exp((double)(x)))
#define tp_log(x) (TP_IS_SINGLE ? (T)tp_logf((float)(x)) : (T)log((double)(x)))
#define tp_tanh(x) (TP_IS_SINGLE ? (T)tp_tanhf((float)(x)) : (T)tanh((double)(x)))
#define tp_div(a, b) (TP_IS_SINGLE ? (T)tp_divide((float)(a), (float)(b)) : (T)((a) / (b)))
#define tp_shrink(a, b) (TP_IS_SINGLE ? (T)tp_shrinkf((float)(a), (float)(b)) : (T)((a) / (b)))
#define tp_sigmoid(x) tp_shrink((T)1, (T)1 + tp_exp(-(x)))

/* ---- Maxima that propagate NaN ---- */

#ifdef __CUDA_ARCH__
TP_INLINE float tp_maxf(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
TP_INLINE float tp_minf(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#else
TP_INLINE float tp_maxf(float a, float b) { return ((a > b) | (a != a)) ? a : b; }
TP_INLINE float tp_minf(float a, float b) { return ((a < b) | (a != a)) ? a : b; }
#endif

#define tp_maximum(a, b)                                                                                               \
    (TP_IS_REAL && TP_IS_SINGLE ? (T)tp_maxf((float)(a), (float)(b)) : (a) > (b) || (a) != (a) ? (a) : (b))
#define tp_minimum(a, b)                                                                                               \
    (TP_IS_REAL && TP_IS_SINGLE ? (T)tp_minf((float)(a), (float)(b)) : (a) < (b) || (a) != (a) ? (a) : (b))

/* ---- Division that floors, and powers. Integer division by zero gives 0, since a kernel must not trap. ---- */

TP_INLINE tp_long tp_remainder_l(tp_long a, tp_long b) {
    tp_long rest = b == 0 || b == -1 ? 0 : a % b;
    return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}
TP_INLINE tp_long tp_floor_divide_l(tp_long a, tp_long b) {
    if (b == 0 || b == -1) return b ? (tp_long)(0 - (tp_ulong)a) : 0;
    return a / b - (a % b && (a < 0) != (b < 0));
}
TP_INLINE double tp_remainder_d(double a, double b) {
    double rest = fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
TP_INLINE double tp_floor_divide_d(double a, double b) {
    double rest = fmod(a, b), quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    return b == 0 ? a / b : quotient == 0 ? copysign(0.0, a / b) : rint(quotient);
}
TP_INLINE tp_long tp_power_l(tp_long base, tp_long exponent) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    tp_ulong result = 1, square = (tp_ulong)base;
    for (; exponent; exponent >>= 1, square *= square) result *= exponent & 1 ? square : 1;
    return (tp_long)result;
}

#define TP_BY_KIND(name, a, b)                                                                                         \
    (TP_IS_REAL ? (T)name##_d((double)(a), (double)(b)) : (T)name##_l((tp_long)(a), (tp_long)(b)))
#define tp_power(a, b)                                                                                                 \
    (!TP_IS_REAL    ? (T)tp_power_l((tp_long)(a), (tp_long)(b))                                                        \
     : TP_IS_SINGLE ? (T)powf((float)(a), (float)(b))                                                                  \
                    : (T)pow((double)(a), (double)(b)))
/* A libm function that leaves integers alone. */
#define tp_whole(name, x) (TP_IS_REAL ? TP_MATH(name, x) : (x))
#define tp_abs(x) (TP_IS_REAL ? tp_whole(fabs, x) : (x) < 0 ? -(x) : (x))

/* ---- GELU ---- */

#define tp_normal_cdf(x) ((T)0.5 * TP_MATH(erfc, (x) * (T)-0.7071067811865476))
#define tp_gelu_gate(x) tp_tanh((x) * ((T)0.7978845608028654 + (T)0.035677408136300125 * (x) * (x)))
/* The slope of x (1 + t) / 2, where t is tp_gelu_gate(x). */
#define tp_gelu_slope(x, t)                                                                                            \
    (((T)0.5 + (T)0.5 * (t)) * (1 + (x) * (1 - (t)) * ((T)0.7978845608028654 + (T)0.10703222440890037 * (x) * (x))))

/* ---- Random bits: Philox 4x32-10 (Salmon et al., 2011). Four neighbouring elements share one block. ---- */

TP_INLINE tp_ulong tp_wide_product(unsigned a, unsigned b) {
#ifdef __CUDA_ARCH__ /* the plain product leaves an addition of 0 behind, and assembly is not shared across a branch   \
                      */
    return (tp_ulong)__umulhi(a, b) << 32 | a * b;
#else
    return (tp_ulong)a * b;
#endif
}

#define TP_PHILOX_ROUND(round)                                                                                         \
    {                                                                                                                  \
        tp_ulong first = tp_wide_product(c0, 0xD2511F53U), second = tp_wide_product(c2, 0xCD9E8D57U);                  \
        c0 = (unsigned)(second >> 32) ^ c1 ^ ((unsigned)seed + (round)*0x9E3779B9U);                                   \
        c2 = (unsigned)(first >> 32) ^ c3 ^ ((unsigned)((tp_ulong)seed >> 32) + (round)*0xBB67AE85U);                  \
        c1 = (unsigned)second;                                                                                         \
        c3 = (unsigned)first;                                                                                          \
    }

/* The word of element `index`, where 2^`shared` neighbours have one word between them. */
TP_INLINE unsigned tp_philox(tp_long seed, tp_long offset, tp_long index, int shared) {
    unsigned c0 = (unsigned)((tp_ulong)index >> (2 + shared)), c1 = (unsigned)((tp_ulong)index >> (34 + shared));
    unsigned c2 = (unsigned)offset, c3 = (unsigned)((tp_ulong)offset >> 32);
    /* clang-format off */
    TP_PHILOX_ROUND(0U) TP_PHILOX_ROUND(1U) TP_PHILOX_ROUND(2U) TP_PHILOX_ROUND(3U) TP_PHILOX_ROUND(4U)
    TP_PHILOX_ROUND(5U) TP_PHILOX_ROUND(6U) TP_PHILOX_ROUND(7U) TP_PHILOX_ROUND(8U) TP_PHILOX_ROUND(9U)
    unsigned word = (unsigned)index >> shared;
    /* clang-format on */
    return word & 2 ? (word & 1 ? c3 : c2) : (word & 1 ? c1 : c0);
}

/* ---- The device's sticky flags. Racing writers are harmless: any one of them leaves a true report. ---- */

enum { TP_AT_BAD_INDEX, TP_AT_OVERFLOW, TP_AT_INDEX_VALUE, TP_AT_INDEX_LIMIT, TP_FLAG_WORDS };

/* A negative limit is one of the faults of runtime/device.h, which share the flag of a bad index. */
TP_INLINE tp_long tp_raise(tp_long value, tp_long limit, tp_long *flags) {
    flags[TP_AT_INDEX_VALUE] = value;
    flags[TP_AT_INDEX_LIMIT] = limit;
    flags[TP_AT_BAD_INDEX] = 1;
    return 0;
}

TP_INLINE tp_long tp_checked_index(tp_long index, tp_long limit, tp_long *flags) {
    return (tp_ulong)index < (tp_ulong)limit ? index : tp_raise(index, limit, flags);
}

#endif
