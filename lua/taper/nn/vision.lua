-- Convolution and pooling over (batch, channels, height, width). Sizes are one number, or {down, across}.
local Module = require "taper.nn.module"
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local init = require "taper.nn.initializers"
local tp = require "taper.tensor"
local windows = require "taper.nn.windows"

local raise, OPTIONAL = core.raise, arguments.OPTIONAL

local nn = {}

---@class taper.nn.ConvOptions
---@field stride? integer|integer[] 1 by default
---@field padding? integer|integer[]|"same" zeros on each side; none by default
---@field dilation? integer|integer[] 1 by default
---@field groups? integer 1 by default

local function conv_defaults() return { stride = OPTIONAL, padding = OPTIONAL, dilation = OPTIONAL, groups = 1 } end

local function convolve(patches, weight, bias)
  return tp.linear(patches:flatten(4), weight:permute({ 1, 3, 4, 2 }):flatten(2), bias)
end

---The cross-correlation of images with `weight` (out, in / groups, height, width), plus `bias`. It is tp.linear over
---the windows, so autocast and recipes apply as they do there.
---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@param options? taper.nn.ConvOptions
---@return taper.Tensor
function nn.conv2d(x, weight, bias, options)
  local op = "conv2d"
  options = arguments.options(op, options, conv_defaults())
  local groups = arguments.positive(op, "groups", options.groups)
  handle.peek(op, weight)
  if weight:dim() ~= 4 or weight:size(1) % groups ~= 0 then
    raise(
      "%s: the weight must be (out, in, height, width) with out a multiple of %d, not %s",
      op,
      groups,
      arguments.shape_text(weight)
    )
  end
  return windows.map(op, x, windows.geometry(op, { weight:size(3), weight:size(4) }, options), 0, function(patches)
    if patches:size(6) ~= weight:size(2) * groups then
      raise("%s: the input %s must have %d channels", op, arguments.shape_text(x), weight:size(2) * groups)
    end
    if groups == 1 then return convolve(patches, weight, bias) end
    local parts, weights, biases = patches:chunk(groups, 6), weight:chunk(groups), bias and bias:chunk(groups) or {}
    for i, part in ipairs(parts) do
      parts[i] = convolve(part, weights[i], biases[i])
    end
    return tp.cat(parts, 4)
  end)
end

---nn.conv2d with a weight and a bias of its own. It takes that function's options, and `bias` and `std` as Linear does.
---@class taper.nn.Conv2d: taper.nn.Module
---@overload fun(inputs: integer, outputs: integer, kernel: integer|integer[], options?: table): taper.nn.Module
nn.Conv2d = Module:extend("Conv2d")

---@param in_channels integer
---@param out_channels integer
---@param kernel integer|integer[]
---@param options? table
function nn.Conv2d:init(in_channels, out_channels, kernel, options)
  local op, defaults = "Conv2d", conv_defaults()
  defaults.bias, defaults.std = true, OPTIONAL
  options = arguments.layer_options(op, options, defaults)
  local geometry, groups = windows.geometry(op, kernel, options), arguments.positive(op, "groups", options.groups)
  arguments.positive(op, "in_channels", in_channels)
  arguments.positive(op, "out_channels", out_channels)
  if in_channels % groups ~= 0 or out_channels % groups ~= 0 then
    raise("%s: %d groups do not divide %d and %d channels", op, groups, in_channels, out_channels)
  end
  self.stride, self.padding, self.dilation, self.groups = geometry.stride, geometry.padding, geometry.dilation, groups
  self.weight, self.bias = init.affine({ out_channels, in_channels / groups, unpack(geometry.kernel) }, options)
end

---@param x taper.Tensor
---@return taper.Tensor
function nn.Conv2d:forward(x)
  local options = { stride = self.stride, padding = self.padding, dilation = self.dilation, groups = self.groups }
  return nn.conv2d(x, self.weight, self.bias, options)
end

function nn.Conv2d:extra_repr()
  local out, each, height, width = unpack(self.weight:shape())
  local text = "%d, %d, {%d, %d}, stride = {%s}, padding = {%s}"
  local stride, padding = table.concat(self.stride, ", "), table.concat(self.padding, ", ")
  return text:format(each * self.groups, out, height, width, stride, padding)
end

-- ---- Pooling ----

local function pool_geometry(op, kernel, options)
  options = arguments.options(op, options, { stride = OPTIONAL, padding = OPTIONAL })
  local geometry = windows.geometry(op, kernel, { stride = options.stride or kernel, padding = options.padding })
  if geometry.padding[1] * 2 > geometry.kernel[1] or geometry.padding[2] * 2 > geometry.kernel[2] then
    raise("%s: the padding must be at most half the kernel", op)
  end
  return geometry
end

---The largest value of each window. Values that tie share the gradient.
---@param x taper.Tensor
---@param kernel integer|integer[]
---@param options? {stride?: integer|integer[], padding?: integer|integer[]} the stride is the kernel by default
---@return taper.Tensor
function nn.max_pool2d(x, kernel, options)
  local geometry = pool_geometry("max_pool2d", kernel, options)
  return windows.map("max_pool2d", x, geometry, -math.huge, function(patches) return patches:amax({ 4, 5 }) end)
end

local function mean(x, dims)
  return composite.in_float32(x:dtype(), function(wide) return wide:mean(dims) end, x)
end

---The mean of each window, padding included.
---@param x taper.Tensor
---@param kernel integer|integer[]
---@param options? {stride?: integer|integer[], padding?: integer|integer[]} the stride is the kernel by default
---@return taper.Tensor
function nn.avg_pool2d(x, kernel, options)
  local geometry = pool_geometry("avg_pool2d", kernel, options)
  return windows.map("avg_pool2d", x, geometry, 0, function(patches) return mean(patches, { 4, 5 }) end)
end

local function averaged_to(x, dim, size)
  local length, parts = x:size(dim), {}
  if length % size == 0 then return mean(x:unflatten(dim, { size, length / size }), dim) end
  for i = 1, size do
    local first, last = math.floor((i - 1) * length / size), math.ceil(i * length / size)
    parts[i] = mean(x:narrow(dim, first + 1, last - first), dim)
  end
  return tp.stack(parts, dim)
end

---Averages each image down to `size`; with 1, to its mean.
---@param x taper.Tensor
---@param size integer|integer[]
---@return taper.Tensor
function nn.adaptive_avg_pool2d(x, size)
  local op = "adaptive_avg_pool2d"
  local height, width = unpack(windows.geometry(op, size, {}).kernel)
  if handle.Tensor.dim(x) < 3 then
    raise("%s: expected (batch, channels, height, width), got %s", op, arguments.shape_text(x))
  end
  return composite.in_float32(
    x:dtype(), function(wide) return averaged_to(averaged_to(wide, -2, height), -1, width) end, x)
end

local function pooling(name, fn)
  local Pool = Module:extend(name)

  function Pool:init(size, options)
    pool_geometry(name, size, options)
    self.size, self.options = size, options
  end

  function Pool:forward(x) return fn(x, self.size, self.options) end

  function Pool:extra_repr()
    return type(self.size) == "table" and table.concat(self.size, " x ") or tostring(self.size)
  end

  return Pool
end

---nn.adaptive_avg_pool2d as a layer: `nn.AdaptiveAvgPool2d(size)`.
nn.AdaptiveAvgPool2d = pooling("AdaptiveAvgPool2d", nn.adaptive_avg_pool2d)

---@param size integer|integer[]
function nn.AdaptiveAvgPool2d:init(size)
  windows.geometry(self.class_name, size, {})
  self.size = size
end

---nn.avg_pool2d as a layer: `nn.AvgPool2d(kernel, options)`.
nn.AvgPool2d = pooling("AvgPool2d", nn.avg_pool2d)
---nn.max_pool2d as a layer: `nn.MaxPool2d(kernel, options)`.
nn.MaxPool2d = pooling("MaxPool2d", nn.max_pool2d)

return nn
