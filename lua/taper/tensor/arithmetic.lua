-- Pointwise ops that take options, or are composed from rows of the op table.
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local ops = require("taper.tensor.pointwise").ops

---@class taper.Tensor
local Tensor = handle.Tensor

local GELUS = { none = ops.gelu_erf, tanh = ops.gelu_tanh }
local VALUE = { value = arguments.optional("number", "tensor") }

---x times the normal distribution function of x, or that function's tanh approximation.
---@param options? {approximate?: "none"|"tanh"}
---@return taper.Tensor
function Tensor:gelu(options)
  local form = arguments.options("gelu", options, { approximate = "none" }).approximate
  if not GELUS[form] then core.raise('gelu: approximate must be "none" or "tanh", not %q', form) end
  handle.peek("gelu", self)
  return GELUS[form](self)
end

---self + value * a * b, rounded once.
---@param a taper.Operand
---@param b taper.Operand
---@param options? {value?: taper.Operand} 1 by default
---@return taper.Tensor
function Tensor:addcmul(a, b, options)
  return ops.add_product(self, a, b, arguments.options("addcmul", options, VALUE).value or 1)
end
composite.in_place("addcmul")

---self + value * a / b, rounded once.
---@param a taper.Operand
---@param b taper.Operand
---@param options? {value?: taper.Operand} 1 by default
---@return taper.Tensor
function Tensor:addcdiv(a, b, options)
  return ops.add_quotient(self, a, b, arguments.options("addcdiv", options, VALUE).value or 1)
end
composite.in_place("addcdiv")
