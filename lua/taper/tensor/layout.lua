-- Questions about a tensor that need none of its values.
local ffi = require "ffi"
local arguments = require "taper.arguments"
local core = require "taper.core"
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
function Tensor:storage_offset() return tonumber(layout("storage_offset", self).offset) --[[@as integer]] end

---@return integer
function Tensor:numel() return tonumber(C.tp_numel(peek("numel", self))) --[[@as integer]] end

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

---@return boolean
function Tensor:is_floating_point() return C.tp_dtype_is_float(layout("is_floating_point", self).dtype) end

---@return boolean
function Tensor:is_contiguous() return C.tp_is_contiguous(peek("is_contiguous", self)) end

---A number that is equal for tensors that share storage.
---@return integer
function Tensor:storage_id() return tonumber(C.tp_storage_id(peek("storage_id", self))) --[[@as integer]] end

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

---One dimension, a list of them, or nil for all, as C's bit mask.
---@param op string
---@param x taper.Tensor
---@param dim any
---@return integer
function dims.mask(op, x, dim)
  if dim == nil then return 2 ^ layout(op, x).rank - 1 end
  local mask = 0
  for _, each in ipairs(type(dim) == "table" and dim or { dim }) do
    local flag = bit.lshift(1, dims.one(op, x, each))
    if bit.band(mask, flag) ~= 0 then core.raise("%s: dimension %d is given twice", op, each) end
    mask = mask + flag
  end
  return mask
end

return dims
