/* The pointwise ops, one row each. The evaluator, both code generators, the gradient, the Lua method and its help all
 * follow from the row. This file is included once per use, with OP defined as:
 *
 *   OP(name, arity, domain, result, traits, expression, gradients, help)
 *
 *   domain      what the op computes in. ANY: the promoted dtype. REAL: the same, but integers become float32.
 *               BITS: the same, but floats are refused.
 *   result      SAME as that, or a fixed dtype.
 *   traits      flags from ir/op.h.
 *   expression  C over the operands a, b, c, d of type T and the functions of kernels/scalar.h.
 *   gradients   a tp_formula per operand, separated by ';', over the operands, the result y and its gradient g.
 *               An empty or missing one means no gradient.
 *   help        NULL for an op with no Lua method. */

/* clang-format off */
OP(copy,         1, ANY,  SAME, 0,      a,                       "g",                       NULL)
OP(add,          2, ANY,  SAME, 0,      a + b,                   "g; g",                    "a + b")
OP(sub,          2, ANY,  SAME, SIGNED, a - b,                   "g; -g",                   "a - b")
OP(mul,          2, ANY,  SAME, 0,      (a) * (b),               "g * b; g * a",            "a * b")
OP(div,          2, REAL, SAME, 0,      tp_div(a, b),            "g / b; -g * (a / b) / b", "a / b, as floats")
OP(neg,          1, ANY,  SAME, SIGNED, -a,                      "-g",                      "-a")
OP(square,       1, ANY,  SAME, 0,      (a) * (a),               "g * (2 * a)",             "a * a")
OP(cube,         1, ANY,  SAME, 0,      (a) * (a) * (a),         "g * (3 * a * a)",         NULL)
OP(add_product,  4, ANY,  SAME, 0,      a + (d) * (b) * (c),     "g; g * d * c; g * d * b; g * b * c", NULL)
OP(add_quotient, 4, REAL, SAME, 0,      a + tp_div((d) * (b), c), "g; g * d / c; -g * d * (b / c) / c; g * b / c", NULL)
OP(reciprocal,   1, REAL, SAME, 0,      tp_div((T)1, a),         "-g * y * y",              "1 / a")
OP(abs,          1, ANY,  SAME, 0,      tp_abs(a),               "g * sign(a)",             "the absolute value")
OP(sign,         1, ANY,  SAME, STEPS,  (a > 0) - (a < 0),       "0 * g",                   "-1, 0 or 1; 0 for NaN")
OP(lerp,         3, REAL, SAME, 0,      tp_abs(c) < (T)0.5 ? a + c * (b - a) : b - (b - a) * (1 - c),
                                                                 "g * (1 - c); g * c; g * (b - a)", "a + c * (b - a)")
OP(copysign,     2, REAL, SAME, STEPS,  TP_IS_SINGLE ? (T)copysignf((float)a, (float)b) : (T)copysign(a, b),
                                                                 "g * sign(a) * sign(y)",   "the size of a with the sign of b")
OP(pow,          2, ANY,  SAME, COSTLY, tp_power(a, b),
                 "where(eq(b, 0), 0, g * b * pow(a, b - 1)); where(eq(a, 0) * ge(b, 0), 0, g * y * log(a))", "a to the power b")
OP(remainder,    2, ANY,  SAME, COSTLY | STEPS, TP_BY_KIND(tp_remainder, a, b),
                                                                 "g; -g * floor_divide(a, b)", "a % b, with the sign of b")
OP(floor_divide, 2, ANY,  SAME, COSTLY | STEPS, TP_BY_KIND(tp_floor_divide, a, b),
                                                                 "0 * g; 0 * g",            "a / b, rounded down")

OP(floor,        1, ANY,  SAME, STEPS,  tp_whole(floor, a),      "0 * g",                   "rounds down")
OP(ceil,         1, ANY,  SAME, STEPS,  tp_whole(ceil, a),       "0 * g",                   "rounds up")
OP(trunc,        1, ANY,  SAME, STEPS,  tp_whole(trunc, a),      "0 * g",                   "rounds towards zero")
OP(frac,         1, REAL, SAME, STEPS,  a - TP_MATH(trunc, a),   "g",                       "a - trunc(a)")
OP(round,        1, ANY,  SAME, STEPS,  tp_whole(rint, a),       "0 * g",                   "rounds to nearest, ties to even")

OP(sqrt,         1, REAL, SAME, COSTLY, TP_MATH(sqrt, a),        "g / (2 * y)",             "the square root")
OP(norm_sqrt,    1, REAL, SAME, COSTLY, TP_MATH(sqrt, a),        "where(eq(y, 0), 0, g / (2 * y))", NULL)
OP(rsqrt,        1, REAL, SAME, COSTLY, 1 / TP_MATH(sqrt, a),    "-0.5 * g * y * y * y",    "1 / sqrt(a)")
OP(exp,          1, REAL, SAME, COSTLY, tp_exp(a),               "g * y",                   "e to the power a")
OP(exp2,         1, REAL, SAME, COSTLY, TP_MATH(exp2, a),        "g * y * 0.6931471805599453", "2 to the power a")
OP(expm1,        1, REAL, SAME, COSTLY, TP_MATH(expm1, a),       "g * exp(a)",              "exp(a) - 1, accurate near 0")
OP(log,          1, REAL, SAME, COSTLY, tp_log(a),               "g / a",                   "the natural logarithm")
OP(log2,         1, REAL, SAME, COSTLY, TP_MATH(log2, a),        "g / (a * 0.6931471805599453)", "the logarithm to base 2")
OP(log10,        1, REAL, SAME, COSTLY, TP_MATH(log10, a),       "g / (a * 2.302585092994046)", "the logarithm to base 10")
OP(log1p,        1, REAL, SAME, COSTLY, TP_MATH(log1p, a),       "g / (1 + a)",             "log(1 + a), accurate near 0")
OP(sin,          1, REAL, SAME, COSTLY, TP_MATH(sin, a),         "g * cos(a)",              "the sine")
OP(cos,          1, REAL, SAME, COSTLY, TP_MATH(cos, a),         "-g * sin(a)",             "the cosine")
OP(tan,          1, REAL, SAME, COSTLY, TP_MATH(tan, a),         "g * (1 + y * y)",         "the tangent")
OP(asin,         1, REAL, SAME, COSTLY, TP_MATH(asin, a),        "g * rsqrt(1 - a * a)",    "the inverse sine")
OP(acos,         1, REAL, SAME, COSTLY, TP_MATH(acos, a),        "-g * rsqrt(1 - a * a)",   "the inverse cosine")
OP(atan,         1, REAL, SAME, COSTLY, TP_MATH(atan, a),        "g / (1 + a * a)",         "the inverse tangent")
OP(atan2,        2, REAL, SAME, COSTLY, TP_IS_SINGLE ? (T)atan2f((float)a, (float)b) : (T)atan2(a, b),
                 "where(eq(a * a + b * b, 0), 0, g * b / (a * a + b * b)); "
                 "where(eq(a * a + b * b, 0), 0, -g * a / (a * a + b * b))", "the angle of the point (b, a)")
OP(sinh,         1, REAL, SAME, COSTLY, TP_MATH(sinh, a),        "g * cosh(a)",             "the hyperbolic sine")
OP(cosh,         1, REAL, SAME, COSTLY, TP_MATH(cosh, a),        "g * sinh(a)",             "the hyperbolic cosine")
OP(tanh,         1, REAL, SAME, COSTLY, tp_tanh(a),              "g * (1 - y * y)",         "the hyperbolic tangent")
OP(asinh,        1, REAL, SAME, COSTLY, TP_MATH(asinh, a),       "g * rsqrt(a * a + 1)",    "the inverse hyperbolic sine")
OP(acosh,        1, REAL, SAME, COSTLY, TP_MATH(acosh, a),       "g * rsqrt(a * a - 1)",    "the inverse hyperbolic cosine")
OP(atanh,        1, REAL, SAME, COSTLY, TP_MATH(atanh, a),       "g / (1 - a * a)",         "the inverse hyperbolic tangent")
OP(logaddexp,    2, REAL, SAME, COSTLY, a == b ? a + (T)0.6931471805599453 : tp_maximum(a, b) + TP_MATH(log1p, tp_exp(-TP_MATH(fabs, a - b))),
                                        "g * sigmoid(a - b); g * sigmoid(b - a)",           "log(exp(a) + exp(b)), without overflow")
OP(erfc,         1, REAL, SAME, COSTLY, TP_MATH(erfc, a),        "-g * 1.1283791670955126 * exp(-a * a)", "1 - erf(a), accurate for large a")
OP(erf,          1, REAL, SAME, COSTLY, TP_MATH(erf, a),         "g * 1.1283791670955126 * exp(-a * a)", "the error function")

OP(relu,         1, ANY,  SAME, 0,      tp_maximum(a, (T)0),     "where(le(y, 0), 0, g)",   "max(a, 0)")
OP(sigmoid,      1, REAL, SAME, COSTLY, tp_sigmoid(a),           "g * y * (1 - y)",         "1 / (1 + exp(-a))")
OP(silu,         1, REAL, SAME, COSTLY, tp_shrink(a, 1 + tp_exp(-a)), "g * sigmoid(a) * (1 + a * (1 - sigmoid(a)))", "a * sigmoid(a)")
OP(gelu_erf,     1, REAL, SAME, COSTLY, tp_normal_cdf(a) * a,    "g * gelu_erf_slope(a)",   NULL)
OP(gelu_erf_slope, 1, REAL, SAME, COSTLY, tp_normal_cdf(a) + a * (T)0.3989422804014327 * tp_exp((T)-0.5 * a * a),
                 "g * 0.3989422804014327 * exp(-0.5 * a * a) * (2 - a * a)", NULL)
OP(gelu_tanh,    1, REAL, SAME, COSTLY, (T)0.5 * a * (1 + tp_gelu_gate(a)), "g * gelu_tanh_slope(a, gelu_gate(a))", NULL)
OP(gelu_gate,    1, REAL, SAME, COSTLY, tp_gelu_gate(a),
                 "g * (1 - y * y) * 0.7978845608028654 * (1 + 0.134145 * a * a)", NULL)
OP(gelu_tanh_slope, 2, REAL, SAME, 0,   tp_gelu_slope(a, b),
                 "g * 0.3989422804014327 * (1 - b * b) * (1 + 0.402435 * a * a); "
                 "g * (0.5 - 0.7978845608028654 * a * b * (1 + 0.134145 * a * a))", NULL)

OP(maximum,      2, ANY,  SAME, STEPS,  tp_maximum(a, b),
                 "where(lt(a, b), 0, where(eq(a, b), g / 2, g)); where(gt(a, b), 0, where(eq(a, b), g / 2, g))", "the larger; NaN wins")
OP(minimum,      2, ANY,  SAME, STEPS,  tp_minimum(a, b),
                 "where(gt(a, b), 0, where(eq(a, b), g / 2, g)); where(lt(a, b), 0, where(eq(a, b), g / 2, g))", "the smaller; NaN wins")
OP(clamp_min,    2, ANY,  SAME, STEPS,  tp_maximum(a, b),        "where(ge(a, b), g, 0); where(lt(a, b), g, 0)", "a, raised to at least b")
OP(clamp_max,    2, ANY,  SAME, STEPS,  tp_minimum(a, b),        "where(le(a, b), g, 0); where(gt(a, b), g, 0)", "a, lowered to at most b")
OP(clamp_between, 3, ANY, SAME, STEPS,  tp_minimum(tp_maximum(a, b), c),
                 "where(ge(a, b) * le(a, c), g, 0); where(lt(a, b) * le(b, c), g, 0); where(gt(a, c) + lt(c, b), g, 0)", NULL)
OP(where,        3, ANY,  SAME, SELECTS, a != 0 ? b : c,         "; where(a, g, 0); where(a, 0, g)", "b where a holds, else c")

OP(eq,           2, ANY,  BOOL, STEPS,  a == b,                  "", "a == b, by element")
OP(ne,           2, ANY,  BOOL, STEPS,  a != b,                  "", "a ~= b, by element")
OP(lt,           2, ANY,  BOOL, STEPS,  a < b,                   "", "a < b, by element")
OP(le,           2, ANY,  BOOL, STEPS,  a <= b,                  "", "a <= b, by element")
OP(gt,           2, ANY,  BOOL, STEPS,  a > b,                   "", "a > b, by element")
OP(ge,           2, ANY,  BOOL, STEPS,  a >= b,                  "", "a >= b, by element")
OP(isnan,        1, REAL, BOOL, STEPS,  a != a,                  "", "whether a is NaN")
OP(isinf,        1, REAL, BOOL, STEPS,  tp_abs(a) == TP_INFINITY, "", "whether a is infinite")
OP(isfinite,     1, REAL, BOOL, STEPS,  tp_abs(a) < TP_INFINITY, "", "whether a is neither NaN nor infinite")
OP(logical_not,  1, ANY,  BOOL, STEPS,  a == 0,                  "", "whether a is zero")
OP(logical_and,  2, ANY,  BOOL, STEPS,  (a != 0) & (b != 0),     "", "whether both are non-zero")
OP(logical_or,   2, ANY,  BOOL, STEPS,  (a != 0) | (b != 0),     "", "whether either is non-zero")
OP(logical_xor,  2, ANY,  BOOL, STEPS,  (a != 0) ^ (b != 0),     "", "whether exactly one is non-zero")

OP(bitwise_and,  2, BITS, SAME, 0,      (a) & (b),               "", "the bits set in both")
OP(bitwise_or,   2, BITS, SAME, 0,      a | b,                   "", "the bits set in either")
OP(bitwise_xor,  2, BITS, SAME, 0,      a ^ b,                   "", "the bits set in exactly one")
OP(bitwise_left_shift,  2, BITS, SAME, 0, (tp_ulong)b < 64 ? (tp_long)((tp_ulong)a << b) : 0, "", "a shifted left by b bits")
OP(bitwise_right_shift, 2, BITS, SAME, 0, (tp_long)a >> ((tp_ulong)b < 64 ? b : 63),          "", "a shifted right by b bits")

/* a and b are the stream's seed and offset, c the element's index. */
OP(random_bits,  3, BITS, INT64,   RANDOM, tp_philox(a, b, c, 0),                                "", NULL)
OP(random_unit,  3, BITS, FLOAT32, RANDOM, (float)(int)(tp_philox(a, b, c, 0) >> 8) * 0x1p-24F,  "", NULL)
OP(random_dither, 3, BITS, FLOAT32, RANDOM, tp_dither(tp_philox(a, b, c, 1), (int)c & 1),       "", NULL)
OP(check_index,  2, BITS, INT64,   RAISES_BAD_INDEX, tp_checked_index(a, b, flags),              "", NULL)
/* Whether a is 0. If not, it raises the fault b with a as its detail. */
OP(check_status, 2, BITS, BOOL,    RAISES_BAD_INDEX, a ? tp_raise(a, b, flags) : 1,              "", NULL)

#include "ir/format_ops.h"
/* clang-format on */
