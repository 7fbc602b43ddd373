-- Groups of rows whose sizes are on the device, so that no shape may depend on them: their ends, their padding to whole
-- tiles, and their products composed of ordinary ops.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local handle = require "taper.tensor.handle"
local ops = require("taper.tensor.pointwise").ops
local row_map = require "taper.tensor.row_map"
local scope = require "taper.tensor.scope"

local groups = {}

local RIGHT = { right = true }

---Where each group ends. Bad counts are reported as a bad index is, and leave every group empty.
---@param counts taper.Tensor
---@param rows integer
---@param multiple? integer that each count must be of
---@return taper.Tensor int32
function groups.ends(counts, rows, multiple)
  return scope.fuse(function()
    local sizes = counts:long()
    local ends = sizes:cumsum(1)
    local valid = sizes:ge(0):logical_and(sizes:le(rows)):logical_and(ends:le(rows))
    if multiple then valid = valid:logical_and(sizes:remainder(multiple):eq(0)) end
    valid = handle.make(core.C.tp_check_counts, handle.pointer("grouped_matmul", valid:all()))
    return ops.where(valid, ends, 0):int()
  end)
end

---The group of each of `count` tiles of `height` rows, or the number of groups for a tile past the last.
---@param ends taper.Tensor
---@param height integer
---@param count integer
---@return taper.Tensor
function groups.of_tiles(ends, height, count)
  local firsts = create.arange(0, count * height, height, { dtype = ends:dtype(), device = ends:device() })
  return ends:searchsorted(firsts, RIGHT)
end

---Groups that each start at a tile, in as many tiles as any counts could need.
---@class taper.Padding
---@field map taper.RowMap to the padded rows
---@field counts taper.Tensor the padded rows of each group
---@field owners taper.Tensor the group of each tile; the last for those left over

local function pad(ends, rows, height)
  local last, like = #ends - 1, { device = ends:device() }
  local tiles = math.min(rows, math.floor((rows + #ends * (height - 1)) / height))
  local counts = ends - ends:narrow(1, 1, last):pad({ 1, 0 }):long()
  local padded = (counts + (height - 1)):floor_divide(height) * height
  local padded_ends = padded:cumsum(1)
  local shifts = (padded_ends - padded) - (ends - counts)

  local owners = groups.of_tiles(padded_ends, height, tiles):clamp_max(last)
  local function of_tile(values) return values:index_select(1, owners):unsqueeze(2) end
  local sources = create.arange(0, tiles * height, like):view({ tiles, height }) - of_tile(shifts)
  local map = { filled = sources:lt(of_tile(ends)):flatten() }
  map.sources = ops.where(map.filled, sources:flatten(), 0)

  local group = groups.of_tiles(ends, 1, rows)
  map.placed = group:le(last)
  local places = create.arange(0, rows, like) + shifts:index_select(1, group:clamp_max(last))
  map.places = ops.where(map.placed, places, 0):unsqueeze(2)
  return { map = map, counts = padded, owners = owners }
end

---@param ends taper.Tensor
---@param rows integer
---@param height integer of a tile
---@return taper.Padding
function groups.padding(ends, rows, height) return scope.fuse(pad, ends, rows, height) end

---Each tile's copy of its group's matrix. A transposed view is copied in the order of its memory.
local function matrices(stack, owners)
  if stack:stride()[2] ~= 1 then return stack:index_select(1, owners) end
  return stack:transpose(2, 3):index_select(1, owners):transpose(2, 3)
end

---What tp_grouped_product gives, as one batched product of tiles.
---@param a taper.Tensor (rows, k)
---@param b taper.Tensor (groups, k, n) or (rows, n)
---@param ends taper.Tensor
---@param multiply fun(a: taper.Tensor, b: taper.Tensor): taper.Tensor of two batches
---@return taper.Tensor
function groups.composed_product(a, b, ends, multiply)
  if arguments.on_gpu(a) and b:numel() > 0 then
    core.warn("grouped products are composed of ordinary ops, which is slower: Taper's kernel needs compute "
      .. "capability 9.0, 16 bits or fewer, and matrices whose sizes are multiples of 8")
  end
  local height = math.ceil(#a / #ends)
  return scope.scope(function()
    local padding = groups.padding(ends, #a, height)
    local function tiled(x) return row_map.spread(x, padding.map):view({ #padding.owners, height, x:size(2) }) end
    if b:dim() == 3 then
      return row_map.combine(multiply(tiled(a), matrices(b, padding.owners)):flatten(1, 2), padding.map)
    end
    local parts = multiply(tiled(a):transpose(2, 3), tiled(b))
    local sums = create.zeros({ #ends, a:size(2), b:size(2) }, { dtype = parts:dtype(), device = a:device() })
    return sums:index_add(1, padding.owners, parts)
  end)
end

return groups
