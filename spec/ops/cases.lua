-- The table of ops: one line for each, from which spec/ops/harness.lua and spec/cross make all their checks.
-- Besides its texts a line may have:
--   empty     the error that it gives for an empty x
--   eager     its size depends on the values, so it cannot be compiled
--   rounds    it casts to a narrower float, so it has no finite difference
--   ordinary  PyTorch's call is not defined for NaN and infinities
local inputs = require "spec.ops.inputs"
local tp = require "taper"

local function set(x, key, value)
  x = x:clone()
  x[key] = value
  return x
end

local function parse(line)
  local case = { call = line[1], uses = {}, pointwise = #line == 2 }
  for _, flag in ipairs({ "empty", "eager", "rounds", "ordinary" }) do
    case[flag] = line[flag]
  end
  if case.pointwise then
    case.torch, case.shape, case.element =
      line.torch or line[1]:gsub(":", "."):gsub("tp%.", "torch."), "I, J, K", line[2]
  else
    case.torch, case.shape, case.element = line[2], line[3], line[4]
  end
  for _, name in ipairs(inputs.NAMES) do
    if case.call:gsub("'.-'", ""):find("%f[%w_]" .. name .. "%f[^%w_]") then table.insert(case.uses, name) end
  end

  ---The call, or a variation on it, as a function of the tensors that it uses.
  function case.bind(sizes, call)
    local source = ("local tp, set, I, J, K = ... return function(%s) return (%s) end"):format(
      table.concat(case.uses, ", "),
      call or case.call
    )
    return assert(loadstring(source, case.call))(tp, set, unpack(sizes))
  end
  return case
end

local cases = {}
for _, group in ipairs({ "pointwise", "functions", "shapes", "reductions", "rows", "statistics", "indexing" }) do
  cases[group] = {}
  for i, line in ipairs(require("spec.ops.cases." .. group)) do
    cases[group][i] = parse(line)
    cases[#cases + 1] = cases[group][i]
  end
end
return cases
