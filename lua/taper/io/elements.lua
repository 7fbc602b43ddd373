-- What the tensor formats share: element types, the limits on shapes, and HiF8 codes.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local json = require "taper.io.json"

local C = core.C

local elements = {}

---Each element type that can be read: its safetensors name, its NumPy code, and the dtype it loads as. The first row
---with a dtype is how that dtype is written.
local TYPES = {
  { name = "F64", code = "f8", dtype = "float64", width = 8 },
  { name = "F32", code = "f4", dtype = "float32", width = 4 },
  { name = "F16", code = "f2", dtype = "float16", width = 2 },
  { name = "BF16", code = "V2", dtype = "bfloat16", width = 2 },
  { name = "F8_E4M3", code = "V1", dtype = "e4m3", width = 1 },
  { name = "F8_E5M2", code = "V1", dtype = "e5m2", width = 1 },
  { name = "I64", code = "i8", dtype = "int64", width = 8 },
  { name = "I32", code = "i4", dtype = "int32", width = 4 },
  { name = "U8", code = "u1", dtype = "uint8", width = 1, is_unsigned = true },
  { name = "BOOL", code = "b1", dtype = "bool", width = 1 },
  { name = "I16", code = "i2", dtype = "int32", width = 2 },
  { name = "I8", code = "i1", dtype = "int32", width = 1 },
  { name = "I8", code = "i1", dtype = "int8", width = 1 }, -- read only where a note from Taper says so
  { name = "U64", code = "u8", dtype = "int64", width = 8, is_unsigned = true },
  { name = "U32", code = "u4", dtype = "int64", width = 4, is_unsigned = true },
  { name = "U16", code = "u2", dtype = "int32", width = 2, is_unsigned = true },
}

---@class taper.ElementType: taper.Encoding
---@field name string
---@field code string

---@param field "name"|"code"|"dtype"
---@param value any
---@return taper.ElementType?
function elements.find(field, value)
  for _, row in ipairs(TYPES) do
    if row[field] == value then return row end
  end
end

---How a tensor's elements are written. HiF8 codes are bytes, since other readers know no such type.
---@param x taper.Tensor
---@return taper.ElementType
function elements.of(x)
  local stored = x:stored_dtype()
  return assert(elements.find("dtype", stored == "hif8" and "uint8" or stored))
end

---Whether a value from a file is a size or an offset.
---@param value any
---@return boolean
function elements.is_count(value)
  return type(value) == "number" and value % 1 == 0 and value >= 0 and value < 2 ^ 53
end

local MOST_ELEMENTS = 2 ^ 48

---The element count of a shape from a file, or nil and what is wrong with it.
---@param shape any
---@return integer?, string?
function elements.count(shape)
  if not json.is_array(shape) then return nil, "the shape is not a list" end
  if #shape > C.TP_MAX_RANK then
    return nil, ("it has %d dimensions, and the limit is %d"):format(#shape, C.TP_MAX_RANK)
  end
  local count, extent = 1, 1
  for i = 1, #shape do
    if not elements.is_count(shape[i]) then return nil, "a size is not a whole number from 0 to 2^53" end
    count, extent = count * shape[i], extent * math.max(shape[i], 1)
  end
  if extent > MOST_ELEMENTS then return nil, "the shape exceeds the limit of 2^48 elements" end
  return count
end

---Bytes as HiF8 codes that present the dtype `nominal`.
---@param source taper.File where they came from
---@param codes taper.Tensor
---@param nominal any
---@return taper.Tensor
function elements.as_hif8(source, codes, nominal)
  if codes:dtype() ~= "uint8" or nominal ~= "float32" and nominal ~= "float16" and nominal ~= "bfloat16" then
    source:refuse("HiF8 is uint8 that presents float32, float16 or bfloat16, not %s as %s", codes:dtype(), nominal)
  end
  return handle.make(C.tp_reinterpret, handle.pointer("load", codes), C.TP_HIF8, arguments.dtype("load", nominal))
end

return elements
