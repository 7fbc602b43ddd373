# Format, lint and type checks. A tool that the machine lacks is fetched into TOOLS.
.PHONY: lint lint-format lint-c lint-lua lint-types lint-python format
TOOLS ?= $(BUILD)/tools
TOOL := tools/tool.sh $(TOOLS)

FILES ?= core kernels lua spec tools $(wildcard bench examples docs *.rockspec)
files = $(shell find $(FILES) -type f | grep -E '\.($1)$$' | sort)
# $(call on,EXTENSIONS,COMMAND) runs COMMAND on the chosen files of those kinds, if there are any.
on = $(if $(call files,$1),$2 $(call files,$1))
C_FILES := c|h|cu|cuh

# The types take longest and use one core, so with several jobs they start first.
lint:
	@$(MAKE) --no-print-directory --keep-going lint-types lint-format lint-lua lint-python lint-c

lint-format:
	@$(call on,$(C_FILES),$(TOOL) clang-format --dry-run --Werror)

lint-lua: all
	@$(call on,lua|rockspec,$(TOOL) luacheck --quiet --codes --no-color --formatter plain)

lint-python:
	@$(call on,py,$(TOOL) ruff check --quiet --no-cache)
	@$(call on,py,$(TOOL) ruff format --quiet --no-cache --diff)

# The server reads the whole library; only the findings in the chosen files count.
lint-types: all
	@$(if $(filter lua/%,$(call files,lua)),$(TOOL) lua-language-server --check=. --checklevel=Warning \
		--configpath=.luarc.json --logpath=$(BUILD)/lint/types --metapath=$(BUILD)/lint/meta --check_format=json \
		--check_out_path=$(BUILD)/lint/types.json >/dev/null; \
		$(TAPER) tools/findings.lua $(BUILD)/lint/types.json $(filter lua/%,$(call files,lua)))

lint-c: $(patsubst %.c,$(BUILD)/lint/%.tidy,$(filter $(SOURCES),$(call files,c)))

# The analyser's deep mode is slow, and gives false alarms about negative ranks.
SHALLOW := -Xclang -analyzer-config -Xclang mode=shallow

# Depending on the object file repeats the check when the source or any header that it includes has changed.
$(BUILD)/lint/%.tidy: $(BUILD)/%.o .clang-tidy
	@mkdir -p $(@D)
	@$(TOOL) clang-tidy --quiet $*.c -- $(TP_CFLAGS) -fno-caret-diagnostics $(SHALLOW) > $@.log || \
		{ grep error: $@.log; echo "more in $@.log"; false; }
	@touch $@

format:
	@$(call on,$(C_FILES),$(TOOL) clang-format -i)
	@$(call on,py,$(TOOL) ruff format --quiet --no-cache)
