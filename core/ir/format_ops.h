/* The rows of the op table that round to number formats. ir/op_table.h includes this file and explains the columns;
 * kernels/formats.h has the functions. All of them work in float32. */

/* clang-format off */
OP(as_float32,      1, REAL, FLOAT32, STEPS, a,                                                              "", NULL)
OP(watch_overflow,  2, REAL, SAME,  STEPS | RAISES_OVERFLOW, tp_watch_overflow((float)a, (float)b, flags),   "", NULL)
OP(bound,           3, REAL, SAME,  STEPS, tp_bound((float)a, (float)b, (float)c),                           "", NULL)
OP(saturate,        2, REAL, SAME,  STEPS, tp_saturate((float)a, (float)b),                                  "", NULL)
OP(binade,          1, REAL, SAME,  STEPS, tp_binade((float)a),                                              "", NULL)
OP(inverse_power,   1, REAL, SAME,  STEPS, tp_inverse_power((float)a),                                       "", NULL)
OP(after,           2, ANY,  SAME,  0,     ((void)b, a),                                                     "g", NULL)
OP(abnormality,     1, REAL, INT32, STEPS, (a != a) + !(tp_abs(a) < TP_INFINITY),                            "", NULL)

OP(hif8_nearest,    1, REAL, SAME,  STEPS, tp_hif8_nearest((float)a),                                        "", NULL)
OP(hif8_dithered,   2, REAL, SAME,  STEPS, tp_hif8_dithered((float)a, (float)b),                             "", NULL)
OP(hif8_hybrid,     3, REAL, SAME,  STEPS, tp_hif8_hybrid((float)a, (float)b, (int)c),                       "", NULL)

OP(float_nearest,   3, REAL, SAME,  STEPS, tp_float_nearest((float)a, (int)b, (float)c),                     "", NULL)
OP(float_dithered,  4, REAL, SAME,  STEPS, tp_float_dithered((float)a, (int)b, (float)c, (float)d),          "", NULL)
OP(narrow_nearest,  3, REAL, SAME,  STEPS, tp_narrow_nearest((float)a, (int)b, (float)c),                    "", NULL)
OP(narrow_dithered, 4, REAL, SAME,  STEPS, tp_narrow_dithered((float)a, (int)b, (float)c, (float)d),         "", NULL)
OP(float_code,      4, REAL, INT32, STEPS, tp_float_code((float)a, (int)b, (int)c, (int)d),                  "", NULL)
OP(float_value,     4, BITS, FLOAT32, 0,   tp_float_value((int)a, (int)b, (int)c, (int)d),                   "", NULL)
OP(saturate_e4m3,   1, REAL, UINT8, STEPS, tp_saturate_e4m3((float)a),                                       "", NULL)
OP(saturate_e5m2,   1, REAL, UINT8, STEPS, tp_saturate_e5m2((float)a),                                       "", NULL)
/* clang-format on */
