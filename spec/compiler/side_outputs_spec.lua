-- A kernel of scalars folds the parts of the totals that it is the first to read.
local ops = require("taper.tensor.pointwise").ops
local testing = require "taper.testing"
local tp = require "taper"

local function shapes_of(fn, ...)
  local shapes = {}
  for i, step in ipairs(tp.explain(fn, ...).steps) do
    shapes[i] = step.shape
  end
  return shapes
end

local function scaled(x) return x * (448 / x:abs():max():float():clamp_min(1e-12)) end

testing.each_device(function()
  describe("a kernel of scalars", function()
    it("finishes a maximum, with eager's bits", function()
      for _, dtype in ipairs({ "float32", "bfloat16", "float64", "int32" }) do
        for _, length in ipairs({ 40001, 2 ^ 20 }) do
          local x, compiled = (tp.randn({ length }) * 100):to(dtype), tp.compile(scaled, { exact = true })
          for _, at in ipairs({ 1, length }) do
            x[at] = -1000 - at % 7 * 100
            assert.identical(scaled(x), compiled(x))
          end
          assert.equal(3, compiled:stats().kernels)
        end
      end
    end)

    it("finishes several totals of different lengths at once", function()
      local x, y, z = tp.rand({ 2 ^ 20 }) + 1, tp.rand({ 100003 }) + 1, tp.ones({ 50000 })
      y[-1], z[1], z[-1] = 0.5, 2, 3
      for _, fn in ipairs({
        function() return x:sum() - y:sum() * z:prod() end,
        function() return x:max() + y:min() * (-z):max() end,
        function() return x:gt(1.5):sum() + y:lt(1):any():long() * 2 + z:gt(0):all():long() end,
      }) do
        local compiled = tp.compile(fn)
        assert.close(compiled(), fn(), { rtol = 2e-6, atol = 0 })
        assert.equal(4, compiled:stats().kernels)
        assert.close(tp.fuse(fn), fn(), { rtol = 2e-6, atol = 0 })
        assert.close(tp.fuse(fn), fn(), { rtol = 2e-6, atol = 0 }) -- with the plan that the first left
      end
    end)

    it("keeps a long sum accurate and repeatable, and NaN in a maximum", function()
      local mean = tp.compile(function(x) return x:sum() / x:numel() end)
      assert.close(mean(tp.full({ 1 }, 0.1):expand({ 2 ^ 27 })), tp.tensor(0.1), { rtol = 3e-6, atol = 0 })
      local x = tp.randn({ 2 ^ 21 })
      assert.identical(mean(x), mean(x))
      x[2 ^ 20] = 0 / 0
      assert.is_true(tp.compile(function() return x:max() * 2 end)():isnan():item())
    end)

    it("rounds the total to its dtype, and updates state in place", function()
      local x, history = tp.ones({ 2 ^ 16 + 1 }, { dtype = "bfloat16" }), tp.ones({ 3 })
      local step = tp.compile(function() history[2]:add_(x:sum():float()) end)
      step()
      step()
      assert.same({ 1, 2 ^ 17 + 1, 1 }, history:totable())
    end)

    it("stores the total for later readers, and leaves it to a finisher if one comes earlier", function()
      local x = tp.rand({ 2 ^ 18 })
      for _, case in ipairs({
        { 2, function(top) return 1 / top, top end },
        { 3, function(top) return x * (1 / top) - top end },
        { 4, function(top) return top / (x - top):min(), top end },
      }) do
        local function fn() return case[2](x:max()) end
        local compiled = tp.compile(fn, { exact = true })
        local results = { compiled() }
        for i, expected in ipairs({ fn() }) do
          assert.identical(expected, results[i])
        end
        assert.equal(case[1], compiled:stats().kernels)
      end
    end)
  end)
end)

local compiles = tp.cuda.version("nvrtc") and it or pending

compiles("on a GPU, the scales of many tensors are one list", function()
  local function scales(...)
    local all = {}
    for i, x in ipairs({ ... }) do
      all[i] = 448 / x:abs():max()
    end
    return unpack(all)
  end
  local a, b, c = tp.empty({ 2 ^ 16 }), tp.empty({ 2 ^ 20 }), tp.empty({ 2 ^ 26 })
  assert.same({ "list of 3", "list of 3" }, shapes_of(scales, a, b, c, { target = "sm_90" }))
end)

compiles("on a GPU, a norm over many tensors leaves their totals to a list", function()
  local tensors = {}
  for i = 1, 6 do
    tensors[i] = tp.empty({ i * 2 ^ 16 })
  end
  local function norm()
    local sum = 0
    for _, x in ipairs(tensors) do
      sum = sum + x:square():sum()
    end
    return sum:sqrt()
  end
  assert.same({ "list of 6", "list of 6", "1" }, shapes_of(norm, { target = "sm_90" }))
end)

compiles("on a GPU, a kernel that only comes `after` a total does not wait for it to be finished", function()
  local function layers(x)
    local tops = {}
    for i = 1, 3 do
      tops[i] = x:max()
      x = ops.after(x, tops[i]):cumsum(1)
      x = ops.after(x, x:min()):sin()
    end
    return x, unpack(tops)
  end
  local shapes = shapes_of(layers, tp.empty({ 2 ^ 20 }), { target = "sm_90" })
  assert.same({ "list of 3", "list of 3" }, { unpack(shapes, #shapes - 1) })
end)
