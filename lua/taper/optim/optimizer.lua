-- optim.Optimizer, which does all but the arithmetic of an update.
local StateFormat = require "taper.optim.packed"
local arguments = require "taper.internal.arguments"
local autocast = require "taper.amp.autocast"
local class = require "taper.internal.class"
local companions = require "taper.amp.companions"
local core = require "taper.internal.core"
local follow = require("taper.amp.state").follow_one
local group = require "taper.optim.group"
local guards = require "taper.internal.guards"
local handle = require "taper.tensor.handle"
local members = require "taper.nn.members"
local missed = require "taper.optim.missed"
local modes = require "taper.tensor.modes"
local rounding = require "taper.optim.rounding"
local shares = require "taper.internal.shares"
local tp = require "taper.tensor"
local tree = require "taper.tensor.tree"
local update = require "taper.optim.update"

local raise, is_tensor, merged = core.raise, tp.is_tensor, arguments.merged

---For each optimiser, the set of its parameters by members.identity.
local identities = setmetatable({}, { __mode = "k" })

---The tensors that some optimiser was given. A companion among them no longer follows its weight.
local given = setmetatable({}, { __mode = "k" })

local function set(self, key, value)
  if type(self.defaults[key]) ~= "nil" then
    raise("%s: %s is a setting of each group: set param_groups[i].%s%s", self.class_name, key, key,
      key == "lr" and ", or call set_lr" or "")
  end
  rawset(self, key, value)
end

---Make a class with `optim.Optimizer:extend(name, defaults)` and give it `update`. Call the class with a list of
---parameters, or of groups such as `{params = list, lr = 0.1}`, and options.
---@class taper.optim.Optimizer: taper.Class
---@field defaults table<string, any>
---@field ranges table<string, number[]> for a setting: its least value, and the value that it must stay below
---@field companion_settings table<string, any> how a recipe's learned parameters differ from their weight's group
---@field param_groups taper.optim.Group[]
---@field state table<taper.Tensor, table<string, taper.Tensor>> by parameter
---@field update fun(self: table, p: taper.Tensor, grad: taper.Tensor, state: table, hyper: table)
---@field package options table<string, any>
---@field package missed? taper.optim.Missed from the first step on
---@field package steps? taper.Tensor
---@overload fun(parameters: table, options?: table): taper.optim.Optimizer
local Optimizer = class("Optimizer", { __newindex = set }, function(meta, parameters, options, ...)
  local name, defaults = meta.class.class_name, meta.class.defaults
  arguments.no_more(name, "(parameters, options)", ...)
  options = arguments.options(name, options, defaults)
  local self = setmetatable({ param_groups = {}, state = {}, options = options }, meta)
  identities[self] = {}
  if not self.update then raise("%s has no update method", name) end
  if type(parameters) ~= "table" or members.is_module(parameters) then
    raise("%s: expected a list of parameters, such as model:parameters(), or of groups", name)
  end
  if arguments.list(name, "the parameters", parameters) == 0 then
    raise("%s: the list is empty; a module lists only fields made by nn.Parameter", name)
  end
  for _, settings in ipairs(is_tensor(parameters[1]) and { { params = parameters } } or parameters) do
    self:add_param_group(settings)
  end
  return self
end)

Optimizer.defaults = { lr = 1e-3, schedule = arguments.OPTIONAL, state_format = arguments.OPTIONAL, master = true }
Optimizer.companion_settings = { weight_decay = 0 }
Optimizer.ranges = {
  lr = { 0, math.huge },
  eps = { 0, math.huge },
  weight_decay = { 0, math.huge },
  momentum = { 0, math.huge },
  betas = { 0, 1 },
}

local extend = Optimizer.extend

---A class whose options are this one's and `defaults`.
---@param name string
---@param defaults? table<string, any>
---@return any
function Optimizer:extend(name, defaults)
  local subclass = extend(self, name)
  subclass.defaults = merged(tree.map(self.defaults, handle.Tensor.keep), defaults) -- tree.map copies the lists
  return subclass
end

---Adds parameters, with settings that differ from the optimiser's.
---@param settings {params: taper.Tensor[], [string]: any}
function Optimizer:add_param_group(settings)
  local op = self.class_name
  if type(settings) ~= "table" or type(settings.params) ~= "table" or not settings.params[1] then
    raise("%s: a group needs a list of parameters in `params`", op)
  end
  if core.C.tp_tracing() then raise("%s: a compiled function cannot add a group", op) end
  arguments.list(op, "params", settings.params)
  local params, added, values = {}, {}, merged(self.options, settings)
  values.params = nil
  for i, p in ipairs(settings.params) do
    handle.peek(op, p)
    if not p:is_leaf() then raise("%s: parameter %d is the result of an op, so it never gets a gradient", op, i) end
    local identity = members.identity(p)
    if identities[self][identity] then raise("%s: parameter %d of this group is already in another", op, i) end
    if not added[identity] then params[#params + 1] = p:keep() end
    added[identity] = true
  end
  table.insert(self.param_groups, group.new(getmetatable(self).class, params, values))
  identities[self] = merged(identities[self], added)
  for _, p in ipairs(params) do
    self.state[p], given[p] = {}, true
  end
end

local function params_of(settings) return guards.watch(guards.get(settings, "params")) end

local function listed(self)
  local list = {}
  guards.contents(self)
  for _, each in ipairs(self.param_groups) do
    for _, p in ipairs(params_of(each)) do
      list[#list + 1] = p
    end
  end
  return list
end

---The parameters of all groups, and after them those that a recipe has learned for these weights.
---@return taper.Tensor[]
function Optimizer:parameters() return companions.with(listed(self), given) end

---A list of {name, parameter}: the path that a module gave it, else "parameter N".
---@return taper.nn.Named[]
function Optimizer:named_parameters()
  local list = {}
  for i, p in ipairs(self:parameters()) do
    list[i] = { members.paths[p] or "parameter " .. i, p }
  end
  return list
end

---Drops every gradient.
---@param set_to_none? true allowed, as in PyTorch; gradients are never filled with zeros
function Optimizer:zero_grad(set_to_none)
  if set_to_none ~= nil and set_to_none ~= true then core.raise("zero_grad: gradients are dropped, never zeroed") end
  for _, p in ipairs(self:parameters()) do
    p.grad = nil
  end
end

-- ---- The learning rate ----

---How many steps were applied and not skipped, as an int64 scalar on the device.
---@return taper.Tensor
function Optimizer:applied_steps()
  local device = self.param_groups[1].params[1]:device()
  guards.contents(self)
  rawset(self, "steps", self.steps or tp.state(tp.zeros, {}, { dtype = "int64", device = device }))
  return follow(self.steps, device)
end

local function hyper_of(self, settings)
  local hyper, schedule = group.scalars(settings), settings.schedule
  local applied = self:applied_steps():to(hyper.lr:device(), hyper.lr:dtype())
  if schedule then hyper.lr = hyper.lr * schedule(applied) end
  hyper.step = applied + 1
  return setmetatable(hyper, { __index = function(_, key) return key == "options" and settings or settings[key] end })
end

local function group_at(self, index)
  return self.param_groups[arguments.position(self.class_name, "group", index or 1, #self.param_groups)]
end

---The rate of the next step, schedule included, as a scalar on the device.
---@param index? integer the group, 1 by default
---@return taper.Tensor
function Optimizer:current_lr(index)
  return tp.fuse(function() return hyper_of(self, group_at(self, index)).lr:clone() end)
end

---The same as a Lua number. It waits for the device.
---@param index? integer
---@return number
function Optimizer:get_lr(index) return self:current_lr(index):item() end

---Sets the rate that the schedule multiplies, in one group or in all. Nothing recompiles.
---@param lr number|taper.Tensor
---@param index? integer
function Optimizer:set_lr(lr, index)
  for _, settings in ipairs(index and { group_at(self, index) } or self.param_groups) do
    if type(lr) == "cdata" then
      group.scalars(settings).lr:copy_(lr.data)
    else
      settings.lr = lr
    end
  end
end

-- ---- Stepping ----

local function update_all(self)
  local params, steps = listed(self), self:applied_steps()
  rawset(self, "missed", self.missed or missed.new(params))
  missed.count_step(self.missed, params, steps)
  local dither, learning = rounding.dither(steps), {}
  for _, p in ipairs(self:parameters()) do
    learning[p] = true
  end
  for _, settings in ipairs(self.param_groups) do
    local shared, by_counter = hyper_of(self, settings), {}
    for _, p in ipairs(settings.params) do
      local grad, counter = p.grad, missed.counter(self.missed, p)
      if counter and not by_counter[counter] then
        by_counter[counter] = setmetatable(merged(shared, { step = shared.step - counter }), getmetatable(shared))
      end
      if grad then tp.scope(update.parameter, self, p, counter and by_counter[counter] or shared, dither) end
      for _, companion in ipairs(companions.of(p)) do
        local x = companion.tensor
        if learning[x] and not given[x] and x.grad then tp.scope(update.companion, self, companion, p, shared) end
        learning[x] = nil -- weights may share a storage
      end
    end
  end
  steps:add_(1)
  companions.warn_of_strays(given, members.serials)
end

---Updates every parameter that has a gradient. If the device has met a bad index since the last report, it does
---nothing.
function Optimizer:step()
  local function apply() tp.when(tp.indices_valid(self:applied_steps():device()), update_all, self) end
  tp.no_grad(autocast.without, modes.with, "monitor", nil, tp.fuse, shares.updating, self:parameters(), apply)
end

-- ---- State ----

---The state as a flat table of tensors that share its storage: "steps", "groups.G.SETTING" and "state.P.NAME", where P
---counts the parameters; and for those parameters "sizes", their counts of elements, and "missed", a copy of how many
---steps each had no gradient in.
---@return table<string, taper.Tensor>
function Optimizer:state_dict()
  local dict, sizes = { steps = self:applied_steps():detach() }, {}
  for i, settings in ipairs(self.param_groups) do
    group.scalars(settings)
    for name, scalar in pairs(settings.scalars_) do
      dict[("groups.%d.%s"):format(i, name)] = scalar:detach()
    end
  end
  for i, p in ipairs(listed(self)) do
    sizes[i] = p:numel()
    for name, value in pairs(self.state[p]) do
      if not is_tensor(value) then raise("state_dict: state.%s of %s is not a tensor", name, self.class_name) end
      dict[("state.%d.%s"):format(i, name)] = value:detach()
    end
  end
  dict.sizes = tp.tensor(sizes, { dtype = "int64", device = "cpu" })
  local counts = missed.read(self.missed or {}, listed(self), dict.steps)
  dict.missed = tp.tensor(counts, { dtype = "int64", device = "cpu" })
  return dict
end

local function check_dict(dict, own, params)
  if type(dict) ~= "table" then raise("load_state_dict: expected a table, got %s", arguments.describe(dict)) end
  for _, name in ipairs(arguments.sorted_keys(own)) do
    local optional = name:find("^state%.") or name == "missed"
    if not dict[name] and not optional then raise("load_state_dict: %s is missing", name) end
  end
  for _, name in ipairs(arguments.sorted_keys(dict)) do
    local p = params[tonumber(tostring(name):match("^state%.(%d+)%..")) or 0]
    if not own[name] and not p then raise("load_state_dict: this optimiser has no %s", name) end
    handle.peek("load_state_dict: " .. name, dict[name])
    if own[name] then members.check_fit(name, own[name], dict[name]) end
  end
  if not tp.equal(dict.sizes:to("cpu"), own.sizes) then
    local index = dict.sizes:to("cpu"):ne(own.sizes):long():argmax():item() + 1
    local now, was = params[index]:numel(), dict.sizes[index]:item()
    raise("load_state_dict: parameter %d has %d elements, but had %d", index, now, was)
  end
end

---"missed" for a state dict without it. Beside Adam's moments, a parameter with no state has missed every step. The
---others go on from the shared count.
local function inferred_missed(dict, count)
  local has_state, is_adam, counts = {}, false, {}
  for name in pairs(dict) do
    has_state[tonumber(name:match("^state%.(%d+)%.")) or 0] = true
    is_adam = is_adam or name:find("%.exp_avg_sq$") ~= nil
  end
  for i = 1, count do
    counts[i] = is_adam and not has_state[i] and dict.steps:item() or 0
  end
  return counts
end

---The dict with each parameter's state as its group keeps it.
local function in_own_formats(self, dict)
  local result, states, index = {}, {}, 0
  for name, x in pairs(dict) do
    local prefix, key = name:match("^(state%.%d+%.)(.+)$")
    if prefix then states[prefix] = merged(states[prefix] or {}, { [key] = x }) else result[name] = x end
  end
  for _, settings in ipairs(self.param_groups) do
    for _, p in ipairs(settings.params) do
      index = index + 1
      local prefix = ("state.%d."):format(index)
      for key, x in pairs(StateFormat.adapt(settings.format_ or nil, states[prefix] or {}, p)) do
        if key ~= "master" or settings.master ~= false then result[prefix .. key] = x end
      end
    end
  end
  return result
end

---Takes the state from such a table, in place where it exists already. Wide state is packed if there is a
---`state_format`. After an error nothing has changed.
---@param dict table<string, taper.Tensor>
function Optimizer:load_state_dict(dict)
  local own, params = self:state_dict(), listed(self)
  check_dict(dict, own, params)
  local counts = dict.missed and dict.missed:totable() or inferred_missed(dict, #params)
  dict = in_own_formats(self, dict)
  for _, name in ipairs(arguments.sorted_keys(merged(own, dict))) do
    local index, key = name:match("^state%.(%d+)%.(.+)$")
    local p, source = params[tonumber(index)], dict[name]
    if own[name] and source then
      own[name]:copy_(source)
    elseif p then
      self.state[p][key] = source and tp.state(function() return source:detach():to(p:device()):clone() end)
    end
  end
  rawset(self, "missed", dict.steps:item() > 0 and (self.missed or {}) or nil)
  if self.missed then missed.write(self.missed, params, self:applied_steps(), counts) end
  for _, settings in ipairs(self.param_groups) do
    group.read_back(settings)
  end
end

return arguments.strict(Optimizer)
