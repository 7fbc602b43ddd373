-- Has PyTorch evaluate expressions and their gradients. A trial has an `id`, its `inputs`, and a `case` with the
-- expression `torch` and the names that it `uses` for them.
local assert = require "luassert"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local replicas = require("taper.testing.compiled").replicas
local support = require "spec.support"
local tp = require "taper"

local oracle = {}

---By id, the list of tensors that harness.with_gradients should give.
function oracle.ask(trials)
  local folder, listed, tensors = support.folder(), {}, {}
  for number, trial in ipairs(trials) do
    local uses = json.array({ unpack(trial.case.uses) })
    listed[number] = { id = tostring(number), torch = trial.case.torch, uses = uses, sizes = { 0, 0, 0 } }
    for i, x in ipairs(trial.inputs) do
      tensors[number .. " " .. uses[i]] = x
    end
  end
  local paths = { folder .. "/cases.json", folder .. "/inputs.safetensors", folder .. "/results.safetensors" }
  json.save(paths[1], listed)
  tp.save(paths[2], tensors)
  support.python(fs.read("spec/cross/ops_oracle.py"), unpack(paths))
  local results = {}
  for key, x in pairs(tp.load(paths[3], { device = "cpu" })) do
    local number, position = key:match("(%d+) (%d+)")
    local id = trials[tonumber(number)].id
    results[id] = results[id] or {}
    results[id][tonumber(position)] = x
  end
  return results
end

---A trial's inputs on a device, with their strides.
function oracle.inputs_on(trial, device) return replicas(trial.inputs, device) end

function oracle.check(expected, found, tolerance)
  assert.equal(#expected, #found)
  for i, actual in ipairs(found) do
    assert.equal(expected[i]:dtype(), actual:dtype())
    assert.close(actual:cpu(), expected[i], tolerance)
  end
end

return oracle
