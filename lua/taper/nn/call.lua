-- What happens around `forward` when a module is called.
local autocast = require "taper.amp.autocast"
local autograd = require "taper.tensor.autograd"
local core = require "taper.internal.core"
local guards = require "taper.internal.guards"
local handle = require "taper.tensor.handle"
local members = require "taper.nn.members"
local nvtx = require "taper.cuda.nvtx"
local tree = require "taper.tensor.tree"

local C, modes = core.C, core.modes

local call = {}

---The module whose `forward` is running.
---@type taper.nn.Module?
local running

local function first_floating(...)
  for i = 1, select("#", ...) do
    local value = select(i, ...)
    if handle.is_tensor(value) and value:is_floating_point() then return value end
  end
end

local function choose_dtype(module, ...)
  local inner, dtype = module.inner_, autocast.dtype()
  local input = not dtype and first_floating(...)
  if input then
    dtype = input:dtype()
    inner.checked = inner.checked or members.distinct(members.own(module), members.PARAMETER)
    for _, member in ipairs(inner.checked) do
      if member[2]:dtype() ~= dtype then
        core.raise(
          "%s: the parameter %q is %s but the input is %s; convert one with :to, or use amp.autocast",
          module.class_name,
          member[1],
          member[2]:dtype(),
          dtype
        )
      end
    end
  end
  inner.activation_dtype = dtype
end

local function forward(module, ...)
  choose_dtype(module, ...)
  if not module.forward then core.raise("%s has no forward method", module.class_name) end
  if guards.get(module.inner_, "recompute") then return autograd.recompute(module.forward, module, ...) end
  return module:forward(...)
end

local function replaced(values, ...) return type((...)) == "nil" and values or tree.pack(...) end

local function forward_with_hooks(module, hooks, ...)
  local function each(kind, fn)
    for _, hook in ipairs(hooks) do
      if hook.kind == kind then fn(hook.fn) end
    end
  end
  local inputs = tree.pack(...)
  each("before", function(fn) inputs = replaced(inputs, fn(module, inputs)) end)
  local outputs = tree.pack(forward(module, tree.unpack(inputs)))
  each("after", function(fn) outputs = replaced(outputs, fn(module, inputs, tree.unpack(outputs))) end)
  each("backward", function(fn)
    for _, output in ipairs(tree.tensors(outputs)) do
      if output.requires_grad then output:register_hook(function(grad) return fn(module, grad) end) end
    end
  end)
  return tree.unpack(outputs)
end

local function run(module, ...)
  local hooks = guards.get(module.inner_, "hooks")
  if hooks then return forward_with_hooks(module, hooks, ...) end
  return forward(module, ...)
end

local function leave(caller, place, ok, ...)
  nvtx.pop()
  running, core.layer, modes.place = caller, caller and caller.inner_.link, place
  if not ok then error((...), 0) end
  return ...
end

---Calls `fn(module, ...)` in the place of the module's `forward`: recipes, probes and errors see the module as running.
---@param module taper.nn.Module
---@param fn function
---@param ... any
---@return any ...
function call.within(module, fn, ...)
  local caller, place = running, modes.place
  if caller and not members.place(module) then members.adopt(caller) end -- it may have been put in a plain table
  if not caller and C.tp_tracing() then members.all(module) end -- guards the members that `forward` reaches by upvalues
  nvtx.push(module.class_name .. " forward")
  running, core.layer, modes.place = module, module.inner_.link, members.place(module) or place
  return leave(caller, place, pcall(fn, module, ...))
end

---@param module taper.nn.Module
---@param ... any
---@return any ...
function call.module(module, ...) return call.within(module, run, ...) end

---Whether this is a module whose call does nothing but `method`, with no hook or recompute around it.
---@param module any
---@param method function
---@return boolean
function call.is_only(module, method)
  local inner = type(module) == "table" and module.forward == method and module.inner_
  return inner and not guards.get(inner, "hooks") and not guards.get(inner, "recompute") or false
end

return call
