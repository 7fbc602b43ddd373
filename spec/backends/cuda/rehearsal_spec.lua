-- Rehearsals, against a mock NVRTC. The mock prints the number of kernels in each source that it gets, rejects a
-- source that holds MOCK_REJECT, and reports MOCK_SHARED bytes of shared memory for the second kernel of a batch.
local support = require "spec.support"

local NVRTC = [[
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static char log_text[256];
int nvrtcVersion(int *major, int *minor) { return *major = 13, *minor = 0, 0; }
int nvrtcGetNumSupportedArchs(int *count) { return *count = 1, 0; }
int nvrtcGetSupportedArchs(int *archs) { return *archs = 90, 0; }
int nvrtcCreateProgram(const char **program, const char *source) { return *program = source, 0; }
int nvrtcCompileProgram(const char *source) {
    int kernels = 0;
    for (const char *at = source; (at = strstr(at, "__global__ void")); at++) kernels++;
    printf("%d ", kernels);
    sprintf(log_text, "entry function 'pointwise_sin_1': Used 8 registers, %s bytes smem\n", getenv("MOCK_SHARED"));
    return strstr(source, getenv("MOCK_REJECT")) ? strcpy(log_text, "rejected"), 6 : 0;
}
int nvrtcGetProgramLogSize(void *program, size_t *bytes) { return *bytes = strlen(log_text) + 1, 0; }
int nvrtcGetProgramLog(void *program, char *text) { return strcpy(text, log_text), 0; }
#define NOTHING(name) int nvrtc##name(void) { return 0; }
NOTHING(GetErrorString) NOTHING(DestroyProgram) NOTHING(GetPTXSize) NOTHING(GetPTX) NOTHING(GetCUBINSize)
NOTHING(GetCUBIN)
]]

local SCRIPT = [[
local C, x = require("taper.internal.core").C, tp.ones({ 8 })
C.tp_rehearse_in_batches(true)
%s
print(C.tp_rehearse_in_batches(false) == C.TP_OK and "ok" or require("ffi").string(C.tp_last_error()))
]]

describe("a rehearsal", function()
  local mock, cache

  lazy_setup(function()
    mock = support.folder({ ["nvrtc.c"] = NVRTC, ["libcuda.so.1"] = "" })
    support.succeed({ "cc", "-shared", "-fPIC", mock .. "/nvrtc.c", "-o", mock .. "/libnvrtc.so.13" })
  end)
  before_each(function() cache = support.folder() .. "/cache" end)

  ---@param work string Lua code
  ---@param setting? string one of the mock's variables, as NAME=VALUE
  ---@return string output
  local function run(work, setting)
    return support.succeed({ "env", "LD_LIBRARY_PATH=" .. mock, "TAPER_CACHE_DIR=" .. cache, "TAPER_THREADS=1",
      "MOCK_REJECT=no such text", "MOCK_SHARED=0", setting or "MOCK_SHARED=0", support.command, "-e",
      SCRIPT:format(work) })
  end

  it("compiles its kernels together, and each only once", function()
    assert.equal("3 ok\n", run("x:exp() x:sin() x:cos() x:exp()"))
    assert.equal("1 ok\n", run("x:exp() x:sin() x:tanh()"))
  end)

  it("names a kernel that does not compile, and does not remember it as passed", function()
    for _, work in ipairs({ "x:sin()", "tp.compile(tp.sin)(x)" }) do
      for _ = 1, 2 do
        local output = run("x:exp() " .. work, "MOCK_REJECT=sin_float")
        assert.matches("could not compile pointwise_sin:\nrejected\nThe source:", output, 1, true)
      end
    end
  end)

  it("fails the call itself when it is not in batches", function()
    for _, fn in ipairs({ "tp.sin", "tp.compile(tp.sin)" }) do
      local work = ("C.tp_rehearse_in_batches(false) C.tp_rehearse(true) print(pcall(%s, x))"):format(fn)
      assert.matches("false\t.*could not compile pointwise_sin.*\nok\n$", run(work, "MOCK_REJECT=sin_float"))
    end
  end)

  it("names a kernel whose block does not fit, and does not remember it as passed", function()
    assert.matches("a block of pointwise_sin does not fit", run("x:exp() x:sin()", "MOCK_SHARED=999999"))
    assert.equal("1 ok\n", run("x:exp() x:sin()"))
  end)
end)
