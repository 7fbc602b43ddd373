-- The corners of the ops in spec/ops/cases/statistics.lua, and finfo and int8.
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local huge, NAN = math.huge, 0 / 0

local function integers(values, dtype) return tp.tensor(values, { dtype = dtype or "int64" }) end

local function gradient_of(fn, values)
  local x = tp.tensor(values, { requires_grad = true })
  return tp.grad(fn(x):sum(), x)[1]
end

describe("a tensor", function()
  testing.each_device(function()
    it("has running products through zeros and large stretches", function()
      assert.close(gradient_of(function(x) return x:cumprod(1) end, { 2, 0, 3, 0 }), { 1, 8, 0, 0 })
      assert.close(tp.tensor({ 1e-30, 1e30, 1e30, 1e-30 }):cumprod(1), { 1e-30, 1, 1e30, 1 })
      assert.close(tp.tensor({ 0, 1e300, 1e300, huge }, { dtype = "float64" }):cumprod(1), { 0, 0, 0, NAN })
    end)

    it("has a logcumsumexp that passes over -inf", function()
      local masked = { -huge, -huge, 1, -huge, -huge, 1 }
      assert.close(tp.tensor(masked):logcumsumexp(1), { -huge, -huge, 1, 1, 1, 1 + math.log(2) })
      assert.close(gradient_of(function(x) return x:logcumsumexp(1)[-1] end, masked), { 0, 0, 0.5, 0, 0, 0.5 })
    end)

    it("has the lower of two medians, and NaN as its median and quantiles if it holds one", function()
      assert.equal(2, integers({ 4, 1, 3, 2 }):median():item())
      assert.close(tp.tensor({ { 1, NAN, 3 }, { 5, 4, 6 } }):median(2), { NAN, 5 })
      assert.close(tp.tensor({ { 1, NAN, 3 }, { 5, 4, 6 } }):quantile({ 0, 0.25 }, 2), { { NAN, 4 }, { NAN, 4.5 } })
      assert.close(tp.zeros({ 0 }):median(), NAN)
    end)

    it("has quantiles by each interpolation, for a q in [0, 1]", function()
      local x = tp.tensor({ 10, 0, 20 })
      for interpolation, value in pairs({ linear = 14, lower = 10, higher = 20, nearest = 10, midpoint = 15 }) do
        assert.close(x:quantile(tp.tensor(0.7), { interpolation = interpolation }), value)
      end
      assert.error_matches(function() x:quantile({ 0.5, 1.5 }) end, "q must be between 0 and 1, not 1.5")
      assert.error_matches(function() x:quantile(tp.tensor(NAN)):item() end, "index %-1")
    end)

    it("is counted into a fixed number of bins when compiled", function()
      local count = tp.compile(function(ids) return ids:bincount({ minlength = 3 }) end)
      assert.same({ 1, 0, 1 }, count(integers({ 0, 2 })):totable())
      assert.error_matches(function() count(integers({ 0, 3 })):totable() end, "index 3")
      assert.error_matches(function() integers({ -1 }):bincount():totable() end, "index %-1")
      assert.error_matches(function() tp.compile(tp.bincount)(integers({ 1 })) end, "give minlength")
      assert.error_matches(function() tp.compile(tp.unique)(integers({ 1 })) end, "cannot be compiled")
    end)

    it("takes a scatter_reduce whose index is smaller than both tensors, and shares a tie's gradient", function()
      local index, source = integers({ { 1 }, { 1 }, { 1 } }), { { 5, 9 }, { 2, 9 }, { 5, 9 }, { 9, 9 } }
      local function largest(from) return tp.ones({ 2, 2 }):scatter_reduce(1, index, from, "amax") end
      assert.close(largest(tp.tensor(source)), { { 1, 1 }, { 5, 1 } })
      assert.close(gradient_of(largest, source), { { 0.5, 0 }, { 0, 0 }, { 0.5, 0 }, { 0, 0 } })
      local small = tp.ones({ 1, 1 })
      assert.error_matches(function() small:scatter_reduce(1, index, index, "prod"):totable() end, "index 1")
    end)

    it("of int8 promotes, and comes back from a file and from DLPack", function()
      local x = integers({ -128, 127 }, "int8")
      for other, dtype in pairs({ bool = "int8", uint8 = "int32", int64 = "int64", float16 = "float16" }) do
        assert.equal(dtype, (x + x:to(other)):dtype())
      end
      assert.error_matches(function() x:fill_(128) end, "int8 cannot hold 128")
      local folder = support.folder()
      tp.save(folder .. "/x.npy", x)
      tp.save(folder .. "/x.safetensors", { x = x })
      assert.identical(tp.load(folder .. "/x.npy"), x)
      assert.identical(tp.load(folder .. "/x.safetensors").x, x)
      assert.identical(tp.from_dlpack(tp.to_dlpack(x)), x)
    end)
  end)
end)

describe("finfo", function()
  for _, dtype in ipairs({ "float64", "float32", "bfloat16", "float16", "e5m2", "e4m3" }) do
    it("gives the limits that casts to " .. dtype .. " have", function()
      local info = tp.finfo(dtype)
      local function cast(number) return tp.tensor(number, { dtype = "float64" }):to(dtype):item() end
      assert.same({ info.max, 1 + info.eps, 1 }, { cast(info.max), cast(1 + info.eps), cast(1 + info.eps / 2) })
      assert.is_false(cast(info.max * (1 + info.eps)) < huge)
      assert.same({ info.tiny * info.eps, 0 }, { cast(info.tiny * info.eps), cast(info.tiny * info.eps / 2) })
    end)
  end

  it("is float32's by default, and refuses integers", function()
    assert.same({ 32, 1e-6 }, { tp.finfo().bits, tp.finfo().resolution })
    assert.error_matches(function() tp.finfo("int8") end, "int8 is not a floating dtype")
  end)
end)
