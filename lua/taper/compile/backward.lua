-- A compiled function under eager autograd. When its results leave the trace with their history, their backward pass is
-- traced too, as a second program, and each call becomes one node of the tape.
local ffi = require "ffi"
local autograd = require "taper.tensor.autograd"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local handle = require "taper.tensor.handle"
local programs = require "taper.compile.programs"

local C = core.C

local backward = {}

---@class taper.CompiledBackward
---@field outputs integer[] which results have gradients
---@field inputs (integer|taper.Tensor)[] what gets one: an argument by position, or a captured tensor
---@field lent integer how many further results the forward program gives for this one
---@field watched taper.Tensor[] captured storage that must not change in between
---@field program? ffi.cdata*
---@field failure? string why there is no program; it matters only if a backward pass comes

local function pick(list, positions)
  local picked = {}
  for i, position in ipairs(positions) do
    picked[i] = type(position) == "number" and list[position] or position
  end
  return picked
end

---Whether an error says nothing about the function, so that the next call should trace again.
local function is_transient(message) return message:find("out of [host ]*memory") or message:find("interrupted") end

---@param plan taper.CompiledBackward
local function trace_pass(plan, stand_ins, results, options)
  local outputs = pick(results, plan.outputs)
  local seeds = programs.begin(C.tp_trace_fork, outputs)
  local ok, found =
    pcall(autograd.grad, outputs, pick(stand_ins, plan.inputs), { grad_outputs = seeds, allow_unused = true })
  if not ok then
    C.tp_trace_abandon()
    if is_transient(tostring(found)) then error(found, 0) end
    plan.failure = found --[[@as string]]
    return
  end
  local reached, grads = {}, {}
  for i, input in ipairs(plan.inputs) do
    if found[i] then
      reached[#reached + 1], grads[#grads + 1] = input, found[i]
    end
  end
  plan.inputs, plan.program = reached, programs.finish(grads, options)
end

---Traces the backward pass, if a result has one, and appends to `results` what that reads of the forward pass.
---@param stand_ins taper.Tensor[]
---@param results taper.Tensor[]
---@param options ffi.cdata*
---@return taper.CompiledBackward?
function backward.trace(stand_ins, results, options)
  local plan = { outputs = {}, inputs = {}, lent = 0, watched = {} }
  local count, pointers = handle.pointers("compile", core.modes.grad and results or {})
  local found = ffi.new("bool[?]", count)
  core.check(C.tp_trace_find_differentiable, count, pointers, found)
  for i = 1, count do
    if found[i - 1] then plan.outputs[#plan.outputs + 1] = i end
  end
  if #plan.outputs == 0 then return nil end
  for i, x in ipairs(stand_ins) do
    if x.requires_grad then plan.inputs[#plan.inputs + 1] = i end
  end
  for _, x in ipairs(programs.borrow_all(C.tp_trace_captured)) do
    if x.requires_grad then plan.inputs[#plan.inputs + 1] = x:keep() end
  end
  if #plan.inputs == 0 then return nil end
  trace_pass(plan, stand_ins, results, options)
  for _, x in ipairs(programs.borrow_all(C.tp_trace_lent, true)) do
    results[#results + 1], plan.lent = x, plan.lent + 1
  end
  for i, x in ipairs(programs.borrow_all(C.tp_trace_lent, false)) do
    plan.watched[i] = x:keep()
  end
  return plan
end

---The gradient in the row-major, aligned form that the program was traced for.
local function as_traced(grad, like)
  if not grad then return create.zeros(like.shape, like.options) end
  grad = grad:detach()
  return grad:is_contiguous() and grad:storage_offset() == 0 and grad:view(like.shape) or grad:clone()
end

---Gives a run's `results` their history, in place.
---@param plan taper.CompiledBackward
---@param arguments taper.Tensor[]
---@param results taper.Tensor[]
function backward.attach(plan, arguments, results)
  local outputs, saved, likes = pick(results, plan.outputs), {}, {}
  for i = 1, plan.lent do
    saved[i] = results[#results - plan.lent + i]
  end
  for _, x in ipairs(plan.watched) do
    saved[#saved + 1] = x
  end
  for i, y in ipairs(outputs) do
    likes[i] = { shape = y:shape(), options = { dtype = y:dtype(), device = y:device() } }
  end
  local function closure(pass, grads, kept)
    if plan.failure then error(plan.failure, 0) end
    local tensors = {}
    for i, like in ipairs(likes) do
      tensors[i] = as_traced(grads[i], like)
    end
    for i = 1, plan.lent do
      tensors[#tensors + 1] = kept[i]
    end
    for i, grad in ipairs(programs.run(plan.program, tensors, #plan.inputs)) do
      autograd.answer(pass, i, grad)
    end
  end
  for i, y in ipairs(autograd.record(closure, pick(arguments, plan.inputs), outputs, saved)) do
    results[plan.outputs[i]] = y
  end
end

return backward
