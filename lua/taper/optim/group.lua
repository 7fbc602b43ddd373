-- A group of parameters with its settings. Numeric settings are mirrored on the device, so changing one recompiles
-- nothing; a trace that reads a setting as a Lua value depends on it.
local StateFormat = require "taper.optim.packed"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local follow = require("taper.amp.state").follow_one
local guards = require "taper.internal.guards"
local tp = require "taper.tensor"

local raise = core.raise

local group = {}

---Reads and writes like a table of `params` and the optimiser's options: `opt.param_groups[1].lr = 1e-4`.
---@class taper.optim.Group
---@field params taper.Tensor[]
---@field class_ table the optimiser's
---@field values_ table<string, any>
---@field lists_ table<string, number[]> the settings that are lists, as the device has them
---@field scalars_ table<string, taper.Tensor> by setting, such as "lr" or "betas.1"; made on first use
---@field format_ taper.optim.StateFormat|false
---@field [string] any

local function is_numeric(value)
  return type(value) == "number" or type(value) == "table" and type(value[1]) == "number"
end

---Calls `fn(name, number)` for each number of a setting, and returns the results in the setting's form.
local function map_numbers(key, value, fn)
  if type(value) == "number" then return fn(key, value) end
  local results = {}
  for i, number in ipairs(value) do
    results[i] = fn(key .. "." .. i, number)
  end
  return results
end

local function copied(value) return type(value) == "table" and arguments.merged(value) or value end

local function check_setting(class, key, value)
  local op, default = class.class_name, class.defaults[key]
  arguments.options(op, { [key] = value }, class.defaults)
  if key == "schedule" and value and type(value) ~= "function" then
    raise("%s: the schedule must be a function of the step count, not %s", op, arguments.describe(value))
  end
  if not is_numeric(default) then return end
  if type(value) ~= type(default) or type(value) == "table" and arguments.list(op, key, value) ~= #default then
    raise("%s: %s must be %s", op, key, type(default) == "number" and "a number" or "a list of " .. #default)
  end
  map_numbers(key, value, function(name, number)
    local range = class.ranges[key] or { -math.huge, math.huge }
    if type(number) ~= "number" or not (number >= range[1] and number < range[2]) then
      raise("%s: %s must be at least %g and below %g, not %s", op, name, range[1], range[2], arguments.describe(number))
    end
  end)
end

local function mirror(self, key, value)
  map_numbers(key, value, function(name, number)
    if self.scalars_[name] then self.scalars_[name]:copy_(number) end
  end)
end

local Group = {}

function Group:__index(key) return guards.watch(guards.get(self.values_, key)) end

function Group:__newindex(key, value)
  if key == "state_format" or key == "master" then
    raise("%s: %s is fixed when the group is made", self.class_.class_name, key)
  end
  check_setting(self.class_, key, value)
  if not is_numeric(value) then return guards.set(self.values_, key, value) end
  if core.C.tp_tracing() then group.scalars(self) end
  mirror(self, key, value)
  self.values_[key], self.lists_[key] = copied(value), type(value) == "table" and copied(value) or nil
end

---@param class table
---@param params taper.Tensor[]
---@param values table<string, any> every setting
---@return taper.optim.Group
function group.new(class, params, values)
  local lists = {}
  for key, value in pairs(values) do
    check_setting(class, key, value)
    if type(value) == "table" and is_numeric(value) then
      values[key], lists[key] = copied(value), copied(value)
    end
  end
  local self = { params = params, class_ = class, values_ = values, lists_ = lists, scalars_ = {} }
  self.format_ = values.state_format and StateFormat.new(class.class_name, values.state_format) or false
  return setmetatable(self, Group)
end

---Sends the device any list that was edited in place, as by `betas[1] = 0.8`, which no metamethod sees.
local function mirror_edited_lists(self)
  for key, sent in pairs(self.lists_) do
    local list = self.values_[key]
    for i = 1, math.max(#sent, #list) do
      if list[i] ~= sent[i] then
        check_setting(self.class_, key, list)
        tp.state(mirror, self, key, list)
        self.lists_[key] = copied(list)
        break
      end
    end
  end
end

---The numeric settings as scalars on the parameters' device.
---@param self taper.optim.Group
---@return table<string, any>
function group.scalars(self)
  mirror_edited_lists(self)
  guards.before_replay(self, mirror_edited_lists)
  local first, scalars, settings = self.params[1], self.scalars_, {}
  local like = { dtype = first:dtype() == "float64" and "float64" or "float32", device = first:device() }
  for _, key in ipairs(arguments.sorted_keys(self.values_)) do
    if is_numeric(self.values_[key]) then
      settings[key] = map_numbers(key, self.values_[key], function(name, number)
        scalars[name] = scalars[name] or tp.state(tp.tensor, number, like)
        return follow(scalars[name], like.device)
      end)
    end
  end
  return settings
end

---Brings the Lua values in line with the device's, after those were loaded. One that rounds to the same stays.
---@param self taper.optim.Group
function group.read_back(self)
  for key, value in pairs(self.values_) do
    if is_numeric(value) then
      self.values_[key] = map_numbers(key, value, function(name, number)
        local scalar = self.scalars_[name]
        return scalar:eq(tp.full_like(scalar, number)):item() and number or scalar:item()
      end)
      self.lists_[key] = self.lists_[key] and copied(self.values_[key])
    end
  end
end

return group
