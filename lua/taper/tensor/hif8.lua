-- The methods of a HiF8 tensor, which stores one-byte codes and presents a nominal dtype.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"

local C, make, pointer = core.C, handle.make, handle.pointer

---@class taper.Tensor
local Tensor = handle.Tensor

local function hif8(op, x)
  if not x:is_hif8() then core.raise("%s: expected a HiF8 tensor, got a plain %s one", op, x:dtype()) end
  return pointer(op, x)
end

---Whether the tensor stores HiF8 codes.
---@return boolean
function Tensor:is_hif8() return self:stored_dtype() == "hif8" end

---A HiF8 tensor's codes as uint8, over the same storage.
---@return taper.Tensor
function Tensor:codes() return make(C.tp_reinterpret, hif8("codes", self), C.TP_UINT8, C.TP_UINT8) end

---A HiF8 tensor's values as a plain tensor, of the nominal dtype by default.
---@param dtype? taper.Dtype
---@return taper.Tensor
function Tensor:dequantize(dtype)
  local code = arguments.dtype("dequantize", dtype or self:dtype())
  return make(C.tp_cast, hif8("dequantize", self), code)
end

---A HiF8 tensor with another nominal dtype over the same codes.
---@param dtype taper.Dtype float32, float16 or bfloat16
---@return taper.Tensor
function Tensor:to_dtype(dtype)
  local code = arguments.dtype("to_dtype", dtype)
  return make(C.tp_hif8_to_dtype, hif8("to_dtype", self), code)
end
