-- Modules that hold or reshape, and compute nothing of their own.
local Module = require "taper.nn.module"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local members = require "taper.nn.members"

local nn = {}

---A list of modules, which `#`, `ipairs` and indexing reach. It takes them as arguments or as one list.
---@class taper.nn.ModuleList: taper.nn.Module
---@overload fun(...): taper.nn.Module
nn.ModuleList = Module:extend("ModuleList")

---@param ... taper.nn.Module|taper.nn.Module[]
function nn.ModuleList:init(...)
  local list, count = { ... }, select("#", ...)
  if count == 1 and type(list[1]) == "table" and not getmetatable(list[1]) then
    list, count = list[1], #list[1]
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

---Calls its modules, or plain functions, in order. Each gets the output of the one before, and any further arguments.
---@class taper.nn.Sequential: taper.nn.ModuleList
---@overload fun(...): taper.nn.Module
nn.Sequential = nn.ModuleList:extend("Sequential")

---@param x any
---@param ... any
---@return any
function nn.Sequential:forward(x, ...)
  for _, layer in ipairs(self) do
    x = layer(x, ...)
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
