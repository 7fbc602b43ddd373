-- Views, which share storage with their tensor, and joining.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local dims = require "taper.tensor.layout"
local handle = require "taper.tensor.handle"

local C, raise, make, pointer = core.C, core.raise, handle.make, handle.pointer

---@class taper.Tensor
local Tensor = handle.Tensor

local views = {}

---The same elements in another shape; one size may be -1. With a dtype, the same bytes read as that.
---@param shape integer[]|taper.Dtype
---@return taper.Tensor
function Tensor:view(shape)
  if type(shape) ~= "string" then return make(C.tp_view, pointer("view", self), arguments.sizes("view", shape)) end
  local dtype = arguments.dtype("view", shape)
  return make(C.tp_reinterpret, pointer("view", self), dtype, dtype)
end

---Like view, but copies if the strides demand it.
---@param shape integer[]
---@return taper.Tensor
function Tensor:reshape(shape)
  return make(C.tp_reshape, pointer("reshape", self), arguments.sizes("reshape", shape))
end

---Repeats dimensions of size 1 without a copy; -1 keeps a size.
---@param shape integer[]
---@return taper.Tensor
function Tensor:expand(shape) return make(C.tp_expand, pointer("expand", self), arguments.sizes("expand", shape)) end

---Swaps two dimensions.
---@param a integer
---@param b integer
---@return taper.Tensor
function Tensor:transpose(a, b)
  return make(
    C.tp_transpose,
    pointer("transpose", self),
    dims.one("transpose", self, a),
    dims.one("transpose", self, b)
  )
end

---Reorders the dimensions.
---@param order integer[] the old dimension that each new one is
---@return taper.Tensor
function Tensor:permute(order)
  if arguments.list("permute", "the order", order) ~= self:dim() then
    raise("permute: expected a list of %d dimensions", self:dim())
  end
  local positions = ffi.new("int[?]", C.TP_MAX_RANK)
  for i, dim in ipairs(order) do
    positions[i - 1] = dims.one("permute", self, dim)
  end
  return make(C.tp_permute, pointer("permute", self), positions)
end

---Inserts a dimension of size 1, which becomes dimension `dim`.
---@param dim integer
---@return taper.Tensor
function Tensor:unsqueeze(dim)
  return make(C.tp_unsqueeze, pointer("unsqueeze", self), dims.one("unsqueeze", self, dim, 1))
end

---`length` positions of a dimension from `first` on, `step` apart.
---@param dim integer
---@param first integer
---@param length integer
---@param step? integer
---@return taper.Tensor
function Tensor:narrow(dim, first, length, step)
  local axis, size = dims.one("narrow", self, dim), self:size(dim)
  step = arguments.integer("narrow", "the step", step or 1)
  if length ~= 0 or first ~= size + 1 then first = arguments.position("narrow", "index", first, size) end
  if arguments.integer("narrow", "the length", length) < 0 or first + (length - 1) * step > size then
    raise("narrow: %d elements from %d do not fit a dimension of size %d", length, first, size)
  end
  return make(C.tp_slice, pointer("narrow", self), axis, first - 1, length, step)
end

---One position of a dimension, without that dimension.
---@param dim integer
---@param index integer
---@return taper.Tensor
function Tensor:select(dim, index)
  local axis = dims.one("select", self, dim)
  return make(
    C.tp_select,
    pointer("select", self),
    axis,
    arguments.position("select", "index", index, self:size(dim)) - 1
  )
end

---A list of parts along `dim` (1 by default): of the given lengths, or all of one length but perhaps the last.
---@param lengths integer|integer[]
---@param dim? integer
---@return taper.Tensor[]
function Tensor:split(lengths, dim)
  local axis, size = dims.one("split", self, dim or 1), self:size(dim or 1)
  if type(lengths) ~= "table" then
    local length = arguments.integer("split", "the length", lengths)
    if length < 1 then raise("split: the length must be positive, not %d", length) end
    lengths = {}
    for first = 0, math.max(size - 1, 0), length do
      lengths[#lengths + 1] = math.min(length, size - first)
    end
  end
  local count, sizes = arguments.sizes("split", lengths)
  local parts = handle.Pointers(count)
  core.attempt(C.tp_split, pointer("split", self), axis, count, sizes, parts)
  return handle.take(count, parts)
end

---A list of at most `count` parts of equal length, but perhaps the last, along `dim` (1 by default).
---@param count integer
---@param dim? integer
---@return taper.Tensor[]
function Tensor:chunk(count, dim)
  if arguments.integer("chunk", "the count", count) < 1 then
    raise("chunk: the count must be positive, not %d", count)
  end
  return self:split(math.max(1, math.ceil(self:size(dims.one("chunk", self, dim or 1) + 1) / count)), dim)
end

---Any view of the storage; `offset` elements of it come before the first.
---@param shape integer[]
---@param strides integer[]
---@param offset? integer the tensor's own by default
---@return taper.Tensor
function Tensor:as_strided(shape, strides, offset)
  local rank, sizes = arguments.sizes("as_strided", shape)
  local count, steps = arguments.sizes("as_strided", strides)
  if count ~= rank then raise("as_strided: %d sizes but %d strides", rank, count) end
  offset = arguments.integer("as_strided", "the offset", offset or self:storage_offset())
  return make(C.tp_as_strided, pointer("as_strided", self), rank, sizes, steps, offset)
end

---A copy with the given dimensions reversed.
---@param dim integer|integer[]
---@return taper.Tensor
function Tensor:flip(dim) return make(C.tp_flip, pointer("flip", self), dims.mask("flip", self, dim)) end

---Joins tensors along `dim` (1 by default).
---@param list taper.Tensor[]
---@param dim? integer
---@return taper.Tensor
function views.cat(list, dim)
  local count, parts = handle.pointers("cat", list)
  return make(C.tp_cat, count, parts, count > 0 and dims.one("cat", list[1], dim or 1) or 0)
end

return views
