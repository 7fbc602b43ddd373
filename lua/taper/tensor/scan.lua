-- tp.scan: a loop whose body is traced once. Backward is a second loop, which walks the steps the other way and
-- computes each again from the carry that it started with.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local autograd = require "taper.tensor.autograd"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local scan_body = require "taper.tensor.scan_body"
local scope = require "taper.tensor.scope"
local shapes = require "taper.tensor.shape"
local tree = require "taper.tensor.tree"

local C, raise, dense = core.C, core.raise, scan_body.dense

---One loop's operands.
local Loop = {}
Loop.__index = Loop

---@param scan taper.Scan
local function new_loop(scan) return setmetatable({ scan = scan, written = {} }, Loop) end

function Loop:add(slot, x)
  self[#self + 1] = { slot, x }
  return x
end

---Adds a new tensor with an entry for each step.
function Loop:stack(slot)
  return self:add(slot, create.empty({ self.scan.length, unpack(slot.shape) }, slot.options))
end

---Adds storage from outside. If the body writes it, a copy is carried, and then written back under any tp.when.
function Loop:use(slot, x)
  if slot.output < 0 then return self:add(slot, x) end
  self.written[#self.written + 1] = { x, self:add(slot, x:clone()) }
end

function Loop:run(reversed)
  local operands = ffi.new("tp_loop_operand[?]", #self)
  for i, operand in ipairs(self) do
    local slot = operand[1]
    operands[i - 1] = { handle.pointer("scan", operand[2]), slot.input or -1, slot.output or -1, slot.steps or false }
  end
  core.check(C.tp_body_loop, self.scan.body, self.scan.length, reversed, #self, operands)
  for _, pair in ipairs(self.written) do
    pair[1]:copy_(pair[2])
  end
end

---Returns the outputs, and with `saves` the operands from which the backward loop computes each step again.
---@param self taper.Scan
local function run_forward(self, lasts, xs, outer, saves)
  local loop, outputs, saved = new_loop(self), {}, {}
  local function save_history(value, x)
    if not saves then return end
    local history = loop:stack({ output = value, steps = true, shape = x:shape(), options = composite.like(x) })
    saved[#saved + 1] = { { input = value, steps = true }, history }
  end
  for i, slot in ipairs(self.carries) do
    outputs[i] = loop:add(slot, lasts[i])
    save_history(slot.input, lasts[i])
  end
  for i, slot in ipairs(self.xs) do
    saved[#saved + 1] = { { input = slot.input, steps = true }, loop:add(slot, xs[i]) }
  end
  for _, operand in ipairs(outer) do
    local slot, x = unpack(operand)
    loop:use(slot, x)
    if slot.output < 0 then
      saved[#saved + 1] = operand
    else
      save_history(slot.input, x)
    end
  end
  for _, slot in ipairs(self.ys) do
    outputs[#outputs + 1] = loop:stack(slot)
  end
  loop:run(self.reverse)
  self.writes = #loop.written > 0
  return outputs, saved
end

---The gradient of each carry, input and closed-over tensor, by position.
---@param self taper.Scan
local function run_backward(self, grads, saved, outer)
  local loop, found = new_loop(self), {}
  local function zeros(slot) return create.zeros(slot.shape, slot.options) end
  for _, operand in ipairs(saved) do
    loop:add(unpack(operand))
  end
  for _, operand in ipairs(outer) do
    loop:use(unpack(operand))
  end
  for i, slot in ipairs(self.carries) do
    found[i] = slot.grad and loop:add(slot.grad, grads[i] and dense(grads[i]) or zeros(slot))
  end
  for i, slot in ipairs(self.ys) do
    local grad = grads[#self.carries + i]
    if slot.grad then
      loop:add(slot.grad, grad and dense(grad) or zeros(slot):expand({ self.length, unpack(slot.shape) }))
    end
  end
  for i, slot in ipairs(self.xs) do
    found[#self.carries + i] = slot.grad and loop:stack(slot.grad)
  end
  local before = #self.carries + #self.xs
  for i, slot in ipairs(self.captured) do
    local grad = slot.grad
    found[before + i] = grad and (grad.steps and loop:stack(grad) or loop:add(grad, zeros(grad)))
  end
  loop:run(not self.reverse)
  for i, slot in ipairs(self.captured) do
    if slot.grad and slot.grad.steps then found[before + i] = found[before + i]:sum(1) end
  end
  return found
end

---The outputs of the same loop in Lua, whose every op is on the tape.
---@param self taper.Scan
local function unrolled(self, fn, carry, xs)
  local steps = {}
  for step = 1, self.length do
    local t = self.reverse and self.length + 1 - step or step
    local next_carry, y = fn(tree.map(carry, handle.Tensor.clone), tree.map(xs, function(x) return x[t] end))
    carry = next_carry
    for i, x in ipairs(tree.tensors(y)) do
      steps[i] = steps[i] or {}
      steps[i][t] = x
    end
  end
  local outputs = tree.tensors(carry)
  for _, list in ipairs(steps) do
    outputs[#outputs + 1] = shapes.stack(list)
  end
  return outputs
end

---Gives the outputs their history. `given` holds the first carry and `xs`, and `outer` what only backward uses.
---@param self taper.Scan
local function attach(self, fn, given, captured, outputs, saved, outer)
  local skeleton, as_before = tree.structure({ given, saved }), autograd.same_modes()
  tree.map(outer, handle.Tensor.keep) -- it is state, which may change in between
  local function closure(pass, grads, kept, wanted)
    local arguments_kept, operands = unpack(tree.fill(skeleton, kept))
    if core.modes.grad then
      if self.writes then raise("scan: a body that writes or draws random numbers has no second derivative") end
      local again = as_before(function() return unrolled(self, fn, arguments_kept[1], arguments_kept[2]) end)
      return autograd.redirect(pass, again, grads)
    end
    if self.failure then error(self.failure, 0) end
    local found = scope.fuse(run_backward, self, grads, operands, outer)
    for i = 1, #wanted do
      if wanted[i] and found[i] then autograd.answer(pass, i, found[i]) end
    end
  end
  return autograd.record(closure, tree.tensors({ given, captured }), outputs, tree.tensors({ given, saved }))
end

local function length_of(xs, asked)
  local length = asked and arguments.integer("scan", "the length", asked)
  for i, x in ipairs(xs) do
    if x:dim() == 0 then raise("scan: input %d has no dimension to walk along", i) end
    if length and #x ~= length then
      raise("scan: the length is %d, but input %d has shape %s", length, i, arguments.shape_text(x))
    end
    length = #x
  end
  if not length then raise("scan: needs a tensor to walk along, or the option length") end
  if length < 0 then raise("scan: the length must not be negative, got %d", length) end
  return length
end

local function run(fn, first, xs, options)
  xs = tree.map(xs, function(x) return x end) -- so that no table is shared with `first`
  local slices = tree.tensors(xs)
  local self = { length = length_of(slices, options.length), reverse = options.reverse }
  local lasts = modes.no_grad(tree.map, tree.tensors(first), dense)
  local captured, forward, backward = scan_body.trace(self, fn, first, lasts, xs)
  local start = self.listens and tree.map(first, handle.Tensor.clone) -- `first` may change before backward
  local outputs, saved = modes.no_grad(run_forward, self, lasts, slices, forward, self.listens)
  if self.listens then outputs = attach(self, fn, { start, xs }, captured, outputs, saved, backward) end
  return tree.fill(first, outputs), tree.fill(self.output, { unpack(outputs, #lasts + 1) })
end

local OPTIONS = { reverse = false, length = arguments.optional("number") }

---Runs `carry, y = fn(carry, x)` for each entry `x` along dimension 1 of `xs`. Returns the last carry, and the `y` of
---all steps stacked. Each of the three is a tensor, a table of them or nil. `fn` is traced once, like a compiled
---function, and gradients also reach the tensors that it closes over.
---@param fn fun(carry: any, x: any): any, any
---@param first any the first carry; the body keeps its shapes and dtypes
---@param xs any
---@param options? {reverse?: boolean, length?: integer} `reverse` walks from the end; `length` stands in for `xs`
---@return any last
---@return any ys
local function scan(fn, first, xs, options)
  if type(fn) ~= "function" and not (type(fn) == "table" and getmetatable(fn)) then
    raise("scan: the body must be a function, not %s", arguments.describe(fn))
  end
  return scope.scope(run, fn, first, xs, arguments.options("scan", options, OPTIONS))
end

return { scan = scan }
