-- Modules that hold or reshape, and compute nothing of their own.
local Module = require "taper.nn.module"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local members = require "taper.nn.members"
local pointwise = require "taper.tensor.pointwise"

local nn = {}

---A list of modules, which `#`, `ipairs` and indexing reach. It takes them as arguments or as one list.
---@class taper.nn.ModuleList: taper.nn.Module
---@overload fun(...): taper.nn.Module
nn.ModuleList = Module:extend("ModuleList")

---@param ... taper.nn.Module|taper.nn.Module[]
function nn.ModuleList:init(...)
  local list, count = { ... }, select("#", ...)
  if count == 1 and type(list[1]) == "table" and not getmetatable(list[1]) then
    list, count = list[1], arguments.list(self.class_name, "the layers", list[1])
  end
  for i = 1, count do
    self:append(list[i])
  end
end

---@param layer taper.nn.Module|function
---@return self
function nn.ModuleList:append(layer)
  if not members.is_module(layer) and type(layer) ~= "function" then
    core.raise(
      "%s: entry %d must be a module or a function, not %s",
      self.class_name,
      #self + 1,
      arguments.describe(layer)
    )
  end
  self[#self + 1] = layer
  return self
end

---Calls its modules, or plain functions, in order. Each gets the output of the one before, and as many of the further
---arguments as it takes.
---@class taper.nn.Sequential: taper.nn.ModuleList
---@overload fun(...): taper.nn.Module
nn.Sequential = nn.ModuleList:extend("Sequential")

---Pointwise ops share one function, whose parameters do not tell how many operands each takes.
local OPERANDS = {}
for name, row in pairs(pointwise.rows) do
  OPERANDS[pointwise.ops[name]] = row.arity
end

local further_arguments

local function most_arguments(layers)
  local most = 0
  for _, layer in ipairs(layers) do
    most = math.max(most, further_arguments(layer))
  end
  return most
end

---How many arguments a layer takes after its input. One of the user's gets them all, as any Lua function does.
function further_arguments(layer)
  if members.is_module(layer) and layer.forward == nn.Sequential.forward then return most_arguments(layer) end
  local fn = members.is_module(layer) and layer.forward or layer
  fn = arguments.original(fn)
  if OPERANDS[fn] then return OPERANDS[fn] - 1 end
  local info = type(fn) == "function" and core.is_own(fn) and debug.getinfo(fn, "u")
  if not info or info.isvararg then return math.huge end
  return math.max(info.nparams - (members.is_module(layer) and 2 or 1), 0)
end

---@param x any
---@param ... any
---@return any
function nn.Sequential:forward(x, ...)
  local count, further = select("#", ...), { ... }
  local taken = count > 0 and math.min(count, most_arguments(self)) or 0
  if self[1] then arguments.no_more(self.class_name, "the arguments of its layers", select(taken + 1, ...)) end
  for i = 1, table.maxn(self) do
    local layer = self[i] or core.raise("%s: entry %d is nil; use table.remove to take a layer out", self.class_name, i)
    x = layer(x, unpack(further, 1, taken > 0 and math.min(taken, further_arguments(layer)) or 0))
  end
  return x
end

---Joins the dimensions from `first` (2 by default) to `last` (-1).
---@class taper.nn.Flatten: taper.nn.Module
---@overload fun(first?: integer, last?: integer): taper.nn.Module
nn.Flatten = Module:extend("Flatten")

---@param first? integer
---@param last? integer
function nn.Flatten:init(first, last)
  self.first, self.last = first or 2, last or -1
end

---@param x taper.Tensor
---@return taper.Tensor
function nn.Flatten:forward(x) return x:flatten(self.first, self.last) end

return nn
