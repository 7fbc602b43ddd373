-- Questions about a tensor that need none of its values.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"

local C, peek = core.C, handle.peek

---@class taper.Tensor
local Tensor = handle.Tensor

local function layout(op, x) return C.tp_layout_of(peek(op, x)) end

local function list(op, x, field)
  local of, numbers = layout(op, x), {}
  for d = 1, of.rank do
    numbers[d] = tonumber(of[field][d - 1])
  end
  return numbers
end

---The size of each dimension.
---@return integer[]
function Tensor:shape() return list("shape", self, "shape") end

---The number of dimensions.
---@return integer
function Tensor:dim() return layout("dim", self).rank end

---The size of one dimension, or with none the shape.
---@param dim? integer
---@return any
function Tensor:size(dim)
  if dim == nil then return self:shape() end
  local of = layout("size", self)
  return tonumber(of.shape[arguments.position("size", "dimension", dim, of.rank) - 1])
end

---The stride of one dimension in elements, or with none the list of all.
---@param dim? integer
---@return any
function Tensor:stride(dim)
  local strides = list("stride", self, "strides")
  return dim and strides[arguments.position("stride", "dimension", dim, #strides)] or strides
end

---How many elements of the storage come before the first.
---@return integer
function Tensor:storage_offset()
  return tonumber(layout("storage_offset", self).offset) --[[@as integer]]
end

---The number of elements.
---@return integer
function Tensor:numel()
  return tonumber(C.tp_numel(peek("numel", self))) --[[@as integer]]
end

---The name of the dtype that ops see.
---@return taper.Dtype
function Tensor:dtype() return arguments.dtype_names[layout("dtype", self).dtype] end

---What memory holds: the dtype, or "hif8".
---@return string
function Tensor:stored_dtype() return arguments.dtype_names[layout("stored_dtype", self).stored] end

---Bytes per element in memory.
---@return integer
function Tensor:element_size() return C.tp_dtype_size(layout("element_size", self).stored) end

---"cpu" or "cuda:N".
---@return string
function Tensor:device() return ffi.string(C.tp_device_name(layout("device", self).device)) end

---Whether the dtype is a floating one.
---@return boolean
function Tensor:is_floating_point() return C.tp_dtype_is_float(layout("is_floating_point", self).dtype) end

---Whether the elements lie in row-major order with no gaps.
---@return boolean
function Tensor:is_contiguous() return C.tp_is_contiguous(peek("is_contiguous", self)) end

---Whether two of its elements may share an address, as in an expanded tensor. Such a tensor cannot be written.
---@return boolean
function Tensor:overlaps() return C.tp_overlaps(peek("overlaps", self)) end

---A number that is equal for tensors that share storage.
---@return integer
function Tensor:storage_id()
  return tonumber(C.tp_storage_id(peek("storage_id", self))) --[[@as integer]]
end

local dims = {}

---A dimension of `x` as C counts it. `extra` allows that many more, as for a dimension to insert.
---@param op string
---@param x taper.Tensor
---@param dim any
---@param extra? integer
---@return integer
function dims.one(op, x, dim, extra)
  return arguments.position(op, "dimension", dim, layout(op, x).rank + (extra or 0)) - 1
end

---A dimension of `x`, counted from 1.
---@param op string
---@param x taper.Tensor
---@param dim any
---@return integer
function dims.position(op, x, dim) return dims.one(op, x, dim) + 1 end

---One value or a list of them, as a list.
---@param op string
---@param what string
---@param value integer|integer[]
---@return integer[]
function dims.listed(op, what, value)
  if type(value) ~= "table" then return { value } end
  arguments.list(op, what, value)
  return value
end

---One dimension, a list of them, or nil for all, as C's bit mask.
---@param op string
---@param x taper.Tensor
---@param dim any
---@return integer
function dims.mask(op, x, dim)
  if dim == nil then return 2 ^ layout(op, x).rank - 1 end
  local mask = 0
  for _, each in ipairs(dims.listed(op, "the dimensions", dim)) do
    local flag = bit.lshift(1, dims.one(op, x, each))
    if bit.band(mask, flag) ~= 0 then core.raise("%s: dimension %d is given twice", op, each) end
    mask = mask + flag
  end
  return mask
end

---@param mask integer from dims.mask
---@param dim integer from 1
---@return boolean
function dims.has(mask, dim) return bit.band(mask, bit.lshift(1, dim - 1)) ~= 0 end

---Checks the arguments of a reduction, whose options may come in place of its dimensions.
---@param op string
---@param x taper.Tensor
---@param dim any
---@param options? table
---@param defaults table<string, any>
---@return any dim, table<string, any> options
function dims.reduction(op, x, dim, options, defaults)
  if options == nil and type(dim) == "table" and #dim == 0 and next(dim) then
    dim, options = nil, dim
  end
  dims.mask(op, x, dim)
  return dim, arguments.options(op, options, defaults)
end

-- ---- Shapes as lists ----

---The product of the sizes from `first` to `last`; by default of all.
---@param shape integer[]
---@param first? integer
---@param last? integer
---@return integer
function dims.product(shape, first, last)
  local count = 1
  for d = first or 1, last or #shape do
    count = count * shape[d]
  end
  return count
end

---A copy of `shape` with the sizes from `first` to `last` replaced.
---@param shape integer[]
---@param first integer
---@param last integer
---@param sizes integer[]
---@return integer[]
function dims.spliced(shape, first, last, sizes)
  local result = { unpack(shape, 1, first - 1) }
  for i = 1, #sizes + #shape - last do
    result[first + i - 1] = sizes[i] or shape[last + i - #sizes]
  end
  return result
end

---The shape that the tensors broadcast to.
---@param op string
---@param tensors taper.Tensor[]
---@return integer[]
function dims.broadcast(op, tensors)
  local shape = {}
  for _, x in ipairs(tensors) do
    local sizes, before = x:shape(), table.concat(shape, ", ")
    shape = dims.spliced(shape, 1, 0, { unpack(sizes, 1, #sizes - #shape) })
    for d, size in ipairs(sizes) do
      local at = #shape - #sizes + d
      if shape[at] == 1 then shape[at] = size end
      if size ~= 1 and size ~= shape[at] then
        core.raise("%s: shapes (%s) and %s do not broadcast", op, before, arguments.shape_text(x))
      end
    end
  end
  return shape
end

return dims
