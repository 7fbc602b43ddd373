# The specs: those that need nothing, those that need MPI, and those that need Python.
.PHONY: test test-mpi cross-check

test: all
	@$(TAPER) spec/run.lua $(or $(SPEC),spec)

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
