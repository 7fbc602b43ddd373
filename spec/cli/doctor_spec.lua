local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local function doctor(setting) return support.run({ "env", setting, support.command, "doctor" }) end

describe("taper doctor", function()
  it("lists devices, libraries and the cache", function()
    local folder = support.folder() .. "/cache"
    local output, status = doctor("TAPER_CACHE_DIR=" .. folder)
    assert.matches("cpu .* thread.*C compiler +[^M ].*OpenBLAS +/.*NVRTC.*libedit", output)
    assert.matches(tp.cuda.is_available() and "cuda:0 [^\n]*compute capability" or "cuda +MISSING", output)
    assert.matches("/cache: [1-9]%d* file.*Ready to train", output)
    assert.equal(0, status)
  end)

  testing.on_device("cuda", function()
    it("runs a kernel on the GPU, and gives the versions of its libraries #nosanitize", function()
      local output, status = support.taper("doctor")
      assert.matches(tp.cuda.properties().name .. ", compute capability", output, 1, true)
      assert.matches("driver +%d+%.%d.*NVRTC +%d+%.%d.*cuBLASLt +%d+%.%d.*Ready to train", output)
      assert.equal(0, status)
    end)
  end)

  it("says how to get a compiler", function()
    local output, status = doctor("CC=no-such-compiler")
    assert.matches("C compiler +MISSING.*install%s+gcc%s+or%s+clang", output)
    assert.equal(1, status)
  end)

  it("says what is wrong with a cache that cannot be written", function()
    local output, status = doctor("TAPER_CACHE_DIR=" .. support.file("file", "") .. "/cache")
    assert.matches("folder +MISSING.*TAPER_CACHE_DIR", output)
    assert.equal(1, status)
  end)
end)
