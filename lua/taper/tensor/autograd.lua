-- Backward passes, and the Lua code that they pause for: custom gradients, hooks and recomputes.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local scope = require "taper.tensor.scope"
local tree = require "taper.tensor.tree"

local C, raise, peek, pointer, is_tensor = core.C, core.raise, handle.peek, handle.pointer, handle.is_tensor

---@class taper.Tensor
local Tensor = handle.Tensor

local autograd = {}

-- ---- Fields ----

function handle.getters.grad(x) return handle.borrow(C.tp_grad(peek("grad", x))) end
function handle.setters.grad(x, grad)
  core.check(C.tp_set_grad, pointer("grad", x), grad and pointer("grad", grad) or nil)
end
function handle.getters.requires_grad(x) return C.tp_requires_grad(peek("requires_grad", x)) end
function handle.setters.requires_grad(x, on)
  on = arguments.typed("requires_grad", "the value", on or false, "boolean")
  core.check(C.tp_set_requires_grad, pointer("requires_grad", x), on)
end
function handle.getters.data(x) return x:detach() end

function handle.setters.data(x, source)
  if x:stored_dtype() ~= "hif8" then return core.check(C.tp_rebind, pointer("data", x), pointer("data", source)) end
  modes.no_grad(x.copy_, x, source)
end

---The same storage with no history.
---@return taper.Tensor
function Tensor:detach() return handle.make(C.tp_detach, pointer("detach", self)) end

---Sets `requires_grad`.
---@param on? boolean true by default
---@return taper.Tensor self
function Tensor:requires_grad_(on)
  peek("requires_grad_", self)
  self.requires_grad = type(on) == "nil" or on
  return self
end

---Whether no recorded op made it. Only leaves get a `.grad`.
---@return boolean
function Tensor:is_leaf() return C.tp_is_leaf(peek("is_leaf", self)) end

-- ---- Tokens: the numbers by which the tape names Lua closures ----

---@alias taper.Resume fun(pass: ffi.cdata*, grads: taper.Tensor[], saved: taper.Tensor[], wanted: boolean[])

---@type table<integer, taper.Resume>
local closures, last_token = {}, 0

---For each leaf that has had a hook, by handle.identity: a number that changes when one is added or removed.
---@type table<number, integer>
autograd.hook_revisions = {}
local hooked_leaves, last_revision = {}, 0 -- by token

local function drop_released()
  repeat
    local token = C.tp_released_token()
    if hooked_leaves[token] then autograd.hook_revisions[hooked_leaves[token]] = nil end
    closures[token], hooked_leaves[token] = nil, nil
  until token == 0
end

core.after_sweep = drop_released

-- An unused token. Its closure is stored once the core has taken it, since only then will the core release it.
local function new_token()
  drop_released()
  repeat
    last_token = last_token % 2 ^ 30 + 1
  until not closures[last_token]
  return last_token
end

---Puts a node on the tape that pauses for `closure`, and returns the outputs with it as their history.
---@param closure taper.Resume
---@param inputs taper.Tensor[]
---@param outputs taper.Tensor[]
---@param saved taper.Tensor[]
---@param recompute? boolean
---@return taper.Tensor[]
function autograd.record(closure, inputs, outputs, saved, recompute)
  local _, input_pointers = handle.pointers("custom_op", inputs)
  local _, output_pointers = handle.pointers("custom_op", outputs)
  local _, saved_pointers = handle.pointers("custom_op", saved)
  core.anchor({ input_pointers, saved_pointers })
  local token = new_token()
  local node =
    ffi.new("tp_custom_node", token, #inputs, #outputs, #saved, input_pointers, output_pointers, saved_pointers)
  node.recompute = recompute or false
  core.attempt(C.tp_record_custom, node)
  closures[token] = closure
  return handle.take(#outputs, output_pointers)
end

---@param pass ffi.cdata*
---@param input integer from 1
---@param grad taper.Tensor
function autograd.answer(pass, input, grad)
  core.check(C.tp_backward_answer, pass, input - 1, pointer("backward", grad))
end

local function seed(pass, x, grad)
  core.check(C.tp_backward_seed, pass, pointer("backward", x), grad and pointer("backward", grad) or nil)
end

-- ---- Passes ----

local function resume(pass, pause)
  local grads, saved, wanted =
    handle.take(pause.grad_count, pause.grads), handle.take(pause.saved_count, pause.saved), {}
  for i = 1, pause.input_count do
    wanted[i] = pause.wanted[i - 1]
  end
  closures[pause.token](pass, grads, saved, wanted)
end

local function drive(pass, outputs, grads, target_count)
  for i, x in ipairs(outputs) do
    seed(pass, x, grads[i])
  end
  local pause = ffi.new("tp_pause")
  while true do
    core.check(C.tp_backward_run, pass, pause)
    if pause.token == 0 then break end
    scope.scope(resume, pass, pause)
  end
  local results = {}
  for i = 1, target_count do
    results[i] = handle.borrow(C.tp_backward_result(pass, i - 1))
  end
  return results
end

---How many backward passes have started. By this a trace knows whether its function ran one.
autograd.passes = 0

local function run_pass(outputs, grads, inputs, retain_graph, create_graph, early_leaves)
  local pass = core.pointer(C.tp_backward_new, retain_graph, handle.pointers("grad", inputs))
  if create_graph then C.tp_backward_create_graph(pass) end
  if early_leaves then C.tp_backward_early_leaves(pass) end
  autograd.passes = autograd.passes + 1
  local grad, autocast = core.modes.grad, core.modes.autocast
  core.modes.grad, core.modes.autocast = create_graph, -1
  return core.finally(function()
    core.modes.grad, core.modes.autocast = grad, autocast
    C.tp_backward_free(pass)
    drop_released()
  end, drive, pass, outputs, grads, #inputs)
end

---Adds this tensor's gradient to the `.grad` of every leaf that it depends on.
---@param grad? taper.Tensor|{retain_graph: boolean} needed unless the tensor has one element
---@param options? {retain_graph: boolean}
function Tensor:backward(grad, options)
  if type(grad) == "table" then
    arguments.no_more("backward", "its options last", options)
    grad, options = nil, grad
  end
  options = arguments.options("backward", options, { retain_graph = false })
  run_pass({ self }, { grad }, {}, options.retain_graph, false)
end

---Like `loss:backward()`, but each leaf's hooks run as soon as its gradient is known, and not at the end.
---@nodoc
---@param loss taper.Tensor
function autograd.backward_with_early_leaves(loss) run_pass({ loss }, {}, {}, false, false, true) end

---@class taper.GradOptions
---@field grad_outputs? taper.Tensor|taper.Tensor[] the gradient of each output; needed unless it has one element
---@field create_graph? boolean give the results a history, so that they can be differentiated in turn
---@field retain_graph? boolean allow another pass through the same ops; by default only with `create_graph`
---@field allow_unused? boolean

local GRAD = {
  grad_outputs = arguments.optional("tensor", "table"),
  create_graph = false,
  retain_graph = arguments.optional("boolean"),
  allow_unused = false,
}

---The gradients of `outputs` with respect to `inputs`, as a list, leaving every `.grad` alone. An input that no
---gradient reaches is an error, or with `allow_unused` a nil.
---@param outputs taper.Tensor|taper.Tensor[]
---@param inputs taper.Tensor|taper.Tensor[]
---@param options? taper.GradOptions
---@return taper.Tensor[]
function autograd.grad(outputs, inputs, options)
  local function listed(value) return type(value) == "table" and value or { value } end
  options = arguments.options("grad", options, GRAD)
  if options.retain_graph == nil then options.retain_graph = options.create_graph end
  local seeds = listed(options.grad_outputs)
  outputs, inputs = listed(outputs), listed(inputs)
  if arguments.list("grad", "the inputs", inputs) == 0 then raise("grad: no inputs were given") end
  if arguments.list("grad", "the outputs", outputs) == 0 then raise("grad: no outputs were given") end
  for key in pairs(seeds) do -- a nil is allowed here, for an output with one element
    if not outputs[key] then raise("grad: there is no output for grad_outputs[%s]", arguments.describe(key)) end
  end
  local grads = run_pass(outputs, seeds, inputs, options.retain_graph, options.create_graph)
  for i = 1, options.allow_unused and 0 or #inputs do
    if not grads[i] then raise("grad: the outputs do not depend on input %d; pass allow_unused = true for a nil", i) end
  end
  return grads
end

---Calls `hook(grad)` with this tensor's whole gradient in each backward pass. A tensor that it returns replaces it.
---@param hook fun(grad: taper.Tensor): taper.Tensor?
---@return {remove: fun()}
function Tensor:register_hook(hook)
  if type(hook) ~= "function" then raise("register_hook: expected a function, got %s", arguments.describe(hook)) end
  local active, token = { hook }, new_token()
  core.attempt(C.tp_add_hook, pointer("register_hook", self), token)
  closures[token] = function(pass, grads)
    local replacement = active[1] and active[1](grads[1])
    if replacement then autograd.answer(pass, 1, replacement) end
  end
  core.end_call(nil)
  hooked_leaves[token] = self:is_leaf() and handle.identity(self) or nil
  local function revise()
    last_revision = last_revision + 1
    if hooked_leaves[token] then autograd.hook_revisions[hooked_leaves[token]] = last_revision end
  end
  revise()
  return {
    remove = function()
      active[1] = nil
      revise()
    end,
  }
end

-- ---- Custom gradients ----

local function zeros_like(x)
  local shape, options = x:shape(), { dtype = x:dtype(), device = x:device() }
  return function() return create.zeros(shape, options) end
end

---Under create_graph, gives a constant gradient a history. Whatever backward records from it then has one too, so the
---core can take an answer with none for a dead end.
local function with_history(grad)
  if not (core.modes.grad and grad and grad:is_floating_point()) or grad.requires_grad then return grad end
  return grad:detach():requires_grad_()
end

---@class taper.CustomOpOptions
---@field forward function
---@field backward function
---@field materialize_grads? boolean with false, an output that no gradient reached gives backward nil, not zeros
---@field once_differentiable? boolean with true, a second derivative through the op is an error

local ANY = arguments.OPTIONAL
local CUSTOM_OP = { forward = ANY, backward = ANY, materialize_grads = true, once_differentiable = false }

---An op with a gradient of your own. `forward(saved, ...)` runs without recording, and puts in the table `saved` what
---`backward(saved, grad, ...)` needs. That gets one gradient per output, and returns one per argument, nil where there
---is none. In both, `saved.needs_grad[i]` says whether argument i wants one. A tensor inside a table gets none.
---
---Under `create_graph`, backward runs with gradients on, and the saved arguments and results have their history. A
---second derivative that needs any other saved tensor is an error.
---@param definition taper.CustomOpOptions
---@return fun(...): taper.Tensor, ...
function autograd.custom_op(definition)
  definition = arguments.options("custom_op", definition, CUSTOM_OP)
  local forward, backward = definition.forward, definition.backward
  if type(forward) ~= "function" or type(backward) ~= "function" then
    raise("custom_op: forward and backward must be functions")
  end

  local function run(...)
    local inputs, positions, needs_grad, listens = {}, {}, {}, false
    for i = 1, select("#", ...) do
      local value = select(i, ...)
      needs_grad[i] = core.modes.grad and is_tensor(value) and value.requires_grad
      listens = listens or needs_grad[i]
      if core.modes.grad and is_tensor(value) then
        inputs[#inputs + 1], positions[#inputs + 1] = value, i
      end
    end
    local saved = { needs_grad = needs_grad }
    local results = tree.pack(modes.no_grad(forward, saved, ...))
    if not listens then return tree.unpack(results) end

    local outputs, zeros, skeleton, place = tree.tensors(results), {}, tree.structure(saved), core.modes.place
    for i, y in ipairs(outputs) do
      zeros[i] = zeros_like(y)
    end
    local function differentiate(pass, grads, kept)
      for i = 1, #zeros do
        grads[i] = with_history(grads[i] or definition.materialize_grads and zeros[i]() or nil)
      end
      local recorded = core.modes.grad and not definition.once_differentiable
      local answers = { modes.with("grad", recorded, backward, tree.fill(skeleton, kept), unpack(grads, 1, #zeros)) }
      for input, position in ipairs(positions) do
        if needs_grad[position] and answers[position] then autograd.answer(pass, input, answers[position]) end
      end
    end
    local function closure(...) modes.with("place", place, differentiate, ...) end
    return tree.unpack(tree.fill(results, autograd.record(closure, inputs, outputs, tree.tensors(saved))))
  end
  return run
end

local function with_modes(values, index, fn)
  if index > #modes.replayed then return fn() end
  return modes.with(modes.replayed[index], values[index], with_modes, values, index + 1, fn)
end

---Gives a function that calls its argument under the modes that hold now.
---@return fun(fn: function): ...
function autograd.same_modes()
  local values = {}
  for i, name in ipairs(modes.replayed) do
    values[i] = modes.get(name)
  end
  return function(fn) return with_modes(values, 1, fn) end
end

---Hands the gradients of a paused node on to `outputs`, which stand for its own.
---@param pass ffi.cdata*
---@param outputs taper.Tensor[]
---@param grads taper.Tensor[]
function autograd.redirect(pass, outputs, grads)
  for i, y in ipairs(outputs) do
    if grads[i] and y.requires_grad then seed(pass, y, grads[i]) end
  end
end

---Calls `fn` and notes its value in the journal and in the `outer` ones; or, in a recompute's second run, takes the
---next value from `replay` instead.
local function through(journal, fn)
  if not journal then return fn() end
  if journal.replay then
    journal.at = journal.at + 1
    return journal.replay[journal.at]
  end
  local value = through(journal.outer, fn)
  journal.at = journal.at + 1
  journal[journal.at] = value
  return value
end

---Calls `fn` and returns its one value; but the second run of a tp.recompute gets the first run's value instead. For
---code that updates state. Tensors in the value must be kept.
---@generic T
---@param fn fun(): T
---@return T
function autograd.remember(fn) return through(modes.get("journal"), fn) end

---Calls `fn(...)` keeping only its arguments for backward, which runs it again with the same modes and random numbers.
---The mode "recomputing" is true in that second run.
---@param fn function
---@param ... any
---@return any ...
function autograd.recompute(fn, ...)
  if not core.modes.grad then return fn(...) end
  local args, as_before = tree.pack(...), autograd.same_modes()
  local saved, skeleton = tree.tensors(args), tree.structure(args)
  local device = saved[1] and saved[1]:device() or modes.get("device")
  saved[#saved + 1] = create.random_state(device):clone()
  local journal = { outer = modes.get("journal"), at = 0 }
  local results = tree.pack(scope.scope(modes.with, "journal", journal, modes.no_grad, fn, ...))

  local function again(kept)
    local copies = tree.fill(skeleton, kept)
    return tree.tensors({ modes.with("recomputing", true, modes.enable_grad, fn, tree.unpack(copies)) })
  end

  local function closure(pass, grads, kept)
    local stream = create.random_state(device)
    local current = stream:clone()
    C.tp_trace_fence()
    stream:copy_(kept[#kept])
    local outputs = core.finally(
      function() stream:copy_(current) end,
      as_before,
      function() return modes.with("journal", { replay = journal, at = 0 }, again, kept) end
    )
    autograd.redirect(pass, outputs, grads)
  end
  return tree.unpack(tree.fill(results, autograd.record(closure, {}, tree.tensors(results), saved, true)))
end

return autograd
