# make fuzz-parsers  runs each reader's fuzzer for FUZZ_SECONDS; the ones in C need clang and its runtime
FUZZ_SECONDS ?= 600
FUZZ_BUILD := $(BUILD)/fuzz
FUZZERS := $(patsubst spec/parsers/%.c,%,$(wildcard spec/parsers/*.c))

.PHONY: fuzz-parsers fuzz-lua $(FUZZERS:%=fuzz-%)
fuzz-parsers: fuzz-lua $(FUZZERS:%=fuzz-%)

fuzz-lua: all
	@$(TAPER) spec/parsers/run.lua --seconds $(FUZZ_SECONDS)

$(FUZZERS:%=fuzz-%): fuzz-%:
	@$(MAKE) --no-print-directory BUILD=$(FUZZ_BUILD) DEPS=$(DEPS) CC=clang \
		CFLAGS="-O1 -g -Wno-error -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all" \
		$(FUZZ_BUILD)/$*.fuzzer
	@mkdir -p $(FUZZ_BUILD)/$*.corpus
	LD_LIBRARY_PATH=$(DEPS)/lib $(FUZZ_BUILD)/$*.fuzzer -max_total_time=$(FUZZ_SECONDS) -timeout=5 -malloc_limit_mb=64 \
		-len_control=0 -print_final_stats=1 -verbosity=0 -artifact_prefix=$(FUZZ_BUILD)/ $(FUZZ_BUILD)/$*.corpus

$(BUILD)/%.fuzzer: spec/parsers/%.c $(OBJECTS)
	$(CC) $(TP_CFLAGS) $(CFLAGS) -fsanitize=fuzzer -L$(DEPS)/lib $< $(OBJECTS) -o $@ $(LIBS)
