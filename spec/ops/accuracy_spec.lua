-- The error bounds that docs/results.md states for float32, against the C library's float64.
local testing = require "taper.testing"
local tp = require "taper"

-- The most ULPs for the functions, over a range of arguments.
local BOUNDS = {
  { 0.5, "sqrt reciprocal", 1e-3, 1e3 },
  { 2, "rsqrt log log2 log10 log1p", 1e-3, 1e3 },
  { 2, "exp exp2 expm1 sin cos atan erf", -80, 80 },
  { 2, "tanh", -9, 9 },
  { 4, "sigmoid silu", -80, 80 },
  { 4, "tan sinh cosh asinh erfc", -9, 9 },
  { 4, "asin acos atanh", -0.999, 0.999 },
  { 4, "acosh", 1, 1e3 },
}

describe("float32 functions", function()
  local function apply_all(arguments)
    local results = {}
    for i, bound in ipairs(BOUNDS) do
      for name in bound[2]:gmatch("%S+") do
        results[name] = tp[name](arguments[i])
      end
    end
    return results
  end

  testing.each_device(function(device)
    for _, exact in ipairs({ true, false }) do
      it("keep their bounds " .. (exact and "with" or "without") .. " exact", function()
        local arguments, wide = {}, {}
        for i, bound in ipairs(BOUNDS) do -- cubes, so that small sizes are as well covered as large ones
          local cubes = tp.linspace(bound[3] < 0 and -1 or 0, 1, 8191, { dtype = "float64", device = "cpu" }) ^ 3
          wide[i] = (bound[3] < 0 and cubes * bound[4] or bound[3] + cubes * (bound[4] - bound[3])):float():double()
          arguments[i] = wide[i]:float():to(device)
        end
        local actual, expected = tp.compile(apply_all, { exact = exact })(arguments), apply_all(wide)
        for _, bound in ipairs(BOUNDS) do
          for name in bound[2]:gmatch("%S+") do
            local ok, why = pcall(testing.close, actual[name], expected[name], { ulps = bound[1] })
            assert(ok, name .. ": " .. tostring(why))
          end
        end
      end)
    end
  end)
end)
