local testing = require "taper.testing"
local tp = require "taper"

describe("taper.testing", function()
  local function fails(text, ...)
    local ok, why = pcall(...)
    assert.is_false(ok)
    assert.matches(text, why, 1, true)
  end

  it("reports the worst element, at the caller's line", function()
    local actual, expected = tp.tensor({ { 1, 2.5 }, { 7, 4 } }), { { 1, 2 }, { 3, 4 } }
    fails("2 of 4 elements differ", testing.close, actual, expected)
    fails("at {2, 1}, is 7 where 3 was expected", testing.close, actual, expected)
    fails("testing_spec.lua", function() assert.close(actual, expected) end)
    assert.close(actual, expected, { atol = 4 })
    assert.is_not.close(actual, expected, { atol = 3.9 })
  end)

  it("counts ULPs in the actual dtype", function()
    local x = tp.tensor({ 1 + 2 / 128 }, { dtype = "bfloat16" })
    assert.close(x, { 1 }, { ulps = 2 })
    assert.is_not.close(x, { 1 }, { ulps = 1 })
    assert.is_not.close(x:float(), { 1 }, { ulps = 2 })
  end)

  it("matches NaN and infinities only with themselves", function()
    local specials = { 0 / 0, math.huge, -math.huge, 1 }
    for i, a in ipairs(specials) do
      for j, b in ipairs(specials) do
        assert.equal(i == j, (pcall(testing.close, tp.tensor(a), b, { rtol = 1, atol = 1e30 })))
      end
    end
  end)

  it("refuses another shape and an unknown option", function()
    fails("the shape is (2), but (1, 2) was expected", testing.close, tp.ones({ 2 }), { { 1, 1 } })
    fails("unknown option", testing.close, tp.ones({}), 1, { tol = 1 })
  end)

  it("tells apart dtypes, signed zeros and large integers when asked for the same bits", function()
    local zero, large = tp.zeros({ 1 }), tp.tensor({ 2 ^ 60 }, { dtype = "int64" })
    assert.identical(zero, zero:clone())
    assert.is_not.identical(zero, -zero)
    assert.is_not.identical(zero, zero:half())
    assert.is_not.identical(large, large + 1)
    assert.is_not.close(large, large + 1)
  end)

  it("finds a wrong gradient, also in the last element of a large input", function()
    local function square(slip)
      return tp.custom_op({
        forward = function(saved, x)
          saved.x = x
          return x * x
        end,
        backward = function(saved, grad)
          local result = 2 * saved.x * grad
          result[-1] = result[-1] + slip
          return result
        end,
      })
    end
    assert.gradients_match(square(0), { tp.randn({ 300 }) })
    fails("at {300}", testing.gradients_match, square(1e-3), { tp.randn({ 300 }) })
    fails("no result has a gradient", testing.gradients_match, function(x) return x:detach() end, { tp.ones({ 2 }) })
  end)

  it("finds a Lua value that a trace froze", function()
    local calls = 0
    fails("differs between compiled and eager", testing.compiled_equals_eager, function(x)
      calls = calls + 1
      x:add_(calls % 2)
    end, { tp.ones({ 3 }) })
  end)

  it("finds a leak", function()
    local kept = {}
    assert.leaks_nothing(function() return tp.ones({ 9 }) end)
    fails("more bytes", testing.leaks_nothing, function() kept[#kept + 1] = tp.ones({ 9 }) end)
  end)

  testing.each_device(function(device)
    it("makes the device the default", function() assert.matches(device, tp.ones({}):device()) end)

    it("gives eager and compiled code the same random numbers and aliasing", function()
      local x = tp.randn({ 4, 4 })
      assert.compiled_equals_eager(function(a, b) return a:add_(tp.rand_like(a)) * b end, { x, x:t() })
    end)

    it("counts kernels", function()
      local function chain(x) return (x:exp() + 1):log() end
      assert.fuses_into(1, chain, { tp.ones({ 4 }) })
      fails("became 1 kernels", testing.fuses_into, 2, chain, { tp.ones({ 4 }) })
    end)
  end)
end)
