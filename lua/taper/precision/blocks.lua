-- Cutting matrices into the blocks that share a scale, and putting them together again.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"

local blocks = {}

local WHOLE = math.huge
local NAMED = { row = { 1, WHOLE }, tensor = { WHOLE, WHOLE } }

---A block as {rows, columns}, where math.huge is the whole of that dimension.
---@param op string
---@param block any a length, {rows, columns}, "row" or "tensor"
---@return integer[]
function blocks.check(op, block)
  block = NAMED[block] or type(block) ~= "table" and { 1, block } or block
  local valid = arguments.list(op, "a block", block) == 2
  for _, size in ipairs(block) do
    valid = valid and type(size) == "number" and (size == WHOLE or arguments.integer(op, "a block's size", size) >= 1)
  end
  if not valid then core.raise('%s: a block is a positive length, {rows, columns}, "row" or "tensor"', op) end
  return { block[1], block[2] }
end

---`x` as a matrix whose rows run along its last dimension.
---@param x taper.Tensor
---@return taper.Tensor
function blocks.as_matrix(x)
  local shape, rows = x:shape(), 1
  for dim = 1, #shape - 1 do
    rows = rows * shape[dim]
  end
  return #shape == 2 and x or x:reshape({ rows, shape[#shape] or 1 })
end

---`x:transpose(a, b):contiguous()` with no gradient, written by the kernel that makes or reads `x` in its own order.
---@param x taper.Tensor
---@param a integer counted back from -1
---@param b integer
---@return taper.Tensor
function blocks.transposed(x, a, b)
  local order = ffi.new("int[?]", x:dim())
  for d = 0, x:dim() - 1 do
    order[d] = d
  end
  order[x:dim() + a], order[x:dim() + b] = x:dim() + b, x:dim() + a
  return handle.make(core.C.tp_permuted_copy, handle.pointer("quantize", x), order)
end

local MOST_PARTS = 4

---The runs of columns that the graph being recorded joined the matrix `x` from, as it does the gradient of a split; or
---else `x` alone. Work on each part can join the kernel that makes it, and `x` need never be stored.
---@param x taper.Tensor
---@return taper.Tensor[]
function blocks.column_parts(x)
  local count, parts = ffi.new("int[1]", MOST_PARTS), handle.Pointers(MOST_PARTS)
  core.attempt(core.C.tp_column_parts, handle.pointer("quantize", x), count, parts)
  local found = handle.take(count[0], parts)
  return found[1] and found or { x }
end

---`x` with zeros after its last rows and columns, up to multiples of these.
---@param x taper.Tensor
---@param rows integer
---@param columns integer
---@return taper.Tensor
function blocks.padded(x, rows, columns)
  local below, right = -x:size(-2) % rows, -x:size(-1) % columns
  return below + right == 0 and x or x:pad({ 0, right, 0, below })
end

---How matrices of one shape are cut into blocks.
---@class taper.Tiling
---@field shape integer[] the matrices': (rows, columns), perhaps after a batch
---@field rows integer of a block
---@field columns integer
local Tiling = {}
Tiling.__index = Tiling

local LONGEST_PADDED = 256

---A block that is longer than the matrix is cut down to it, unless it must stay `whole` and is short.
---@param shape integer[]
---@param block integer[]
---@param whole? boolean
---@return taper.Tiling
function blocks.tiling(shape, block, whole)
  local function fitted(size, limit)
    return whole and size <= LONGEST_PADDED and size or math.max(1, math.min(size, limit))
  end
  local rows, columns = fitted(block[1], shape[#shape - 1]), fitted(block[2], shape[#shape])
  return setmetatable({ shape = shape, rows = rows, columns = columns }, Tiling)
end

---The shape with these sizes in place of the matrix's two.
---@private
function Tiling:shaped(...)
  local shape = { unpack(self.shape, 1, #self.shape - 2) }
  for _, size in ipairs({ ... }) do
    shape[#shape + 1] = size
  end
  return shape
end

---How many blocks there are.
---@return integer down, integer across
function Tiling:counts()
  return math.ceil(self.shape[#self.shape - 1] / self.rows), math.ceil(self.shape[#self.shape] / self.columns)
end

---The matrices as (..., blocks down, blocks across, elements of a block), padded with zeros.
---@param x taper.Tensor
---@return taper.Tensor
function Tiling:split(x)
  local down, across = self:counts()
  local tiles = blocks.padded(x, self.rows, self.columns):reshape(self:shaped(down, self.rows, across, self.columns))
  return tiles:transpose(-3, -2):reshape(self:shaped(down, across, self.rows * self.columns))
end

---The inverse of Tiling:split.
---@param y taper.Tensor
---@return taper.Tensor
function Tiling:join(y)
  local down, across = self:counts()
  if self.rows > 1 and across > 1 then
    y = blocks.transposed(y:reshape(self:shaped(down, across, self.rows, self.columns)), -3, -2)
  end
  y = y:reshape(self:shaped(down * self.rows, across * self.columns))
  return y:narrow(-2, 1, self.shape[#self.shape - 1]):narrow(-1, 1, self.shape[#self.shape])
end

return blocks
