LIBS += -lzstd
PACKAGES += libzstd1 libzstd-dev

# DuckDB reads Parquet, and is opened when first needed. Debian lacks it, so it comes from conda-forge.
# Later builds there need a newer libstdc++ than Debian 12's, which cuDNN or MPI may have loaded first.
.PHONY: parquet
parquet: $(DEPS)/duckdb/lib/libduckdb.so
$(DEPS)/duckdb/lib/libduckdb.so:
	@conda=$$(command -v micromamba || command -v mamba || command -v conda) || \
		{ echo "taper: libduckdb comes from conda-forge. Install micromamba, mamba or conda" >&2; exit 1; }; \
	echo "fetching libduckdb"; \
	"$$conda" create --yes --quiet --prefix "$(abspath $(DEPS))/duckdb" --override-channels -c conda-forge \
		libduckdb=1.3 >/dev/null

# Where it cannot be fetched, its specs are skipped, and say so.
.PHONY: try-parquet
test: $(if $(filter spec spec/ spec/data%,$(or $(SPEC),spec)),try-parquet)
try-parquet:
	@$(MAKE) --silent parquet || echo "taper: going on without Parquet" >&2
