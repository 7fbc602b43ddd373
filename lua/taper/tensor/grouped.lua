-- Products of groups of rows, each with its own matrix, as a mixture of experts needs them.
--
-- The groups' sizes are on the device, so no shape may depend on them. Each group is padded to whole tiles of rows,
-- each tile gets a copy of its group's matrix, and one batched product does the rest.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local ops = require("taper.tensor.pointwise").ops
local scope = require "taper.tensor.scope"

local grouped = {}

local RIGHT = { right = true }

local function check(x, weights, counts)
  local op, shape_text = "grouped_matmul", arguments.shape_text
  handle.peek(op, x)
  handle.peek(op, weights)
  handle.peek(op, counts)
  local fits = x:dim() == 2 and weights:dim() == 3 and counts:dim() == 1
  if not (fits and x:size(2) == weights:size(2) and counts:size(1) == weights:size(1) and counts:size(1) > 0) then
    core.raise("%s: expected (rows, k), (groups, k, n) and (groups), got %s, %s and %s",
      op, shape_text(x), shape_text(weights), shape_text(counts))
  end
  if counts:is_floating_point() or counts:dtype() == "bool" then
    core.raise("%s: the counts must be integers, not %s", op, counts:dtype())
  end
end

---Where rows go: the group of each tile, the row in each slot of the tiles and the slot of each row. The two masks are
---false for padding and for rows past the last group.
local function tiling(counts, rows, height, tiles)
  local last, like = counts:size(1) - 1, { device = counts:device() }
  local tile_counts = (counts + (height - 1)):floor_divide(height)
  local row_ends, tile_ends = counts:cumsum(1), tile_counts:cumsum(1)
  local row_starts, first_slots = row_ends - counts, (tile_ends - tile_counts) * height

  local group = tile_ends:searchsorted(create.arange(0, tiles, like), RIGHT):clamp_max(last)
  local function of_tile(values) return values:index_select(1, group):unsqueeze(2) end
  local place = create.arange(0, tiles * height, like):view({ tiles, height }) - of_tile(first_slots)
  local filled = place:lt(of_tile(counts))

  local row = create.arange(0, rows, like)
  local row_group = row_ends:searchsorted(row, RIGHT)
  local used = row_group:le(last)
  local slot = row + (first_slots - row_starts):index_select(1, row_group:clamp_max(last))

  local valid = counts:ge(0):all():logical_and(row_ends[-1]:le(rows)) -- or else the groups are bad indices
  local slot_row = ops.where(filled, of_tile(row_starts) + place, 0)
  return ops.where(valid, group, last + 1), slot_row:flatten(), filled:flatten(), ops.where(used, slot, 0), used
end

local function pick(x, index, kept) return ops.where(kept:unsqueeze(2), x:index_select(1, index), 0) end

---Multiplies the first `counts[1]` rows of `x` by `weights[1]`, the next `counts[2]` by `weights[2]`, and so on. Rows
---past the last group give zeros. Counts that are negative or sum past the rows are reported as a bad index is.
---@param x taper.Tensor (rows, k)
---@param weights taper.Tensor (groups, k, n)
---@param counts taper.Tensor (groups), integers on the same device
---@return taper.Tensor product (rows, n)
function grouped.grouped_matmul(x, weights, counts)
  check(x, weights, counts)
  local rows, groups = x:size(1), weights:size(1)
  if rows == 0 then return x:matmul(weights[1]) end
  local height = math.ceil(rows / groups)
  local tiles = math.min(rows, math.floor((rows + groups * (height - 1)) / height))
  return scope.scope(function()
    local group, row, filled, slot, used = scope.fuse(modes.no_grad, tiling, counts:long(), rows, height, tiles)
    local padded = scope.fuse(pick, x, row, filled):view({ tiles, height, x:size(2) })
    local by_output = weights:stride()[2] == 1 -- copy a transposed view in the order of its memory
    local matrices = by_output and weights:transpose(2, 3):index_select(1, group):transpose(2, 3)
      or weights:index_select(1, group)
    return scope.fuse(pick, padded:matmul(matrices):flatten(1, 2), slot, used)
  end)
end

return grouped
