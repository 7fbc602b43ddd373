-- Has PyTorch evaluate expressions and their gradients, and holds Taper's functions against them.
local assert = require "luassert"
local fs = require "taper.io.fs"
local harness = require "spec.ops.harness"
local json = require "taper.io.json"
local replicas = require("taper.testing.compiled").replicas
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local oracle = {}

---For each trial, the list of tensors that harness.with_gradients should give. A trial has `inputs` on the CPU, and a
---`case` with the expression `torch` and the names that it `uses` for them. Its `sizes` are I, J and K there.
local function ask(trials)
  local folder, listed, tensors = support.folder(), {}, {}
  for number, trial in ipairs(trials) do
    local uses, sizes = json.array({ unpack(trial.case.uses) }), trial.sizes or { 0, 0, 0 }
    listed[number] = { id = tostring(number), torch = trial.case.torch, uses = uses, sizes = sizes }
    for i, x in ipairs(trial.inputs) do
      tensors[number .. " " .. uses[i]] = x:clone() -- a tensor that trials share would be saved once
    end
  end
  local paths = { folder .. "/cases.json", folder .. "/inputs.safetensors", folder .. "/results.safetensors" }
  json.save(paths[1], listed)
  tp.save(paths[2], tensors)
  support.python(fs.read("spec/cross/ops_oracle.py"), unpack(paths))
  local results = {}
  for key, x in pairs(tp.load(paths[3], { device = "cpu" })) do
    local number, position = key:match("(%d+) (%d+)")
    local trial = trials[tonumber(number)]
    results[trial] = results[trial] or {}
    results[trial][tonumber(position)] = x
  end
  return results
end

local function check(trial, expected, found)
  assert.equal(#expected, #found, "the counts of gradients differ")
  for i, actual in ipairs(found) do
    local ours = actual:cpu()
    assert.equal(expected[i]:dtype(), ours:dtype())
    local theirs = trial.excuse and trial.excuse(i == 1 and "value" or "gradients", expected[i], ours) or expected[i]
    local ok, why = pcall(testing.close, ours, theirs, (trial.tolerances or {})[ours:dtype()])
    assert(ok, ("%s: %s"):format(i == 1 and "the value" or "gradient " .. i - 1, why))
  end
end

local answers = {}

---Declares with the spec file's `it` that each trial's `case.fn` has PyTorch's dtype, value and gradients. Besides its
---`name`, a trial may have `tolerances` by dtype; `compiled`, to be compared in that form too; and
---`excuse(part, theirs, ours)`, which gives PyTorch's result with ours in the places where the two differ on purpose.
function oracle.declare(it, trials, device)
  for _, trial in ipairs(trials) do
    it(trial.name, function()
      answers[trials] = answers[trials] or { pcall(ask, trials) }
      local answered, results = unpack(answers[trials])
      if not answered then error(results, 0) end
      local eager = harness.with_gradients(trial.case.fn)
      for _, fn in ipairs({ eager, trial.compiled and tp.compile(eager) or nil }) do
        check(trial, results[trial], { fn(unpack(replicas(trial.inputs, device))) })
      end
    end)
  end
end

return oracle
