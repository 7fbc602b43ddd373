-- Copies rows to other places, and sums them back. Both directions are gathers and each is the other's gradient, so
-- nothing is added atomically, and results repeat.
local autograd = require "taper.tensor.autograd"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local ops = require("taper.tensor.pointwise").ops
local scope = require "taper.tensor.scope"

local row_map = {}

---@class taper.RowMap
---@field sources taper.Tensor (copies): the row that each copy is of
---@field places taper.Tensor (rows, copies of each): where those are
---@field filled? taper.Tensor (copies): false for one that is zeros instead
---@field placed? taper.Tensor (rows): false for one that has no copies

local function masked(x, kept) return kept and ops.where(kept:unsqueeze(2), x, 0) or x end

local function copied(x, map) return masked(x:index_select(1, map.sources), map.filled) end

local function summed(copies, map)
  local sum = copies:index_select(1, map.places:select(2, 1))
  for i = 2, map.places:size(2) do
    sum = composite.widen(sum) + copies:index_select(1, map.places:select(2, i))
  end
  return masked(sum:to(copies:dtype()), map.placed)
end

local function direction(move, opposite)
  return autograd.custom_op({
    forward = function(saved, x, map)
      saved.map = map
      return scope.fuse(move, x, map)
    end,
    backward = function(saved, grad) return row_map[opposite](grad, saved.map) end,
  })
end

---From (rows, width) to (copies, width).
---@type fun(x: taper.Tensor, map: taper.RowMap): taper.Tensor
row_map.spread = direction(copied, "combine")

---From (copies, width) to (rows, width).
---@type fun(copies: taper.Tensor, map: taper.RowMap): taper.Tensor
row_map.combine = direction(summed, "spread")

---The shorter matrix whose rows the graph being recorded copied to make `x`, if any, and a map to spread it by.
---@param x taper.Tensor
---@return taper.Tensor? original, taper.RowMap map with no `places`
function row_map.origin(x)
  local pointers = handle.Pointers(3)
  core.attempt(core.C.tp_row_origin, handle.pointer("rows", x), pointers)
  local original, sources, filled = unpack(handle.take(3, pointers))
  return original, { sources = sources, filled = filled }
end

return row_map
