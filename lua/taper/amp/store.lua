-- What a recipe keeps from step to step: the histories of delayed scales, learned parameters and counts of misfits.
local arguments = require "taper.internal.arguments"
local companions = require "taper.amp.companions"
local control = require "taper.tensor.control"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local guards = require "taper.internal.guards"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local scales = require "taper.precision.scales"
local scope = require "taper.tensor.scope"
local state = require "taper.amp.state"

---@nodoc
---@class taper.amp.Store
---@field histories table<string, table<string, taper.Tensor>> by "LAYER.OPERAND"
---@field primed table<string, boolean> the histories that are known to hold an amax
---@field learned table<string, taper.amp.Companion> by name
---@field initialized table<string, boolean> those of them that have their first value
---@field counts? table<string, taper.Tensor>
local Store = {}
Store.__index = Store

---@return taper.amp.Store
function Store.new()
  return setmetatable({ histories = {}, primed = {}, learned = {}, initialized = {} }, Store)
end

-- ---- Delayed scales ----

---The tensors of one history, which are made on first use.
---@param key string
---@param fields taper.amp.Fields
---@param device? string
---@return table<string, taper.Tensor>
function Store:history(key, fields, device)
  self.histories[key] = self.histories[key] or state.new(fields, device)
  return device and state.follow(self.histories[key], device) or self.histories[key]
end

---Marks the histories as primed once they all hold an amax, so that the step is traced again only once. That is
---for the very next step, as it is in a run that resumes there.
---@return string? change
function Store:prime()
  for key, own in pairs(self.histories) do
    local function holds() return scales.usable(own.history:amax()):logical_or(scales.usable(own.latest)):any() end
    if not self.primed[key] and not scope.fuse(holds):item() then return end
  end
  for key in pairs(self.histories) do
    self.primed[key] = true
  end
  return "every history of amaxes has one now"
end

---Drops the amaxes that the last step left, because it was skipped.
function Store:forget_step()
  for _, key in ipairs(arguments.sorted_keys(self.histories)) do
    self.histories[key].latest:zero_()
  end
end

-- ---- Learned parameters ----

local function first_value(init)
  if type(init) == "function" then init = modes.no_grad(init) end
  if type(init) ~= "number" and not handle.is_tensor(init) then
    local what = "a number, a tensor, or a function that gives one"
    core.raise("parameter: the first value must be %s, not %s", what, arguments.describe(init))
  end
  return init
end

local function new_parameter(self, key, value, device)
  local function make()
    local shape = handle.is_tensor(value) and value:shape() or {}
    local x = create.full(shape, type(value) == "number" and value or 0, { dtype = "float32", device = device })
    return x:requires_grad_(true)
  end
  self.learned[key] = companions.new(key, control.state(make))
end

local function write(self, key, value)
  local x = self.learned[key].tensor
  modes.no_grad(x.copy_, x, value)
end

---A first value that is a tensor may have no values yet, in a trace. So the step itself writes it, and the guard on
---that makes the next call trace again without the write.
---@param key string
---@param init any
---@param owner {storage: integer, device: string} the layer's weight
---@return taper.Tensor
function Store:parameter(key, init, owner)
  if not self.initialized[key] then
    local value = first_value(init)
    if not self.learned[key] then new_parameter(self, key, value, owner.device) end
    if type(value) == "number" then
      self.initialized[key] = true
    else
      write(self, key, value)
      guards.set(self.initialized, key, true)
    end
  end
  companions.attach(self.learned[key], owner.storage)
  return state.follow_one(self.learned[key].tensor, owner.device)
end

---The learned parameters, in the order of their keys.
---@return taper.Tensor[]
function Store:parameters()
  local list = {}
  for i, key in ipairs(arguments.sorted_keys(self.learned)) do
    list[i] = self.learned[key].tensor
  end
  return list
end

-- ---- Misfits ----

local COUNTS = { changed = { value = 0, dtype = "int64" }, total = { value = 0, dtype = "int64" } }

---Adds to the counts on the device.
---@param changed taper.Tensor
---@param total integer
function Store:count_misfits(changed, total)
  self.counts = state.follow(self.counts or state.new(COUNTS, changed:device()), changed:device())
  self.counts.changed:add_(changed:long())
  self.counts.total:add_(total)
end

---How many values folding changed, and of how many.
---@return integer, integer
function Store:misfits()
  if not self.counts then return 0, 0 end
  return self.counts.changed:item(), self.counts.total:item()
end

-- ---- Saving ----

---The histories and learned parameters, by key.
---@return table<string, taper.Tensor>
function Store:state_dict()
  local dict = {}
  for key, tensors in pairs(self.histories) do
    for field, x in pairs(tensors) do
      dict[key .. "." .. field] = x:detach()
    end
  end
  for key, companion in pairs(self.learned) do
    if self.initialized[key] then dict[key] = companion.tensor:detach() end
  end
  return dict
end

local function check_learned(self, dict)
  for _, key in ipairs(arguments.sorted_keys(arguments.merged(self.learned, dict))) do
    local own, given = self.learned[key] and self.learned[key].tensor, dict[key]
    if not handle.is_tensor(given) then core.raise("load_state_dict: the tensor %s is missing", key) end
    local shape = arguments.shape_text(given)
    if own and arguments.shape_text(own) ~= shape then
      core.raise("load_state_dict: %s has shape %s, not %s", key, shape, arguments.shape_text(own))
    end
  end
end

---Takes them from such a table.
---@param dict table<string, taper.Tensor>
---@param fields table<string, taper.amp.Fields|false> of the history that each key belongs to; false for a parameter
function Store:load(dict, fields)
  check_learned(self, dict)
  for key, tensors in pairs(self.histories) do
    self.primed[key] = nil
    for _, x in pairs(tensors) do
      x:zero_()
    end
  end
  for key, x in pairs(dict) do
    if fields[key] then
      local history, field = key:match("^(.*)%.(%a+)$")
      self:history(history, fields[key] --[[@as table]])[field]:copy_(x)
    else
      if not self.learned[key] then new_parameter(self, key, x, x:device()) end
      write(self, key, x)
      self.initialized[key] = true
    end
  end
  self:prime() -- a first step's kernels sum in another order, so a resumed run must not take them
end

return Store
