-- Products of groups of rows, each with its own matrix, as a mixture of experts needs them.
--
-- The groups' sizes are on the device, so no shape may depend on them. The CPU and Hopper have a routine that reads
-- them. In the composed form, each group is padded to whole tiles of rows, each tile gets a copy of its group's matrix,
-- and one batched product does the rest.
local arguments = require "taper.internal.arguments"
local autograd = require "taper.tensor.autograd"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local ops = require("taper.tensor.pointwise").ops
local scope = require "taper.tensor.scope"
local shares = require "taper.internal.shares"

local C, pointer = core.C, handle.pointer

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

---Where each group ends. Bad counts are reported as an index, and leave every group empty.
local function ends_of(counts, rows)
  local ends = counts:cumsum(1)
  local valid = counts:ge(0):logical_and(counts:le(rows)):logical_and(ends:le(rows)):all()
  local zero = handle.make(C.tp_check_index, pointer("grouped_matmul", valid:logical_not():long()), 1)
  return ops.where(valid, ends, zero):int()
end

-- ---- The routine ----

local product

---The stack of each group of `a`, transposed, times that of `b`, with the dtype of `like` and in its order of memory.
local function stack_like(like, a, b, ends, operands)
  if like:stride()[2] ~= 1 then return product(a, b, ends, operands, like:dtype()) end
  return product(b, a, ends, operands, like:dtype()):transpose(2, 3)
end

---tp_grouped_product. The gradients of its two forms are those forms again.
product = autograd.custom_op({
  forward = function(saved, a, b, ends, operands, dtype)
    local op = "grouped_matmul"
    saved.a, saved.b, saved.ends, saved.operands = a, b, ends, operands
    dtype = arguments.dtype(op, dtype)
    return handle.make(C.tp_grouped_product, pointer(op, a), pointer(op, b), pointer(op, ends), operands, dtype)
  end,
  backward = function(saved, grad)
    local a, b, ends, operands, wanted = saved.a, saved.b, saved.ends, saved.operands, saved.needs_grad
    local rows, stack = b:dim() == 3 and grad or b, b:dim() == 3 and b or grad
    local of_a = wanted[1] and product(rows, stack:transpose(2, 3), ends, operands, a:dtype()) or nil
    if not wanted[2] then return of_a end
    return of_a, b:dim() == 3 and stack_like(b, a, grad, ends, operands) or product(a, grad, ends, operands, b:dtype())
  end,
})

---The dtype that a product rounds these operands to, as matmul chooses it; nil if they do not agree.
local function operand_dtype(x, weights)
  local function lowers(y) return y:is_floating_point() and y:dtype() ~= "float64" end
  if core.modes.autocast >= 0 and lowers(x) and lowers(weights) then return core.modes.autocast end
  return x:dtype() == weights:dtype() and arguments.dtype("grouped_matmul", x:dtype()) or nil
end

-- ---- The composed form ----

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

local function multiply(x, weights, counts)
  check(x, weights, counts)
  local rows, groups = x:size(1), weights:size(1)
  if rows == 0 then return x:matmul(weights[1]) end
  local operands = operand_dtype(x, weights)
  if operands and C.tp_has_grouped_product(x.ptr_, weights.ptr_, operands) then
    return product(x, weights, scope.fuse(ends_of, counts:long(), rows), operands, arguments.dtype_names[operands])
  end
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

---Multiplies the first `counts[1]` rows of `x` by `weights[1]`, the next `counts[2]` by `weights[2]`, and so on. Rows
---past the last group give zeros. Counts that are negative or sum past the rows are reported as a bad index is.
---@param x taper.Tensor (rows, k)
---@param weights taper.Tensor (groups, k, n)
---@param counts taper.Tensor (groups), integers on the same device
---@return taper.Tensor product (rows, n)
function grouped.grouped_matmul(x, weights, counts) return shares.product(multiply, x, weights, counts) end

return grouped
