/* The factorisations and solves of ir/routines.h, through cuSOLVER and cuBLAS. This header needs no toolkit. */
#ifndef TP_CUDA_CUSOLVER_H
#define TP_CUDA_CUSOLVER_H

#include "ir/backend.h"

tp_status tp_cusolver_prepare(tp_call *call);
tp_status tp_cusolver_run(const tp_call *call);

#endif
