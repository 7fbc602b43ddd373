# make              builds build/bin/taper
# make train        trains a small GPT on the project's own text and prints a sample
# make test         runs the specs; SPEC=spec/ops picks some
# make test-mpi     runs the specs that start mpirun
# make test-browser tries the page of taper compare in Chromium
# make sanitize     runs the specs under ASan and UBSan
# make cross-check  compares with PyTorch and other Python tools
# make bench        times Taper against PyTorch; CASES="gpt2 kernels" picks some
# make lint         checks format, lints and types; FILES="a.c lua/taper/nn" picks files or folders
# make format       formats C and Python, FILES likewise
# make reference    writes docs/reference.md from the annotations
# make fuzz-parsers fuzzes the file readers, each for FUZZ_SECONDS
# make V=1          prints the full commands
# make install      installs under PREFIX; make rock packs a rock
BUILD ?= build
DEPS := $(BUILD)/deps
.DEFAULT_GOAL := all
.DELETE_ON_ERROR:

CFLAGS ?= -O2 -g
WERROR ?= -Werror
# The evaluator and the generated kernels must agree to the bit, so nothing contracts to FMA and integers wrap.
TP_CFLAGS := -std=c11 -D_GNU_SOURCE -Wall -Wextra $(WERROR) -fPIC -fvisibility=hidden -ffp-contract=off -fwrapv \
	-fno-strict-aliasing -Icore -Ikernels -isystem $(DEPS)/usr/include
# DT_RPATH, unlike DT_RUNPATH, also serves the dependencies of an unpacked library that is linked in.
TP_LDFLAGS = -L$(DEPS)/lib -Wl,--no-undefined,--disable-new-dtags,-soname,libtaper.so,-rpath,'$(RPATH)'
RPATH := $$ORIGIN/../deps/lib
LUAJIT = $(shell [ -x $(DEPS)/usr/bin/luajit ] && echo $(DEPS)/usr/bin/luajit || echo luajit)
TAPER := $(BUILD)/bin/taper

SOURCES := $(sort $(shell find core -name '*.c'))
# Lua calls jansson and zlib through the library's handle, so they are linked whether or not the core needs them.
LIBS := -lm -ldl -lpthread -Wl,--push-state,--no-as-needed -ljansson -lz -Wl,--pop-state
PACKAGES := luajit libluajit-5.1-common lua-argparse lua-busted libjansson4 libjansson-dev zlib1g zlib1g-dev \
	libopenblas0-pthread node-d3
# A folder of the core may add to SOURCES, TP_CFLAGS, LIBS and PACKAGES.
PARTS := $(sort $(shell find core -name '*.mk'))
include $(PARTS)
OBJECTS := $(SOURCES:%.c=$(BUILD)/%.o) $(BUILD)/embedded.o
KERNELS := $(wildcard kernels/*.* kernels/*/*.*)

# $(call remember,NAME,TEXT) is a file that changes only when TEXT does, for use as a prerequisite.
remember = $(shell mkdir -p $(BUILD)/settings && cd $(BUILD)/settings && \
	printf '%s\n' '$(subst ','\'',$2)' > $1.$$$$ && { cmp -s $1.$$$$ $1 && rm $1.$$$$ || mv $1.$$$$ $1; })$(BUILD)/settings/$1

# $(call say,VERB,FILE) starts a command: it prints one short line instead of the command, unless V=1 or -s.
say = $(if $(filter 1,$(V))$(findstring s,$(firstword -$(MAKEFLAGS))),,@printf '  %-5s %s\n' $1 $2;)

.PHONY: all train reference clean
all: $(TAPER) $(BUILD)/lib/libtaper.so $(BUILD)/lua/taper/declarations.lua $(BUILD)/lua/taper/lab/d3.lua

$(DEPS)/.ready: $(call remember,packages,$(sort $(PACKAGES))) tools/fetch.sh
	@CC="$(CC)" tools/fetch.sh $(DEPS) $(sort $(PACKAGES))
	@touch $@

$(BUILD)/%.o: %.c $(call remember,compiler,$(CC) $(CFLAGS)) | $(DEPS)/.ready
	@mkdir -p $(@D)
	$(call say,CC,$<) $(CC) $(TP_CFLAGS) $(CFLAGS) -MMD -MP -c $< -o $@

$(BUILD)/embedded.o: $(KERNELS) $(call remember,kernels,$(KERNELS)) tools/embed.lua | $(DEPS)/.ready
	$(call say,EMBED,kernels/) $(LUAJIT) tools/embed.lua $(KERNELS) > $(BUILD)/embedded.c
	$(call say,CC,$(BUILD)/embedded.c) $(CC) $(TP_CFLAGS) $(CFLAGS) -c $(BUILD)/embedded.c -o $@

$(BUILD)/lib/libtaper.so $(BUILD)/install/libtaper.so: $(OBJECTS) $(call remember,linker,$(OBJECTS) $(LDFLAGS) $(LIBS))
	@mkdir -p $(@D)
	$(call say,LINK,$@) $(CC) -shared $(CFLAGS) $(TP_LDFLAGS) $(LDFLAGS) $(OBJECTS) -o $@ $(LIBS)

$(BUILD)/lua/taper/declarations.lua: core/taper.h $(wildcard core/taper/*.h) | $(DEPS)/.ready
	@mkdir -p $(@D)
	$(call say,GEN,$@) { echo 'return [['; grep -v -e '^#include <' -e '^#pragma' $< | $(CC) -E -P -Icore -; echo ']]'; } > $@

# The plotting library that pages carry, with its licence, as a Lua string. It is empty on a system that has no such package.
D3 = cat $1/usr/share/nodejs/d3/dist/d3.min.js && echo && sed 's|^|// |' $1/usr/share/doc/node-d3/copyright
$(BUILD)/lua/taper/lab/d3.lua: $(DEPS)/.ready
	@mkdir -p $(@D)
	$(call say,GEN,$@) { echo 'return [=====['; { $(call D3,$(DEPS)); } || { $(call D3,); }; echo ']=====]'; } 2>/dev/null > $@

$(TAPER): tools/taper.sh
	$(call say,COPY,$@) install -D $< $@

STEPS ?= 300
train: all
	@cat $(wildcard README.md docs/*.md) $$(find lua -name '*.lua' | sort) > $(BUILD)/own-text.txt
	$(TAPER) train --data $(BUILD)/own-text.txt --model tiny --steps $(STEPS) --sample 120 --prompt 'local function'

reference: all
	$(TAPER) tools/reference.lua docs/reference.md

# Keeps what was fetched.
clean:
	rm -rf $(addprefix $(BUILD)/,core lib lua bin embedded.* install lint rocks sanitized)

include tools/test.mk tools/lint.mk tools/install.mk tools/fuzz.mk
-include $(OBJECTS:.o=.d)
