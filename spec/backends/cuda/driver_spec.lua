-- The real driver, where a plain run never leads it: under another library's context, and on a card that NVRTC does not
-- know. toolkit_spec.lua has what only a mock can show.
local ffi = require "ffi"
local core = require "taper.internal.core"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local succeed = support.succeed

ffi.cdef [[
int cuCtxCreate_v2(void **context, unsigned flags, int device);
int cuCtxDestroy_v2(void *context);
int cuCtxGetCurrent(void **context);
]]

-- It stands before the real driver, gives another compute capability, and prints Taper's loads and large allocations.
-- NVIDIA's libraries come through it too, and load code of their own.
local DISGUISE = [[
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))
static int is_taper(void *caller) {
    Dl_info about;
    return dladdr(caller, &about) && strstr(about.dli_fname, "libtaper");
}
#define FROM_TAPER is_taper(__builtin_return_address(0))
int cuDeviceGetAttribute(int *value, int which, int device) {
    if (which != 75 && which != 76) return REAL(cuDeviceGetAttribute)(value, which, device);
    return *value = which == 75 ? ARCH / 10 : ARCH % 10, 0;
}
int cuModuleLoadData(void *module, const char *image) {
    if (FROM_TAPER) printf("loaded %.5s\n", *image == 0x7f ? "cubin" : strstr(image, ".target ") + 8);
    return REAL(cuModuleLoadData)(module, image);
}
int cuMemAlloc_v2(void *memory, size_t bytes) {
    if (FROM_TAPER && bytes > 2 << 20) printf("allocated %zu MiB\n", bytes >> 20);
    return REAL(cuMemAlloc_v2)(memory, bytes);
}
]]

local TRAINING = [[
local close, tp = require("taper.testing").close, require "taper"
local function losses(device, dtype)
  tp.seed(1)
  local model = tp.models.GPT("tiny", { layers = 1 }):to(device)
  local ids, optimizer, list = tp.randint(0, 256, { 2, 32 }):to(device), tp.optim.AdamW(model:parameters()), {}
  local step = tp.compile(function()
    local loss = tp.amp.autocast({ dtype = dtype }, function() return tp.nn.cross_entropy(model(ids), ids) end)
    loss:backward()
    optimizer:step()
    optimizer:zero_grad()
    return loss
  end, { fuse = device ~= "cpu" })
  for i = 1, 4 do list[i] = step():item() end
  return tp.tensor(list)
end
local expected = losses("cpu", "float32")
close(losses("cuda", "float32"), expected, { atol = 1e-3 })
close(losses("cuda", "bfloat16"), expected, { atol = 2e-2 })
]]

---Trains with the driver in disguise. Gives the set of lines that the disguise printed.
local function train_as(arch)
  local folder = support.folder({ ["disguise.c"] = DISGUISE })
  -- The real driver has the disguise's name, so it is linked under another: first an empty library, then a link.
  succeed({ "cc", "-shared", "-xc", "/dev/null", "-o", folder .. "/libreal.so" })
  succeed({ "cc", "-shared", "-fPIC", "-DARCH=" .. arch, folder .. "/disguise.c", "-o", folder .. "/libcuda.so.1",
    "-L" .. folder, "-Wl,--no-as-needed", "-lreal" })
  succeed({ "ln", "-sf", ffi.string(core.C.tp_library_file("libcuda.so.1")), folder .. "/libreal.so" })
  local path = "LD_LIBRARY_PATH=" .. folder .. ":" .. (os.getenv("LD_LIBRARY_PATH") or "")
  local output, seen = succeed({ "env", path, support.command, "-e", TRAINING }), {}
  for line in output:gmatch("[^\n]+") do
    seen[line] = not line:find("^taper: warning") or nil
  end
  return seen
end

testing.on_device("cuda", function()
  describe("under the caller's own context", function()
    local driver, own = ffi.load("libcuda.so.1"), ffi.new("void *[1]")
    setup(function() assert.equal(0, driver.cuCtxCreate_v2(own, 0, 0)) end)
    teardown(function() assert.equal(0, driver.cuCtxDestroy_v2(own[0])) end)

    ---Passes its arguments on if that context is the current one.
    local function kept(...)
      local current = ffi.new("void *[1]")
      assert.equal(0, driver.cuCtxGetCurrent(current))
      assert.is_true(own[0] ~= nil and current[0] == own[0])
      return ...
    end

    it("runs ops, libraries and graphs, and puts that context back after each", function()
      local x = kept(tp.ones({ 2, 2, 32, 32 }, { dtype = "bfloat16" }))
      local function work(y) return tp.nn.scaled_dot_product_attention(y, y, y:matmul(y) + 1):float():mean() end
      local compiled = tp.compile(work)
      for _ = 1, 3 do
        assert.equal(33, kept(kept(work(x)):item()))
        assert.equal(33, kept(kept(kept(compiled(x)):item_async()):get()))
      end
      assert.equal(33, kept(tp.cuda.stream(tp.cuda.Stream(), compiled, x)):item())
      assert.equal(7, kept(tp.tensor({ 7 })):item())
      kept(tp.cuda.Event():record():synchronize())
      kept(tp.empty_cache())
    end)

    it("puts it back after an error too #nosanitize", function()
      local too_much = { 2 * kept(tp.cuda.properties()).total_bytes }
      assert.error_matches(function() tp.empty(too_much, { dtype = "uint8" }) end, "out of memory on cuda:0")
      kept()
    end)
  end)

  describe("on a card that NVRTC does not know #nosanitize", function()
    local hopper = tp.cuda.properties().arch >= 90 and it or pending

    it("trains on PTX for 8.0, with a workspace of 4 MiB", function()
      assert.same({ ["loaded sm_80"] = true, ["allocated 4 MiB"] = true }, train_as(85))
    end)

    hopper("trains on PTX for 9.0, with a workspace of 32 MiB", function()
      assert.same({ ["loaded sm_90"] = true, ["allocated 32 MiB"] = true }, train_as(95))
    end)
  end)
end)
