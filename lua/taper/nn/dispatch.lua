-- Takes tokens to their experts and back. Each pair of a token and one of its experts gets a row, and the rows are
-- sorted by expert.
local core = require "taper.internal.core"
local groups = require "taper.tensor.groups"
local handle = require "taper.tensor.handle"
local tp = require "taper.tensor"

---@class taper.nn.Dispatch
---@field load taper.Tensor (experts): the tokens that each got
---@field counts taper.Tensor (experts): the rows of each, with any padding
---@field tokens taper.RowMap from the tokens to the rows
---@field pairs taper.RowMap from the pairs, in the order of `chosen`, to the rows

local function dispatch(chosen, experts, multiple)
  local like = { dtype = "int64", device = chosen:device() }
  local keys = handle.make(core.C.tp_check_index, handle.pointer("Experts", chosen:flatten()), experts)
  local sources = keys:argsort()
  local bounds = keys:index_select(1, sources):searchsorted(tp.arange(0, experts + 1, like))
  local ends = bounds:narrow(1, 2, experts)
  local load = ends - bounds:narrow(1, 1, experts)
  local places, counts, filled = sources:scatter(1, sources, tp.arange(0, #keys, like)), load, nil
  if multiple then
    local padding = groups.padding(ends, #keys, multiple)
    sources, places = sources:index_select(1, padding.map.sources), padding.map.places:index_select(1, places)
    counts, filled = padding.counts, padding.map.filled
  end
  return {
    load = load,
    counts = counts,
    tokens = { sources = sources:floor_divide(chosen:size(2)), places = places:view(chosen:shape()), filled = filled },
    pairs = { sources = sources, places = places:view({ #keys, 1 }), filled = filled },
  }
end

---@param chosen taper.Tensor (tokens, active), from 0
---@param experts integer
---@param multiple? integer pads each expert's rows with zeros to a multiple of this
---@return taper.nn.Dispatch
return function(chosen, experts, multiple) return tp.fuse(dispatch, chosen, experts, multiple) end
