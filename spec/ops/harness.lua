-- The checks that each line of the table of ops gets, on each device.
local assert = require "luassert"
local inputs = require "spec.ops.inputs"
local modes = require "taper.tensor.modes"
local reference = require "spec.ops.reference"
local replicas = require("taper.testing.compiled").replicas
local tp = require "taper"
require "taper.testing"

local harness = {}

local ODD, EMPTY = { sizes = { 3, 5, 7 } }, { sizes = { 0, 5, 7 } }
local STRIDED, NARROW = { sizes = ODD.sizes, strided = true }, { sizes = ODD.sizes, dtype = "bfloat16" }
local LARGE = { sizes = { 37, 15, 17 } } -- above the size that the CPU leaves to its evaluator

-- Sums of many float32 terms are the least exact; a 16-bit result is rounded once from float32.
local SINGLE, ROUNDED_ONCE = { rtol = 2e-5, atol = 2e-5 }, { ulps = 0.5, rtol = 2e-5, atol = 2e-5 }

local function tolerance(y) return y:element_size() == 2 and ROUNDED_ONCE or y:is_floating_point() and SINGLE or nil end

local function made(case, form, device) return replicas(inputs.make(case, form), device) end

local function check_value(case, form, device, call)
  local tensors = made(case, form, device)
  local values, shape = reference(case, form.sizes, tensors)
  local y = case.bind(form.sizes, call)(unpack(tensors))
  assert.close(y, tp.tensor(values, { dtype = "float64", device = "cpu" }):view(shape), tolerance(y))
  assert.matches(device, y:device())
  return y
end

---`fn` as a function that gives its result, and then the gradient of each floating argument for the same fixed
---gradient of that result: zeros where none arrives.
function harness.with_gradients(fn)
  return function(...)
    local args, leaves = { ... }, {}
    for i, x in ipairs(args) do
      args[i] = x:detach():requires_grad_(x:is_floating_point())
      leaves[#leaves + 1] = x:is_floating_point() and args[i] or nil
    end
    local y = fn(unpack(args))
    if not y.requires_grad then return y end
    local weights = (tp.arange(0, y:numel(), { device = y:device() }) % 5 - 1.5):type_as(y):view_as(y)
    local grads = tp.grad(y, leaves, { grad_outputs = weights, allow_unused = true })
    for i, leaf in ipairs(leaves) do
      grads[i] = grads[i] or tp.zeros_like(leaf)
    end
    return y:detach(), unpack(grads)
  end
end

---`fn` as a function that gives the gradients of its floating arguments, with their history. The gradient of the result
---depends on the result, so that a linear op's rule is differentiated too.
function harness.recorded_gradients(fn)
  local function gradients(...)
    local args, leaves = { ... }, {}
    for i, x in ipairs(args) do
      if x:is_floating_point() and not x.requires_grad then args[i] = x:detach():requires_grad_() end
      leaves[#leaves + 1] = x:is_floating_point() and args[i] or nil
    end
    local y = fn(unpack(args))
    local grads = tp.grad(y, leaves, { grad_outputs = y:sin() + 2, allow_unused = true, create_graph = true })
    for i, leaf in ipairs(leaves) do
      grads[i] = (grads[i] or 0) + 0 * leaf -- so that even a constant has a history
    end
    return unpack(grads)
  end
  return function(...) return tp.enable_grad(gradients, ...) end
end

---What the plain evaluator gives on the CPU.
local function evaluated(case, form)
  local fn = harness.with_gradients(case.bind(form.sizes))
  return {
    modes.with("device", "cpu", case.eager and fn or tp.compile(fn, { fuse = false }), unpack(inputs.make(case, form))),
  }
end

local function check_results(actual, expected)
  assert.equal(#expected, #actual)
  for i, y in ipairs(actual) do
    assert.equal(expected[i]:dtype(), y:dtype())
    assert.close(y, expected[i], y:is_floating_point() and SINGLE or nil)
  end
end

local function check_against_evaluator(case, form, device)
  check_results(
    { harness.with_gradients(case.bind(form.sizes))(unpack(made(case, form, device))) },
    evaluated(case, form)
  )
end

local function check_empty(case, device)
  if case.empty then
    return assert.error_matches(function() case.bind(EMPTY.sizes)(unpack(made(case, EMPTY, device))) end, case.empty)
  end
  check_value(case, EMPTY, device)
  check_against_evaluator(case, EMPTY, device)
end

---If the call is one method that has an in-place form whose result fits, that form on a copy.
local function in_place_call(case, tensors, y)
  local name, method, rest = case.call:match("^(%a+):([%w_]+)(%b())$")
  for i, x in ipairs(name and tensors or {}) do
    local fits = case.uses[i] == name and x:dtype() == y:dtype() and x:numel() == y:numel()
    if fits and x[method .. "_"] then return ("%s:clone():%s_%s"):format(name, method, rest) end
  end
end

local function check_on_cpu(case)
  local tensors = made(case, ODD, "cpu")
  local y = harness.with_gradients(case.bind(ODD.sizes))
  local differentiable, in_place =
    select("#", y(unpack(tensors))) > 1, in_place_call(case, tensors, (y(unpack(tensors))))
  for _, call in ipairs({ case.call, in_place }) do
    check_value(case, ODD, "cpu", call)
    if differentiable and not case.rounds then
      assert.gradients_match(case.bind(ODD.sizes, call), tensors, { samples = 24 })
      assert.gradients_match(harness.recorded_gradients(case.bind(ODD.sizes, call)), tensors, { samples = 4 })
    end
  end
end

local function check_eager(case, device)
  if device == "cpu" then check_on_cpu(case) end
  check_empty(case, device)
  check_value(case, STRIDED, device)
  check_value(case, NARROW, device)
  check_value(case, LARGE, device)
  check_against_evaluator(case, STRIDED, device)
end

---The values and gradients of many lines from one compiled function, which takes far fewer kernels than one for each.
local function compiled_together(cases, device)
  local named = made({ uses = inputs.NAMES }, LARGE, device)
  for i, name in ipairs(inputs.NAMES) do
    named[name] = named[i]
  end
  return tp.compile(function()
    local results = {}
    for i, case in ipairs(cases) do
      local args = {}
      for at, name in ipairs(case.uses) do
        args[at] = named[name]
      end
      results[i] = not case.eager and { harness.with_gradients(case.bind(LARGE.sizes))(unpack(args)) }
    end
    return results
  end)()
end

---Declares every check of these lines of the table with the spec file's `it`.
function harness.declare(it, cases, device)
  local compiled
  for i, case in ipairs(cases) do
    it(case.call, function()
      check_eager(case, device)
      compiled = compiled or compiled_together(cases, device)
      if compiled[i] then check_results(compiled[i], evaluated(case, LARGE)) end
      compiled[i] = nil
    end)
  end
end

return harness
