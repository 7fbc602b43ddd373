-- Traces the body of a tp.scan, and then its backward pass into the same graph.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local autograd = require "taper.tensor.autograd"
local composite = require "taper.tensor.composite"
local control = require "taper.tensor.control"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local scope = require "taper.tensor.scope"
local tree = require "taper.tensor.tree"

local C, raise = core.C, core.raise

---A tensor's part in a loop: a tp_loop_operand, and what a new tensor for it needs.
---@class taper.ScanPort
---@field input? integer
---@field output? integer
---@field steps? boolean
---@field shape? integer[] of one step
---@field options? taper.TensorOptions
---@field grad? taper.ScanPort in the backward loop

---@class taper.Scan
---@field body ffi.cdata*
---@field length integer
---@field reverse boolean
---@field carries taper.ScanPort[]
---@field xs taper.ScanPort[]
---@field ys taper.ScanPort[]
---@field captured taper.ScanPort[] for the closed-over tensors that require gradients
---@field output any the structure of one step's output
---@field listens boolean whether anything requires gradients
---@field writes boolean whether the body writes storage from outside
---@field failure? string why there is no backward loop; it matters only if a backward pass comes

local scan_body = {}

---A row-major copy, stored as its dtype.
---@param x taper.Tensor
---@return taper.Tensor
local function dense(x) return x:to(x:dtype()):clone() end
scan_body.dense = dense

local function value_of(body, x)
  local value = ffi.new("int[1]")
  core.check(C.tp_body_value, body, handle.pointer("scan", x), value)
  return value[0]
end

---A stand-in for `like`, or with `steps` for one entry of it, and its slot.
local function input(body, like, steps)
  local x = handle.make(C.tp_body_input, body, handle.pointer("scan", like), steps or false)
  return x, { input = value_of(body, x), steps = steps, shape = x:shape(), options = composite.like(x) }
end

local function stacked(body, y)
  local value = value_of(body, modes.no_grad(dense, y))
  return { output = value, steps = true, shape = y:shape(), options = composite.like(y) }
end

local function describe(x) return ("%s %s"):format(x:dtype(), arguments.shape_text(x)) end

local function check_carries(first, next_carry)
  local was, now = tree.tensors(first), tree.tensors(next_carry)
  if #was ~= #now then raise("scan: the carry has %d tensors, but the body returns %d for it", #was, #now) end
  local function same_keys(a, b)
    if type(a) ~= "table" or type(b) ~= "table" then return type(a) == type(b) and (handle.is_tensor(a) or a == b) end
    for key in pairs(arguments.merged(a, b)) do
      if not same_keys(a[key], b[key]) then return false end
    end
    return true
  end
  if not same_keys(first, next_carry) then
    raise("scan: the body must return a carry with the same keys, in which only tensors change")
  end
  for i, x in ipairs(was) do
    if describe(x) ~= describe(now[i]) then
      raise("scan: tensor %d of the carry is %s, but the body returns %s", i, describe(x), describe(now[i]))
    end
  end
  return now
end

---Traces one step backward. The gradient of a closed-over tensor is carried as a running sum. One that is no larger
---than the carry is stacked and summed afterwards instead, which keeps its reductions out of a pointwise loop.
---@param self taper.Scan
local function trace_backward(self, carries, xs, nexts, ys, captured)
  local body, outputs, seeds, targets, slots, widest = self.body, {}, {}, {}, {}, 0
  local function seed(y, slot, steps)
    if not y:is_floating_point() then return end
    local grad
    grad, slot.grad = input(body, modes.no_grad(dense, y))
    slot.grad.steps = steps
    if y.requires_grad then
      outputs[#outputs + 1], seeds[#seeds + 1] = y, grad
    end
  end
  local function target(x, slot)
    if x.requires_grad then
      targets[#targets + 1], slots[#slots + 1] = x, slot
    end
  end
  core.check(C.tp_body_fork, body)
  for i, x in ipairs(carries) do
    seed(nexts[i], self.carries[i])
    target(x, self.carries[i])
    widest = math.max(widest, x:numel())
  end
  local carried = #targets
  for i, y in ipairs(ys) do
    if y.requires_grad then seed(y, self.ys[i], true) end
  end
  for i, x in ipairs(xs) do
    target(x, self.xs[i])
  end
  local sliced = #targets
  for i, x in ipairs(captured) do
    target(x, self.captured[i])
  end
  local passes = autograd.passes -- this one runs no hooks, so a trace need not know of it
  local options = { grad_outputs = seeds, allow_unused = true, retain_graph = true }
  local grads = outputs[1] and autograd.grad(outputs, targets, options) or {}
  autograd.passes = passes
  for i, slot in ipairs(slots) do
    local x, grad = targets[i], grads[i]
    if i <= carried then
      slot.grad.output = value_of(body, grad and dense(grad) or create.zeros(slot.shape, slot.options))
    elseif grad and (i <= sliced or x:numel() <= widest) then
      slot.grad = stacked(body, grad)
    elseif grad then
      local sum
      sum, slot.grad = input(body, dense(composite.widen(grad)))
      slot.grad.output = value_of(body, dense(sum + grad))
    end
  end
end

---Returns the closed-over tensors that require gradients.
---@param self taper.Scan
local function trace(self, fn, first, lasts, xs)
  local body, carries, slices, listens = self.body, {}, {}, false
  for i, x in ipairs(tree.tensors(first)) do
    carries[i], self.carries[i] = input(body, lasts[i])
    carries[i].requires_grad = core.modes.grad and x:is_floating_point()
    listens = listens or x.requires_grad
  end
  local given = tree.map(tree.fill(first, carries), handle.Tensor.clone) -- the body may write into these
  for i, x in ipairs(tree.tensors(xs)) do
    slices[i], self.xs[i] = input(body, x, true)
    slices[i].requires_grad = core.modes.grad and x.requires_grad
    listens = listens or x.requires_grad
  end
  local next_carry, output = fn(given, tree.fill(xs, slices))
  local nexts, ys, captured = check_carries(first, next_carry), tree.tensors(output), {}
  for i, x in ipairs(nexts) do
    self.carries[i].output = value_of(body, modes.no_grad(dense, x))
  end
  for i, y in ipairs(ys) do
    self.ys[i] = stacked(body, y)
  end
  self.output = tree.structure(output)
  repeat
    local x = handle.borrow(C.tp_body_captured(body, #captured))
    captured[#captured + 1], self.captured[#captured + 1] = x, x and { options = composite.like(x) }
  until not x
  self.listens = core.modes.grad and (listens or #captured > 0)
  if self.listens then
    local ok, why = pcall(trace_backward, self, carries, slices, nexts, ys, captured)
    if not ok and tostring(why):find("interrupted") then error(why, 0) end
    self.failure = not ok and tostring(why) or nil
  end
  return captured
end

---The storage from outside that the forward and the backward loop use: lists of {slot, tensor}.
local function outer_storage(body)
  local forward, backward, outer, forked = {}, {}, ffi.new("tp_loop_operand"), ffi.new("bool[1]")
  while true do
    core.attempt(C.tp_body_next_outer, body, outer, forked)
    local x = handle.take(1, { [0] = outer.tensor })[1]
    if not x then return forward, backward end
    table.insert(forked[0] and backward or forward, { { input = outer.input, output = outer.output }, x })
  end
end

---Fills in the body and the slots of `self`.
---@param self taper.Scan
---@param fn function
---@param first any
---@param lasts taper.Tensor[] dense copies of its tensors
---@param xs any
---@return taper.Tensor[] captured the closed-over tensors that require gradients
---@return table forward the storage from outside that the forward loop uses
---@return table backward
function scan_body.trace(self, fn, first, lasts, xs)
  local taps = control.traced_taps
  self.carries, self.xs, self.ys, self.captured = {}, {}, {}, {}
  self.body = ffi.gc(core.pointer(C.tp_body_begin), C.tp_body_free)
  control.traced_taps = {}
  local ok, captured = pcall(scope.scope, trace, self, fn, first, lasts, xs)
  local tapped, status = next(control.traced_taps), C.tp_body_end(self.body)
  control.traced_taps = taps
  if not ok then error(captured, 0) end
  if status ~= 0 then core.fail() end
  if tapped then raise("scan: the body cannot tap %q; make it an output", tapped) end
  return captured, outer_storage(self.body)
end

return scan_body
