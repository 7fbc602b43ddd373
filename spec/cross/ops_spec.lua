-- Every line of the table of ops against PyTorch: dtypes, values and gradients, on ordinary and on awkward numbers.
local cases = require "spec.ops.cases"
local fs = require "taper.io.fs"
local harness = require "spec.ops.harness"
local inputs = require "spec.ops.inputs"
local json = require "taper.io.json"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local function sometimes(list)
  return function(value) return math.random() < 0.3 and list[math.random(#list)] or value end
end

local SIZES, LOOSE = { 6, 5, 7 }, { rtol = 2e-5, atol = 2e-5 }
local FORMS = {
  { name = "float64", dtype = "float64", tolerance = { rtol = 1e-12, atol = 1e-12 } },
  { name = "float32", tolerance = LOOSE },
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

local tensors, results = {}, nil

local function ask_pytorch()
  local folder, listed = support.folder(), {}
  for _, form in ipairs(FORMS) do
    form.sizes = SIZES
    for number, case in ipairs(cases) do
      local id = form.name .. " " .. number
      listed[#listed + 1] = { id = id, torch = case.torch, uses = json.array({ unpack(case.uses) }), sizes = SIZES }
      for i, x in ipairs(inputs.make(case, form)) do
        tensors[id .. " " .. case.uses[i]] = x
      end
    end
  end
  local paths = { folder .. "/cases.json", folder .. "/inputs.safetensors", folder .. "/results.safetensors" }
  json.save(paths[1], listed)
  tp.save(paths[2], tensors)
  support.python(fs.read("spec/cross/ops_oracle.py"), unpack(paths))
  return tp.load(paths[3], { device = "cpu" })
end

local function compare(case, form, id, device)
  local args = {}
  for i, name in ipairs(case.uses) do
    args[i] = tensors[id .. " " .. name]:to(device)
  end
  local found = { harness.with_gradients(case.bind(SIZES))(unpack(args)) }
  assert.is_nil(results[id .. " " .. #found + 1], "PyTorch gives gradients")
  for i, actual in ipairs(found) do
    local expected, what = results[id .. " " .. i], i == 1 and "the value" or "gradient " .. i - 1
    assert.equal(expected:dtype(), actual:dtype())
    expected = excused(case, form, i == 1 and "value" or "gradients", expected, actual:cpu())
    local tolerance = actual:is_floating_point() and (actual:dtype() == "float64" and form.tolerance or LOOSE) or nil
    local ok, why = pcall(testing.close, actual:cpu(), expected, tolerance)
    assert(ok, ("%s on %s: %s"):format(what, form.name, why))
  end
end

testing.each_device(function(device)
  setup(function() results = results or ask_pytorch() end)
  for number, case in ipairs(cases) do
    for _, form in ipairs(FORMS) do
      if not (form.special and case.ordinary) then
        it(case.call .. " on " .. form.name, function() compare(case, form, form.name .. " " .. number, device) end)
      end
    end
  end
end)
