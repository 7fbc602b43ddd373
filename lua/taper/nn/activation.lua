-- Activations and dropout.
local Module = require "taper.nn.module"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local tp = require "taper.tensor"

local Tensor = handle.Tensor

local nn = {
  gelu = Tensor.gelu,
  log_softmax = Tensor.log_softmax,
  relu = Tensor.relu,
  sigmoid = Tensor.sigmoid,
  silu = Tensor.silu,
  softmax = Tensor.softmax,
  tanh = Tensor.tanh,
}

---`x` where it is positive, else `x` times `slope` (0.01 by default).
---@param x taper.Tensor
---@param slope? number
---@return taper.Tensor
function nn.leaky_relu(x, slope)
  return tp.fuse(function() return tp.where(tp.gt(x, 0), x, x * (slope or 0.01)) end)
end

---`x` where it is positive, else `alpha` (1 by default) times exp(x) - 1.
---@param x taper.Tensor
---@param alpha? number
---@return taper.Tensor
function nn.elu(x, alpha)
  return tp.fuse(function() return tp.where(tp.gt(x, 0), x, x:clamp_max(0):expm1() * (alpha or 1)) end)
end

---log(1 + exp(x)), without overflow.
---@param x taper.Tensor
---@return taper.Tensor
function nn.softplus(x)
  return tp.fuse(function() return tp.where(tp.gt(x, 40), x, x:clamp_max(40):exp():log1p()) end)
end

local function gated(op, activation, x)
  if Tensor.size(x, -1) % 2 ~= 0 then core.raise("%s: the last size must be even, not %d", op, x:size(-1)) end
  return tp.fuse(function()
    local halves = x:chunk(2, -1)
    return activation(halves[1]) * halves[2]
  end)
end

---silu of the first half of the last dimension, times the second half.
---@param x taper.Tensor
---@return taper.Tensor
function nn.swiglu(x) return gated("swiglu", nn.silu, x) end

---gelu of the first half of the last dimension, times the second half.
---@param x taper.Tensor
---@return taper.Tensor
function nn.geglu(x) return gated("geglu", nn.gelu, x) end

---PyTorch's `inplace` only permits overwriting the input. Either value is met by leaving the input alone.
local function check_inplace(name, inplace)
  if inplace ~= nil then arguments.typed(name, "inplace", inplace, "boolean") end
end

local function layer(name, fn)
  local Layer = Module:extend(name)

  ---@param inplace? boolean allowed, as in PyTorch; the input is never overwritten
  function Layer:init(inplace) check_inplace(name, inplace) end

  function Layer:forward(x) return fn(x) end

  return Layer
end

local function layer_with_setting(name, fn, default)
  local Layer = Module:extend(name)

  function Layer:init(setting, inplace)
    check_inplace(name, inplace)
    self.setting = setting or default
  end

  function Layer:forward(x) return fn(x, self.setting) end

  return Layer
end

---nn.elu as a layer: `nn.ELU(alpha)`.
nn.ELU = layer_with_setting("ELU", nn.elu)
---nn.geglu as a layer.
nn.GEGLU = layer("GEGLU", nn.geglu)
---Tensor:gelu as a layer: `nn.GELU({approximate = "tanh"})`.
nn.GELU = layer_with_setting("GELU", nn.gelu)
---Returns its input. It can stand in for any class, so it is made with any arguments.
nn.Identity = layer("Identity", function(x) return x end)
nn.Identity.init = nil
---nn.leaky_relu as a layer: `nn.LeakyReLU(slope)`.
nn.LeakyReLU = layer_with_setting("LeakyReLU", nn.leaky_relu)
---Tensor:log_softmax as a layer: `nn.LogSoftmax(dim)`, along the last dimension by default.
nn.LogSoftmax = layer_with_setting("LogSoftmax", nn.log_softmax, -1)
---Tensor:relu as a layer.
nn.ReLU = layer("ReLU", nn.relu)
---Tensor:silu as a layer.
nn.SiLU = layer("SiLU", nn.silu)
---Tensor:sigmoid as a layer.
nn.Sigmoid = layer("Sigmoid", nn.sigmoid)
---Tensor:softmax as a layer: `nn.Softmax(dim)`, along the last dimension by default.
nn.Softmax = layer_with_setting("Softmax", nn.softmax, -1)
---nn.softplus as a layer.
nn.Softplus = layer("Softplus", nn.softplus)
---nn.swiglu as a layer.
nn.SwiGLU = layer("SwiGLU", nn.swiglu)
---Tensor:tanh as a layer.
nn.Tanh = layer("Tanh", nn.tanh)

---Zeroes each element with probability `p` and scales the rest by 1 / (1 - p), unless `training` is false.
---@param x taper.Tensor
---@param p? number 0.5 by default
---@param options? {training?: boolean}
---@return taper.Tensor
function nn.dropout(x, p, options)
  handle.peek("dropout", x)
  p = arguments.fraction("dropout", "the probability", p or 0.5)
  if not arguments.options("dropout", options, { training = true }).training or p == 0 then return x end
  local scale = p < 1 and 1 / (1 - p) or 0
  return tp.fuse(function() return tp.where(tp.rand(x:shape(), { device = x:device() }):ge(p), x * scale, 0) end)
end

---nn.dropout in training mode; nothing in evaluation mode.
---@class taper.nn.Dropout: taper.nn.Module
---@overload fun(p?: number, inplace?: boolean): taper.nn.Module
nn.Dropout = Module:extend("Dropout")

---@param p? number 0.5 by default
---@param inplace? boolean allowed, as in PyTorch; the input is never overwritten
function nn.Dropout:init(p, inplace)
  check_inplace("Dropout", inplace)
  self.p = arguments.fraction("Dropout", "the probability", p or 0.5)
end

---@param x taper.Tensor
---@return taper.Tensor
function nn.Dropout:forward(x) return nn.dropout(x, self.p, { training = self.training }) end

function nn.Dropout:extra_repr() return tostring(self.p) end

return nn
