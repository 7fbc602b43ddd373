require "taper.testing"
local support = require "spec.support"
local tp = require "taper"

local function whole(shape, dtype) return (tp.rand(shape) * 8):floor():to(dtype) end

describe("products through OpenBLAS", function()
  for _, dtype in ipairs({ "float32", "float64" }) do
    it("adds up the parts of a long " .. dtype .. " sum", function()
      local a, b, probe = whole({ 3001, 70 }, dtype), whole({ 3001, 90 }, dtype), whole({ 90 }, "float64")
      local expected = a:double():t():matmul(b:double():matmul(probe))
      assert.identical(a:t():matmul(b):double():matmul(probe), expected)
      assert.identical(a:t():contiguous():matmul(b:t():contiguous():t()):double():matmul(probe), expected)
    end)
  end

  it("gives the same bits on any number of threads", function()
    local script = "local x = tp.rand({ 2048, 200 }); print(('%a'):format(x:t():matmul(x):double():sum():item()))"
    local function on(threads)
      return (support.run({ "env", "TAPER_THREADS=" .. threads, support.command, "-e", script }))
    end
    assert.matches("^0x", on(1))
    assert.equal(on(1), on(3))
  end)
end)
