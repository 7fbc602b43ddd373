-- Making HiF8 tensors, by rounding values or over existing codes.
local Format = require "taper.precision.format"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local formats = require "taper.precision.formats"
local handle = require "taper.tensor.handle"

local C, raise, make, pointer = core.C, core.raise, handle.make, handle.pointer

local hif8 = {}

local NOMINAL = { [C.TP_FLOAT32] = true, [C.TP_FLOAT16] = true, [C.TP_BFLOAT16] = true }

---Rounds `x` to HiF8. The result presents x's dtype if that is float16 or bfloat16, else float32, and its gradient goes
---to `x` unchanged. As on Ascend, `nan_to_zero` follows `saturate` unless it is given.
---@param x taper.Tensor
---@param options? taper.CastOptions
---@return taper.Tensor
function hif8.cast(x, options)
  options = arguments.options("hif8.cast", options, Format.OPTIONS)
  if options.nan_to_zero == nil then options.nan_to_zero = options.saturate end
  local cast = formats.get("hif8.cast", "hif8"):cast_options("hif8.cast", options)
  return make(C.tp_hif8_cast, pointer("hif8.cast", x), cast)
end

local function wrap(op, codes, dtype)
  handle.peek(op, codes)
  if codes:element_size() ~= 1 or codes:dtype() == "bool" then
    raise("%s: the codes must be an 8-bit tensor such as uint8, not %s", op, codes:dtype())
  end
  if codes.requires_grad then raise("%s: the codes must not require gradients", op) end
  local nominal = arguments.dtype(op, dtype)
  if not NOMINAL[nominal] then
    raise("%s: the nominal dtype must be float32, float16 or bfloat16, not %s", op, dtype)
  end
  return make(C.tp_reinterpret, pointer(op, codes), C.TP_HIF8, nominal)
end

---A HiF8 tensor over existing codes, which it shares.
---@param codes taper.Tensor
---@param dtype? taper.Dtype the nominal dtype; float32 by default
---@param options? {requires_grad?: boolean}
---@return taper.Tensor
function hif8.wrap(codes, dtype, options)
  options = arguments.options("hif8.wrap", options, { requires_grad = false })
  return wrap("hif8.wrap", codes, dtype or "float32"):requires_grad_(options.requires_grad)
end

---A HiF8 tensor with the nominal dtype and `requires_grad` of `like`, over `codes` or else over like's own.
---@param like taper.Tensor
---@param codes? taper.Tensor
---@param options? {dtype?: taper.Dtype, requires_grad?: boolean} attributes to use in place of like's
---@return taper.Tensor
function hif8.make_like(like, codes, options)
  handle.peek("hif8.make_like", like)
  if not like:is_hif8() then raise("hif8.make_like: expected a HiF8 tensor, got a plain %s one", like:dtype()) end
  options = arguments.options("hif8.make_like", options, { dtype = like:dtype(), requires_grad = like.requires_grad })
  return wrap("hif8.make_like", codes or like:codes(), options.dtype):requires_grad_(options.requires_grad)
end

return hif8
