#include "cuda/toolkit.h"
tp_status tp_cudnn_version(int version[3]) { return (void)version, tp_fail(TP_UNAVAILABLE, "cuda: no cuDNN yet"); }
