# The specs (those that need nothing, MPI, a browser or Python) and the benchmarks.
.PHONY: test test-mpi test-browser cross-check sanitize bench timings

# How many spec files run at once, each in its own process. Empty, they run one after another in a single one.
export JOBS ?= $(if $(SPEC),,2)

# REHEARSE=1 also compiles the kernels of the GPU specs through NVRTC on a machine without a GPU.
test: all
	@REHEARSE=$(or $(REHEARSE),$(if $(SPEC),0,1)) $(TAPER) spec/run.lua $(or $(SPEC),spec)

test-mpi: all
	@$(TAPER) spec/run.lua $(or $(SPEC),spec/mpi)

# CHROMIUM names the browser, if it is not chromium.
test-browser: all
	@$(TAPER) spec/run.lua $(or $(SPEC),spec/browser)

# Builds again with sanitizers, in a folder that mirrors the checkout. ASan is preloaded into LuaJIT, but not into the
# programs that it starts. Leaks are not looked for, since the registries of devices and kernels last until the exit.
# ASan looks for the C++ library as it starts, and DuckDB throws through that.
SANITIZED := $(BUILD)/sanitized/build
LOADER = $(shell ldd /bin/sh | grep -o '/[^ ]*/ld-linux[^ ]*' | tail -1)
sanitize: $(DEPS)/.ready
	@mkdir -p $(SANITIZED) && ln -sfnr lua $(SANITIZED)/../lua && ln -sfnr $(DEPS) $(SANITIZED)/deps
	@$(MAKE) --no-print-directory BUILD=$(SANITIZED) DEPS=$(DEPS) WERROR= all \
		CFLAGS="-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all"
	@sed -e '2i export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:protect_shadow_gap=0:verify_asan_link_order=0' \
		-e '2i export UBSAN_OPTIONS=print_stacktrace=1' \
		-e "2i TAPER_UNDER='$(LOADER) --preload $$($(CC) -print-file-name=libasan.so):libstdc++.so.6'" \
		tools/taper.sh > $(SANITIZED)/bin/taper
	@$(SANITIZED)/bin/taper spec/run.lua $(or $(SPEC),spec) --exclude-tags=install

# Set PYTHON to use an interpreter that already has spec/cross/requirements.txt.
VENV := $(BUILD)/venv
WITH_PYTHON = PYTHON="$(or $(PYTHON),$(abspath $(VENV))/bin/python)"
cross-check: all $(if $(PYTHON),,$(VENV)/.ready)
	@$(WITH_PYTHON) $(TAPER) spec/run.lua $(or $(SPEC),spec/cross)

# A GPU machine often has its own PyTorch, built for its driver, and no network.
bench: all
	@if [ -z "$(PYTHON)" ] && python3 -c 'import safetensors, torch' 2>/dev/null; then \
		$(MAKE) --no-print-directory timings PYTHON=python3; else $(MAKE) --no-print-directory timings; fi
timings: $(if $(PYTHON),,$(VENV)/.ready)
	$(WITH_PYTHON) $(TAPER) bench --json $(BUILD)/bench.json $(CASES)

# PyTorch is over 5 GB, which uv unpacks several times as fast as pip.
$(VENV)/.ready: spec/cross/requirements.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet uv
	$(VENV)/bin/uv pip install --quiet --no-cache --python $(VENV) --requirement $<
	@touch $@
