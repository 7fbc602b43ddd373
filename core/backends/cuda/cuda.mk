# Only the toolkit's headers are needed here: its libraries are opened at run time. Without the headers, the files that
# include driver.h or cudnn.h give way to those named absent.c.
# conda keeps the toolkit's under targets/, and cuDNN's under include/. The latter also holds the headers of every other
# package in the environment, so it is searched after the system's.
CONDA_CUDA := $(and $(CONDA_PREFIX),$(wildcard $(CONDA_PREFIX)/targets/*/include/cuda.h),$(CONDA_PREFIX))
CUDA_HOME ?= $(or $(CUDA_PATH),$(wildcard /usr/local/cuda),$(CONDA_CUDA),/usr/local/cuda)
CUDA_INCLUDE := $(firstword $(dir $(wildcard $(CUDA_HOME)/include/cuda.h $(CUDA_HOME)/targets/*/include/cuda.h)))
TP_CFLAGS += $(addprefix -isystem ,$(CUDA_INCLUDE)) $(addprefix -idirafter ,$(filter-out $(CUDA_INCLUDE),$(wildcard $(CUDA_HOME)/include/)))

has_headers = $(shell $(CC) $(TP_CFLAGS) -M $(addprefix -include ,$(1)) -x c /dev/null >/dev/null 2>&1 && echo yes)
including = $(shell grep -l -E 'include "backends/cuda/[a-z]+/($(1))\.h"' $(SOURCES))
# make WITH_CUDA=, WITH_CUDNN= or WITH_CUSOLVER= builds without them.
WITH_CUDA := $(call has_headers,cuda.h cublasLt.h)
WITH_CUDNN := $(and $(WITH_CUDA),$(call has_headers,cudnn_graph.h))
WITH_CUSOLVER := $(and $(WITH_CUDA),$(call has_headers,cusolverDn.h))

SOURCES := $(filter-out $(if $(WITH_CUDNN),core/backends/cuda/attention/absent.c,$(call including,cudnn)),$(SOURCES))
SOURCES := $(filter-out $(if $(WITH_CUDA),core/backends/cuda/absent.c core/backends/cuda/driver/absent.c,$(call including,driver)),$(SOURCES))
SOURCES := $(filter-out core/backends/cuda/libraries/cusolver$(if $(WITH_CUSOLVER),_absent).c,$(SOURCES))
