/* The driver's CUtensorMap, for C11 and for CUDA. Comes after dtypes.h. */
#ifndef TP_TENSOR_MAP_H
#define TP_TENSOR_MAP_H

typedef struct {
    tp_ulong opaque[16];
} tp_tensor_map;

#endif
