-- Every line of the table of ops against PyTorch: dtypes, values and gradients, on awkward shapes and numbers.
local cases = require "spec.ops.cases"
local inputs = require "spec.ops.inputs"
local oracle = require "spec.cross.oracle"
local testing = require "taper.testing"
local tp = require "taper"

local function sometimes(list)
  return function(value) return math.random() < 0.3 and list[math.random(#list)] or value end
end

local SIZES, LOOSE = { 6, 5, 7 }, { rtol = 2e-5, atol = 2e-5 }
local FORMS = {
  { name = "float64", dtype = "float64", tolerance = { rtol = 1e-12, atol = 1e-12 } },
  { name = "float32", tolerance = LOOSE },
  { name = "strided inputs", sizes = { 3, 5, 7 }, strided = true, tolerance = LOOSE },
  { name = "empty inputs", sizes = { 0, 5, 7 }, tolerance = LOOSE, empty = true },
  { name = "ties", alters = function(value) return math.floor(2 * value + 0.5) / 2 end, tolerance = LOOSE },
  { name = "tiny numbers", alters = sometimes({ 0, -1 / math.huge, 1e-40, -1e-40, 1e-20 }), tolerance = LOOSE },
  { name = "large offsets", dtype = "float64", alters = function(value) return value + 1e4 end, tolerance = LOOSE },
  {
    name = "NaN and infinities",
    alters = sometimes({ 0 / 0, math.huge, -math.huge }),
    tolerance = LOOSE,
    special = true,
  },
}

-- Where the two differ on purpose; docs/pytorch.md gives the reasons. Only the elements that the function picks, from
-- PyTorch's result and ours, are left out.
local function not_finite(theirs) return theirs:isfinite():logical_not() end
local function every(theirs) return tp.ones_like(theirs, { dtype = "bool" }) end
local DIFFERENCES = {
  { "^x:clamp", forms = "ties, tiny numbers, NaN and infinities", gradients = every },
  { "^x:am[ai][xn]", forms = "NaN and infinities", gradients = not_finite },
  { "^x:copysign", forms = "NaN and infinities", gradients = not_finite },
  { "^x:addcdiv", forms = "tiny numbers", gradients = not_finite },
  { "^x:atan2", forms = "tiny numbers", gradients = not_finite },
  { "^x:quantile", forms = "ties, tiny numbers", gradients = every },
  { "^x:remainder", forms = "tiny numbers", value = not_finite },
  { "^p:pow%(%-0.5", forms = "tiny numbers", gradients = not_finite },
  { "^p:pow%(%-0.5", forms = "NaN and infinities", gradients = function(_, ours) return ours:isnan() end },
}

local function excused(case, form, part, theirs, ours)
  for _, difference in ipairs(DIFFERENCES) do
    if case.call:find(difference[1]) and difference.forms:find(form.name, 1, true) and difference[part] then
      return difference[part](theirs, ours):where(ours, theirs)
    end
  end
  return theirs
end

---PyTorch refuses every empty quantile, and its weighted count of nothing is int64.
local function compares_if_empty(case)
  return not (case.empty or case.call:find("^x:quantile") or case.call:find("bincount%(x"))
end

local trials = {}
for _, case in ipairs(cases) do
  for _, form in ipairs(FORMS) do
    form.sizes = form.sizes or SIZES
    if not (form.special and case.ordinary) and (not form.empty or compares_if_empty(case)) then
      trials[#trials + 1] = {
        name = case.call .. " on " .. form.name,
        case = { torch = case.torch, uses = case.uses, fn = case.bind(form.sizes) },
        inputs = inputs.make(case, form),
        sizes = form.sizes,
        tolerances = { float64 = form.tolerance, float32 = LOOSE, bfloat16 = LOOSE, float16 = LOOSE },
        excuse = function(part, theirs, ours) return excused(case, form, part, theirs, ours) end,
      }
    end
  end
end

testing.each_device(function(device) oracle.declare(it, trials, device) end)
