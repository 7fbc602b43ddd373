-- The disk cache as NVRTC uses it. This NVRTC is a mock, whose PTX is its version, so no toolkit is needed.
local fs = require "taper.io.fs"
local support = require "spec.support"

local NVRTC = [[
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static const char *minor(void) { return getenv("MOCK_MINOR"); }
int nvrtcVersion(int *major, int *rest) { return *major = 13, *rest = atoi(minor()), 0; }
int nvrtcGetNumSupportedArchs(int *count) { return *count = 1, 0; }
int nvrtcGetSupportedArchs(int *archs) { return *archs = 80, 0; }
int nvrtcCompileProgram(void) { return printf("compiled "), 0; }
int nvrtcGetPTXSize(void *program, size_t *bytes) { return *bytes = strlen(minor()) + 1, 0; }
int nvrtcGetPTX(void *program, char *text) { return strcpy(text, minor()), 0; }
#define NOTHING(name) int nvrtc##name(void) { return 0; }
NOTHING(GetErrorString) NOTHING(CreateProgram) NOTHING(DestroyProgram) NOTHING(GetProgramLogSize)
NOTHING(GetProgramLog) NOTHING(GetCUBINSize) NOTHING(GetCUBIN)
]]

local SCRIPT = "print(tp.explain(tp.exp, tp.empty({ 8 }), { target = 'sm_80' }):ptx())"

describe("the cache of CUDA kernels", function()
  local mock, cache

  lazy_setup(function()
    mock = support.folder({ ["nvrtc.c"] = NVRTC, ["libcuda.so.1"] = "" })
    local build = { "cc", "-shared", "-fPIC", mock .. "/nvrtc.c", "-o", mock .. "/libnvrtc.so.13" }
    assert.same({ "", 0 }, { support.run(build) })
  end)
  before_each(function() cache = support.folder() .. "/cache" end)

  local function command(minor)
    return { "env", "LD_LIBRARY_PATH=" .. mock, "MOCK_MINOR=" .. minor, "TAPER_CACHE_DIR=" .. cache, support.command,
      "-e", SCRIPT }
  end
  local function run(minor) return (support.run(command(minor))) end

  it("keeps the work of each version of NVRTC apart", function()
    assert.same({ "compiled 1\n", "compiled 2\n", "1\n", "2\n" }, { run(1), run(2), run(1), run(2) })
  end)

  it("compiles a truncated entry again", function()
    run(1)
    local entry = fs.files(cache)[1]
    fs.write(entry, fs.read(entry):sub(1, -2))
    assert.same({ "compiled 1\n", "1\n" }, { run(1), run(1) })
  end)

  it("serves 16 processes that start on it empty", function()
    local output = support.run({ "sh", "-c", 'for i in $(seq 16); do "$@" & done; wait', "sh", unpack(command(1)) })
    assert.same({ ("1\n"):rep(16), 1 }, { output:gsub("compiled ", ""), #fs.list(cache) })
  end)

  it("works with a warning when it is read-only, and is refused when others can write to it", function()
    run(1)
    support.run({ "chmod", "500", cache })
    assert.equal("1\n", run(1))
    assert.matches("^taper: warning: cannot write to the kernel cache [^\n]*\ncompiled [%a ]*2\n$", run(2))
    support.run({ "chmod", "707", cache })
    assert.matches("other users can write to", run(1))
  end)
end)
