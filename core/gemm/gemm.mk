SOURCES := $(filter-out $(if $(WITH_CUDA),core/cuda/absent_hopper.c),$(SOURCES))
