# The specs: those that need nothing, those that need MPI, and those that need Python.
.PHONY: test test-mpi cross-check

# REHEARSE=1 also compiles the kernels of the GPU specs through NVRTC on a machine without a GPU.
test: all
	@REHEARSE=$(or $(REHEARSE),$(if $(SPEC),0,1)) $(TAPER) spec/run.lua $(or $(SPEC),spec)

test-mpi: all
	@$(TAPER) spec/run.lua $(or $(SPEC),spec/mpi)

# Set PYTHON to use an interpreter that already has spec/cross/requirements.txt.
VENV := $(BUILD)/venv
cross-check: all $(if $(PYTHON),,$(VENV)/.ready)
	@PYTHON="$(or $(PYTHON),$(abspath $(VENV))/bin/python)" $(TAPER) spec/run.lua $(or $(SPEC),spec/cross)

$(VENV)/.ready: spec/cross/requirements.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-compile --requirement $<
	@touch $@
