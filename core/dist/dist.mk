# MPI and NCCL are opened at run time, and a build needs nothing of either.
SOURCES := $(filter-out $(if $(WITH_CUDA),core/dist/absent_nccl.c),$(SOURCES))
