-- Tensors that take their shape, dtype and device from another, unless the options say otherwise.
local composite = require "taper.tensor.composite"
local create = require "taper.tensor.create"
local handle = require "taper.tensor.handle"
local random = require "taper.tensor.random"

local like = {}

local function shape_of(op, x)
  handle.peek(op, x)
  return x:shape()
end

---Unset values, shaped like `x`.
---@param x taper.Tensor
---@param options? taper.TensorOptions
---@return taper.Tensor
function like.empty_like(x, options) return create.empty(shape_of("empty_like", x), composite.like(x, options)) end

---Zeros, shaped like `x`.
---@param x taper.Tensor
---@param options? taper.TensorOptions
---@return taper.Tensor
function like.zeros_like(x, options) return create.zeros(shape_of("zeros_like", x), composite.like(x, options)) end

---Ones, shaped like `x`.
---@param x taper.Tensor
---@param options? taper.TensorOptions
---@return taper.Tensor
function like.ones_like(x, options) return create.ones(shape_of("ones_like", x), composite.like(x, options)) end

---`value` in every element, shaped like `x`.
---@param x taper.Tensor
---@param value number|boolean
---@param options? taper.TensorOptions
---@return taper.Tensor
function like.full_like(x, value, options)
  return create.full(shape_of("full_like", x), value, composite.like(x, options))
end

---Uniform values in [0, 1), shaped like `x`.
---@param x taper.Tensor
---@param options? taper.TensorOptions
---@return taper.Tensor
function like.rand_like(x, options) return random.rand(shape_of("rand_like", x), composite.like(x, options)) end

---Standard normal values, shaped like `x`.
---@param x taper.Tensor
---@param options? taper.TensorOptions
---@return taper.Tensor
function like.randn_like(x, options) return random.randn(shape_of("randn_like", x), composite.like(x, options)) end

return like
