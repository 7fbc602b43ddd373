-- nn.Module, the base of every layer and model.
local arguments = require "taper.internal.arguments"
local call = require("taper.nn.call").module
local class = require "taper.internal.class"
local companions = require "taper.amp.companions"
local control = require "taper.tensor.control"
local core = require "taper.internal.core"
local guards = require "taper.internal.guards"
local handle = require "taper.tensor.handle"
local members = require "taper.nn.members"
local modes = require "taper.tensor.modes"
local shares = require "taper.internal.shares"

local raise, is_module = core.raise, members.is_module

-- Named fields live in `fields_`, so that each read passes through the guards and a trace depends on it. List entries
-- stay in the object itself, for `#` and `ipairs`.
local function get(self, key)
  local value = guards.get(self.fields_, key)
  guards.watch(self)
  if type(value) ~= "nil" then return shares.read(guards.watch(value)) end
  if key == "activation_dtype" then return self.inner_.activation_dtype end
  return getmetatable(self).class[key]
end

-- Guards what `get` does not see: the list entries, and the methods and settings of the class.
local function watch(self)
  guards.contents(getmetatable(self).class)
  for i = 1, #self + 1 do
    guards.watch(guards.get(self, i))
  end
end

local function set(self, key, value)
  local holder = type(key) == "number" and self or self.fields_
  local old = rawget(holder, key)
  if handle.is_tensor(value) and value.role_ == 0 then
    if handle.is_tensor(old) and old.role_ ~= 0 then
      raise("%s: %q needs an nn.Parameter or an nn.Buffer; to change its values, use copy_", self.class_name, key)
    end
    rawset(holder, key, value)
  else
    guards.set(holder, key, value)
  end
  self.inner_.checked = nil
  local is_member = type(value) == "table" or handle.is_tensor(value) and value.role_ ~= 0
  if is_member and not old then self.inner_.additions = (self.inner_.additions or 0) + 1 end -- for members.own's guard
  if is_module(old) then members.disown(self, tostring(key), old) end
  if holder == self and is_module(value) then return members.adopt_child(self, tostring(key), value) end -- an append
  if type(value) == "table" then members.adopt(self) end
end

local function describe(self, open)
  local lines = {}
  open[self] = true
  for _, member in ipairs(members.own(self)) do
    if is_module(member[2]) and not open[member[2]] then
      lines[#lines + 1] = ("\n(%s): %s"):format(member[1], describe(member[2], open))
    end
  end
  open[self] = nil
  local children = table.concat(lines):gsub("\n", "\n  ")
  return ("%s(%s%s%s)"):format(self.class_name, self:extra_repr(), children, #lines > 0 and "\n" or "")
end

---A layer or a model. Make a class with `nn.Module:extend(name)`, give it `init` and `forward`, and call it.
---@class taper.nn.Module: taper.Class
---@field training boolean
---@field activation_dtype? taper.Dtype of the latest call
---@field fields_ table
---@field inner_ table
---@field [string|integer] any
---@overload fun(...): any
local Module = class("Module", {
  __index = get,
  __newindex = set,
  __call = call,
  __watch = watch,
  __tostring = function(self) return shares.without_gathering(describe, self, {}) end,
}, function(meta, ...)
  local self = setmetatable({ fields_ = { training = true }, inner_ = { link = {} } }, meta)
  self:init(...)
  members.adopt(self)
  return self
end)

---What printing shows of this module besides its class and its children.
---@return string
function Module:extra_repr() return "" end

-- ---- Members ----

local function values(list)
  for i, member in ipairs(list) do
    list[i] = member[2]
  end
  return list
end

---A list of {path, parameter} in sorted path order. A tied weight comes once, under its first path.
---@return taper.nn.Named[]
function Module:named_parameters()
  local list = members.distinct(members.all(self), members.PARAMETER)
  for _, member in ipairs(list) do
    members.paths[member[2]] = member[1]
  end
  return list
end

---A list of {path, buffer}.
---@return taper.nn.Named[]
function Module:named_buffers() return members.distinct(members.all(self), members.BUFFER) end

---A list of {path, module}: this one, with the path "", and all under it.
---@return taper.nn.Named[]
function Module:named_modules()
  local list = members.distinct(members.all(self))
  table.insert(list, 1, { "", self })
  return list
end

---A list of {name, module} of the modules that this one holds itself.
---@return taper.nn.Named[]
function Module:named_children() return members.distinct(members.own(self)) end

---The parameters in sorted path order, each once.
---@return taper.Tensor[]
function Module:parameters() return values(self:named_parameters()) end

---The buffers in sorted path order, each once.
---@return taper.Tensor[]
function Module:buffers() return values(self:named_buffers()) end

---This module and all under it.
---@return taper.nn.Module[]
function Module:modules() return values(self:named_modules()) end

---The modules that this one holds itself.
---@return taper.nn.Module[]
function Module:children() return values(self:named_children()) end

---How many numbers the parameters hold.
---@return integer
function Module:num_parameters()
  local count = 0
  for _, p in ipairs(self:parameters()) do
    count = count + p:numel()
  end
  return count
end

local function named_tensors(self)
  local list = self:named_parameters()
  for _, member in ipairs(self:named_buffers()) do
    list[#list + 1] = member
  end
  return list
end

-- ---- State ----

---The parameters and buffers by path, sharing their storage. A tied weight comes once, and one that only another
---rank holds not at all.
---@return table<string, taper.Tensor>
function Module:state_dict()
  local dict = {}
  for _, member in ipairs(named_tensors(self)) do
    if not shares.is_absent(member[2]) then dict[member[1]] = member[2]:detach() end
  end
  return dict
end

local function counted_from(first, path)
  if first == 1 then return path end
  return (path:gsub("[^.]+", function(key) return key:find("^%d+$") and tostring(key + first - 1) end))
end

---The tensor that each name of `dict` stands for, the paths that it lacks, and the names that stand for nothing.
local function match_state(self, dict, lists_from)
  local targets, found, missing, unexpected = {}, {}, {}, {}
  for _, member in ipairs(members.all(self)) do
    local name = counted_from(lists_from, member[1])
    if not is_module(member[2]) and type(dict[name]) ~= "nil" then
      targets[name], found[members.identity(member[2])] = member[2], true
    end
  end
  for _, name in ipairs(arguments.sorted_keys(dict)) do
    if not targets[name] then unexpected[#unexpected + 1] = tostring(name) end
  end
  for _, member in ipairs(named_tensors(self)) do
    local needed = not (found[members.identity(member[2])] or shares.is_absent(member[2]))
    if needed then missing[#missing + 1] = counted_from(lists_from, member[1]) end
  end
  return targets, missing, unexpected
end

local function same_values(a, b)
  if core.C.tp_tracing() then return true end -- a trace has no values to compare
  b = b:to(a:device(), a:dtype())
  return a:eq(b):logical_or(a:isnan():logical_and(b:isnan())):all():item()
end

---Copies values into the parameters and buffers; a tied weight may come under any of its paths. A wrong shape is an
---error, and so is a missing or unknown name unless `strict` is false. After an error nothing has changed.
---@param dict table<string, taper.Tensor>
---@param options? {strict?: boolean, lists_from?: 0|1} with `lists_from = 0`, paths count list entries as PyTorch does
---@return {missing_keys: string[], unexpected_keys: string[]}
function Module:load_state_dict(dict, options)
  local op = "load_state_dict"
  options = arguments.options(op, options, { strict = true, lists_from = 1 })
  if options.lists_from ~= 0 and options.lists_from ~= 1 then raise("%s: lists_from must be 0 or 1", op) end
  if type(dict) ~= "table" then raise("%s: expected a table of tensors, got %s", op, arguments.describe(dict)) end
  local targets, missing, unexpected = match_state(self, dict, options.lists_from)
  if options.strict and #missing + #unexpected > 0 then
    local _, others_missing, others_unexpected = match_state(self, dict, 0)
    local hint = #others_missing + #others_unexpected < #missing + #unexpected
    raise("%s: missing {%s}, unexpected {%s}%s", op, table.concat(missing, ", "), table.concat(unexpected, ", "),
      hint and "; these paths count list entries from 0, so pass lists_from = 0" or "")
  end
  local names, first_name = arguments.sorted_keys(targets), {}
  for _, name in ipairs(names) do
    members.check_fit(name, targets[name], dict[name])
    local tied = first_name[members.identity(targets[name])]
    if tied and not same_values(dict[tied], dict[name]) then
      raise("%s: %s and %s differ, but are one tied weight here", op, tied, name)
    end
    first_name[members.identity(targets[name])] = tied or name
  end
  for _, name in ipairs(names) do
    if not shares.is_absent(targets[name]) then modes.no_grad(targets[name].copy_, targets[name], dict[name]) end
  end
  return { missing_keys = missing, unexpected_keys = unexpected }
end

local function convert(x, target)
  local casts = arguments.is_dtype(target)
  if casts and (members.uncast[x] or not x:is_floating_point()) then return end
  local stored = shares.is_absent(x) and x:as_strided({}, {}) or x -- one NaN stands for another rank's weight
  local grad, converted = x.grad, stored:to(target)
  if rawequal(converted, stored) then return end
  if not rawequal(stored, x) then converted = converted:expand(x:shape()) end
  if x:stored_dtype() == "hif8" and casts then converted = x:to_dtype(target) end
  core.check(core.C.tp_rebind, handle.pointer("to", x), handle.pointer("to", converted))
  x.grad = grad and grad:to(target)
end

---Moves the parameters and buffers to a device, casts the floating ones to a dtype, or both. They stay the same
---objects, so ties and optimisers follow.
---@param target string
---@param other? string
---@return self
function Module:to(target, other)
  if not arguments.is_dtype(target) then
    arguments.device("to", target)
  elseif not core.C.tp_dtype_is_float(arguments.dtype("to", target)) then
    raise("to: a module's dtype must be floating, not %s", target)
  end
  for _, member in ipairs(named_tensors(self)) do
    control.state(modes.no_grad, convert, member[2], target)
  end
  return other and self:to(other) or self
end

local function copy_of(value, copies)
  if type(value) ~= "table" and not handle.is_tensor(value) then return value end
  local key = handle.is_tensor(value) and members.identity(value) or value
  if copies[key] then return copies[key] end
  if handle.is_tensor(value) then
    copies[key] = value.role_ == 0 and value or members.copy(value)
  elseif is_module(value) or not getmetatable(value) then
    copies[key] = {}
    for name, field in next, value do
      copies[key][name] = name == "inner_" and { link = {}, recompute = field.recompute, hooks = field.hooks }
        or copy_of(field, copies)
    end
    setmetatable(copies[key], getmetatable(value))
  end
  return copies[key] or value
end

---A copy with parameters, buffers, submodules and plain tables of its own, and no gradients. Ties stay ties. Functions,
---hooks, other tensors and other objects are shared.
---@return self
function Module:clone()
  local copy = copy_of(self, {})
  members.adopt(copy)
  return copy
end

---Puts this module and all under it in training mode, or with false in evaluation mode.
---@param on? boolean
---@return self
function Module:train(on)
  if on ~= nil and type(on) ~= "boolean" then raise("train: expected true or false, got %s", arguments.describe(on)) end
  for _, module in ipairs(self:modules()) do
    guards.set(module.fields_, "training", on ~= false)
  end
  return self
end

---Turns dropout off, and makes batch norms use their running statistics.
---@return self
function Module:eval() return self:train(false) end

---Drops every parameter's gradient.
---@param set_to_none? true allowed, as in PyTorch; gradients are never filled with zeros
function Module:zero_grad(set_to_none)
  if set_to_none ~= nil and set_to_none ~= true then core.raise("zero_grad: gradients are dropped, never zeroed") end
  for _, p in ipairs(companions.with(self:parameters())) do
    p.grad = nil
  end
end

---Unfreezes the parameters, or with false freezes them.
---@param on? boolean
---@return self
function Module:requires_grad_(on)
  for _, p in ipairs(self:parameters()) do
    p:requires_grad_(on)
  end
  return self
end

---Calls `fn(module, path)` for this module and all under it.
---@param fn fun(module: taper.nn.Module, path: string)
---@return self
function Module:apply(fn)
  for _, member in ipairs(self:named_modules()) do
    fn(member[2], member[1])
  end
  return self
end

---Makes calls keep only their inputs for backward, which runs `forward` again: see tp.recompute.
---@param on? boolean true by default
---@return self
function Module:set_recompute(on)
  if on ~= nil then arguments.typed("set_recompute", "the argument", on, "boolean") end
  guards.set(self.inner_, "recompute", on ~= false or nil)
  return self
end

-- ---- Hooks ----

-- A list of hooks is never changed, only replaced, so that one guard covers it.
local function replace_hooks(self, without, with)
  local hooks = {}
  for _, hook in ipairs(guards.get(self.inner_, "hooks") or {}) do
    if hook ~= without then hooks[#hooks + 1] = hook end
  end
  hooks[#hooks + 1] = with
  guards.set(self.inner_, "hooks", hooks[1] and hooks)
end

local function add_hook(self, kind, fn)
  if type(fn) ~= "function" then raise("a hook must be a function, not %s", arguments.describe(fn)) end
  local hook = { kind = kind, fn = fn }
  replace_hooks(self, nil, hook)
  return { remove = function() replace_hooks(self, hook) end }
end

---Calls `hook(module, inputs)` before each forward, with the inputs in a list. What it returns replaces them.
---@param hook fun(module: taper.nn.Module, inputs: any[]): ...
---@return {remove: fun()}
function Module:register_forward_pre_hook(hook) return add_hook(self, "before", hook) end

---Calls `hook(module, inputs, output, ...)` after each forward. What it returns replaces the outputs.
---@param hook fun(module: taper.nn.Module, inputs: any[], ...): ...
---@return {remove: fun()}
function Module:register_forward_hook(hook) return add_hook(self, "after", hook) end

---Calls `hook(module, grad)` with the gradient of each output. A tensor that it returns replaces it.
---@param hook fun(module: taper.nn.Module, grad: taper.Tensor): taper.Tensor?
---@return {remove: fun()}
function Module:register_backward_hook(hook) return add_hook(self, "backward", hook) end

arguments.strict(Module)

---Makes the fields. Each class has its own, and it is for that one to refuse arguments.
function Module.init() end

return Module
