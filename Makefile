# make          builds build/bin/taper
# make test     runs the specs; SPEC=spec/ops picks some
BUILD := build
.DEFAULT_GOAL := all
CFLAGS ?= -O2 -g
# The evaluator and the generated kernels must agree to the bit, so nothing contracts to FMA and integers wrap.
TP_CFLAGS := -std=c11 -D_GNU_SOURCE -Wall -Wextra -Werror -fPIC -fvisibility=hidden -ffp-contract=off -fwrapv \
	-fno-strict-aliasing -Icore -Ikernels -isystem $(BUILD)/deps/usr/include
LUAJIT := $(BUILD)/deps/usr/bin/luajit

SOURCES := $(wildcard core/*/*.c)
LIBS := -lm -ldl -lpthread
# A folder of the core may add to SOURCES, TP_CFLAGS, LIBS and PACKAGES.
-include $(wildcard core/*/*.mk)
OBJECTS := $(SOURCES:%.c=$(BUILD)/%.o) $(BUILD)/embedded.o
KERNELS := $(wildcard kernels/*.* kernels/*/*.*)

.PHONY: all test clean
all: $(BUILD)/bin/taper $(BUILD)/lib/libtaper.so $(BUILD)/lua/taper/declarations.lua

$(BUILD)/deps/.ready: $(wildcard core/*/*.mk)
	core/make/fetch.sh $(BUILD)/deps luajit libluajit-5.1-common lua-argparse lua-busted libjansson4 libjansson-dev \
		libopenblas0-pthread $(PACKAGES)
	mkdir -p $(BUILD)/deps/lib
	ln -sfr $(BUILD)/deps/usr/lib/*-linux-gnu/openblas-pthread/libopenblas.so.0 $(BUILD)/deps/lib/
	touch $@

$(BUILD)/%.o: %.c | $(BUILD)/deps/.ready
	@mkdir -p $(@D)
	$(CC) $(TP_CFLAGS) $(CFLAGS) -MMD -MP -c $< -o $@

$(BUILD)/embedded.o: $(KERNELS) core/make/embed.lua | $(BUILD)/deps/.ready
	$(LUAJIT) core/make/embed.lua $(KERNELS) > $(BUILD)/embedded.c
	$(CC) $(TP_CFLAGS) $(CFLAGS) -c $(BUILD)/embedded.c -o $@

$(BUILD)/lib/libtaper.so: $(OBJECTS)
	@mkdir -p $(@D)
	$(CC) -shared $(CFLAGS) $(LDFLAGS) -Wl,--no-undefined $^ -o $@ $(LIBS)

$(BUILD)/lua/taper/declarations.lua: core/taper.h $(wildcard core/taper/*.h)
	@mkdir -p $(@D)
	{ echo 'return [['; grep -v -e '^#include <' -e '^#pragma' $< | $(CC) -E -P -Icore -; echo ']]'; } > $@

$(BUILD)/bin/taper: core/make/taper.sh
	install -D $< $@

SPEC ?= spec
test: all
	$(BUILD)/bin/taper spec/run.lua $(SPEC)

clean:
	rm -rf $(BUILD)/core $(BUILD)/lib $(BUILD)/lua $(BUILD)/bin $(BUILD)/embedded.*

-include $(OBJECTS:.o=.d)
