local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local TOLERANCES = { float64 = 1e-12, float32 = 1e-5, float16 = 1e-3, bfloat16 = 8e-3 }
local SIZES = { { 64, 32, 48 }, { 7, 13, 5 }, { 1, 9, 1 }, { 1, 16, 24 }, { 24, 1, 8 }, { 8, 2048, 8 } }

local function random(shape, dtype) return tp.randn(shape, { device = "cpu" }):to(dtype) end

---Compares `fn` on the GPU with the same on the CPU in float64.
local function check(fn, dtype, ...)
  local on_gpu, exact = {}, {}
  for i, x in ipairs({ ... }) do
    on_gpu[i], exact[i] = x:to("cuda"), x:double()
  end
  local actual, expected = fn(unpack(on_gpu)), fn(unpack(exact))
  assert.equal(dtype, actual:dtype())
  assert.close(actual, expected, { atol = TOLERANCES[dtype] * expected:abs():max():item() })
end

describe("products through cuBLASLt", function()
  testing.on_device("cuda", function()
    for _, dtype in ipairs({ "float64", "float32", "float16", "bfloat16" }) do
      it("multiplies " .. dtype .. " in every order of strides", function()
        for _, size in ipairs(SIZES) do
          local m, k, n = unpack(size)
          check(function(a, b) return a:matmul(b) end, dtype, random({ m, k }, dtype), random({ k, n }, dtype))
          check(function(a, b) return a:t():matmul(b) end, dtype, random({ k, m }, dtype), random({ k, n }, dtype))
          check(function(a, b) return a:matmul(b:t()) end, dtype, random({ m, k }, dtype), random({ n, k }, dtype))
          check(function(a, b) return a:t():matmul(b:t()) end, dtype, random({ k, m }, dtype), random({ n, k }, dtype))
        end
      end)

      it("adds a " .. dtype .. " bias, wherever the operands start", function()
        for _, first in ipairs({ { 1, 1, 1 }, { 1, 1, 2 }, { 3, 1, 1 }, { 2, 1, 1 }, { 1, 2, 1 }, { 2, 3, 3 } }) do
          local function linear(x, w, b)
            return tp.linear(x:narrow(2, first[1], 32), w:narrow(2, first[2], 32), b:narrow(1, first[3], 16))
          end
          check(linear, dtype, random({ 24, 40 }, dtype), random({ 16, 40 }, dtype), random({ 20 }, dtype))
        end
        check(tp.linear, dtype, random({ 3, 5 }, dtype), random({ 7, 5 }, dtype), random({ 7 }, dtype))
      end)

      it("multiplies " .. dtype .. " batches, broadcast or not", function()
        local function product(a, b) return a:matmul(b) end
        check(product, dtype, random({ 3, 8, 16 }, dtype), random({ 3, 16, 24 }, dtype))
        check(product, dtype, random({ 5, 3 }, dtype), random({ 4, 3, 7 }, dtype))
      end)
    end

    it("takes a batch of more than 65,535 matrices", function()
      local values = random({ 70000, 1, 1 }, "float32")
      assert.close(values:cuda():matmul(values:cuda()), values * values)
    end)

    it("gives a float32 weight its gradient without rounding it to 16 bits", function()
      local x, grad = random({ 256, 16 }, "bfloat16"), random({ 256, 8 }, "bfloat16")
      local weight = tp.zeros({ 8, 16 }, { requires_grad = true })
      tp.amp.autocast({ dtype = "bfloat16" }, tp.linear, x:cuda(), weight):backward(grad:cuda())
      assert.close(weight.grad, grad:double():t():matmul(x:double()), { atol = 1e-4 })
    end)

    it("tunes a product when asked, and finds the winner again in a later run", function()
      local script = "local x = tp.ones({ 256, 256 }):cuda():bfloat16(); print(x:matmul(x):min():item())"
      local command = { "env", "TAPER_TUNE=1", "TAPER_CACHE_DIR=" .. support.folder(), support.command, "-e", script }
      assert.matches("^taper: tuned bfloat16 %(1, 256, 256%) times .* us\n256\n$", (support.run(command)))
      assert.equal("256\n", (support.run(command)))
    end)

    it("uses TF32 only when asked", function()
      local a, identity = tp.full({ 256, 256 }, 1 + 2 ^ -16), tp.eye(256)
      assert.identical(a:matmul(identity), a)
      tp.allow_tf32(true)
      finally(function() tp.allow_tf32(false) end)
      assert.identical(a:matmul(identity), tp.ones({ 256, 256 }))
    end)
  end)
end)
