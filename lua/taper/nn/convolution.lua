-- Convolutions over (batch, channels, sizes...) with one to three sizes: the functions and their layers. A size in the
-- options is one number, or a list with one for each dimension.
local Module = require "taper.nn.module"
local arguments = require "taper.internal.arguments"
local convolve = require "taper.nn.convolve"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local init = require "taper.nn.initializers"
local shares = require "taper.internal.shares"
local windows = require "taper.nn.windows"

local raise, shape_text, OPTIONAL = core.raise, arguments.shape_text, arguments.OPTIONAL

local nn = {}

---@class taper.nn.ConvOptions
---@field stride? integer|integer[] 1 by default
---@field padding? integer|integer[]|"same"|"valid" zeros on each side; none by default
---@field dilation? integer|integer[] 1 by default
---@field groups? integer 1 by default; as many as the channels for a depthwise convolution

---@class taper.nn.ConvTransposeOptions: taper.nn.ConvOptions
---@field output_padding? integer|integer[] added to the result's size, since a stride maps several sizes to one

local function defaults_for(transposed)
  local output_padding = transposed and OPTIONAL or nil
  return { stride = OPTIONAL, padding = OPTIONAL, dilation = OPTIONAL, groups = 1, output_padding = output_padding }
end

local function output_padding(op, geometry, given)
  local added = windows.sizes(op, "output padding", given or 0, #geometry.kernel, 0)
  for d, size in ipairs(added) do
    if size >= math.max(geometry.stride[d], geometry.dilation[d]) then
      raise("%s: the output padding must be less than the stride or the dilation, not %d", op, size)
    end
  end
  return added
end

---The size of a transposed convolution's result.
local function transposed_image(op, geometry, counts, options)
  local image = output_padding(op, geometry, options.output_padding)
  for d, count in ipairs(counts) do
    image[d] = image[d] + (count - 1) * geometry.stride[d] + windows.extent(geometry, d) - 2 * geometry.padding[d]
    if count < 1 or image[d] < 1 then
      raise("%s: an input of %s leaves no result with this padding", op, table.concat(counts, " x "))
    end
  end
  return image
end

---An output padding of a stride or more makes room for further windows, whose inputs are zeros.
local function extended(input, counts)
  local widths = { 0, 0 }
  for d = #counts, 1, -1 do
    widths[#widths + 1], widths[#widths + 2] = 0, counts[d] - input:size(d + 1)
  end
  return math.max(unpack(widths)) > 0 and input:pad(widths) or input
end

local function check_operands(op, dims, transposed, groups, weight, bias)
  handle.peek(op, weight)
  if weight:dim() ~= dims + 2 or weight:size(1) % groups ~= 0 or not weight:is_floating_point() then
    local first, second = transposed and "in" or "out", transposed and "out" or "in"
    raise("%s: the weight must be floating (%s, %s / groups, %d kernel sizes) with %s a multiple of %d, not %s %s",
      op, first, second, dims, first, groups, weight:dtype(), shape_text(weight))
  end
  local outputs = transposed and weight:size(2) * groups or weight:size(1)
  if bias and handle.peek(op, bias) and (bias:dim() ~= 1 or bias:size(1) ~= outputs) then
    raise("%s: the bias %s does not fit %d output channels", op, shape_text(bias), outputs)
  end
end

local function checked(op, dims, transposed, x, weight, bias, options)
  options = arguments.options(op, options, defaults_for(transposed))
  local groups = arguments.positive(op, "groups", options.groups)
  check_operands(op, dims, transposed, groups, weight, bias)
  local geometry = windows.geometry(op, dims, { select(3, unpack(weight:shape())) }, options)
  return windows.channels_last(op, dims, x, function(input, sizes)
    local channels = transposed and weight:size(1) or weight:size(2) * groups
    if input:size(-1) ~= channels then raise("%s: the input %s must have %d channels", op, shape_text(x), channels) end
    local image = transposed and transposed_image(op, geometry, sizes, options) or sizes
    local counts = windows.counts(op, geometry, image)
    if transposed then input = extended(input, counts) end
    local shape = { geometry = geometry, groups = groups, image = image, counts = counts, transposed = transposed }
    return shares.product(convolve.apply, op, shape, input, weight, bias)
  end)
end

---The cross-correlation of `x` (batch, in, length) with `weight` (out, in / groups, length), plus `bias`.
---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@param options? taper.nn.ConvOptions
---@return taper.Tensor
function nn.conv1d(x, weight, bias, options) return checked("conv1d", 1, false, x, weight, bias, options) end

---The cross-correlation of images with `weight` (out, in / groups, height, width), plus `bias`. Autocast and recipes
---apply as they do to tp.linear.
---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@param options? taper.nn.ConvOptions
---@return taper.Tensor
function nn.conv2d(x, weight, bias, options) return checked("conv2d", 2, false, x, weight, bias, options) end

---nn.conv2d for volumes (batch, in, depth, height, width).
---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@param options? taper.nn.ConvOptions
---@return taper.Tensor
function nn.conv3d(x, weight, bias, options) return checked("conv3d", 3, false, x, weight, bias, options) end

---The transpose of nn.conv1d, with `weight` (in, out / groups, length), plus `bias`.
---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@param options? taper.nn.ConvTransposeOptions
---@return taper.Tensor
function nn.conv_transpose1d(x, weight, bias, options)
  return checked("conv_transpose1d", 1, true, x, weight, bias, options)
end

---The transpose of nn.conv2d, with `weight` (in, out / groups, height, width), plus `bias`. A stride enlarges images.
---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@param options? taper.nn.ConvTransposeOptions
---@return taper.Tensor
function nn.conv_transpose2d(x, weight, bias, options)
  return checked("conv_transpose2d", 2, true, x, weight, bias, options)
end

---The transpose of nn.conv3d, with `weight` (in, out / groups, depth, height, width), plus `bias`.
---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@param options? taper.nn.ConvTransposeOptions
---@return taper.Tensor
function nn.conv_transpose3d(x, weight, bias, options)
  return checked("conv_transpose3d", 3, true, x, weight, bias, options)
end

-- ---- Layers ----

local function layer(name, fn, dims, transposed)
  local Conv = Module:extend(name)

  function Conv:init(in_channels, out_channels, kernel, options)
    local defaults = arguments.merged(defaults_for(transposed), { bias = true, std = OPTIONAL })
    options = arguments.layer_options(name, options, defaults)
    local geometry = windows.geometry(name, dims, kernel, options)
    local groups = arguments.positive(name, "groups", options.groups)
    arguments.positive(name, "in_channels", in_channels)
    arguments.positive(name, "out_channels", out_channels)
    if in_channels % groups ~= 0 or out_channels % groups ~= 0 then
      raise("%s: %d groups do not divide %d and %d channels", name, groups, in_channels, out_channels)
    end
    self.stride, self.padding, self.dilation, self.groups = geometry.stride, geometry.padding, geometry.dilation, groups
    self.output_padding = transposed and output_padding(name, geometry, options.output_padding) or nil
    local first, second = transposed and in_channels or out_channels, transposed and out_channels or in_channels
    self.weight, self.bias = init.affine({ first, second / groups, unpack(geometry.kernel) }, options, out_channels)
  end

  function Conv:forward(x)
    local options = { stride = self.stride, padding = self.padding, dilation = self.dilation, groups = self.groups }
    options.output_padding = self.output_padding
    return fn(x, shares.weight_for(self, "product", x), self.bias, options)
  end

  function Conv:extra_repr()
    local shape = self.weight:shape()
    local channels = { shape[2] * self.groups, shape[1] }
    return ("%d, %d, {%s}, stride = {%s}, padding = {%s}"):format(
      channels[transposed and 2 or 1],
      channels[transposed and 1 or 2],
      table.concat(shape, ", ", 3),
      table.concat(self.stride, ", "),
      table.concat(self.padding, ", ")
    )
  end

  return Conv
end

---nn.conv1d as a layer. It takes that function's options, and `bias` and `std` as Linear does.
---@class taper.nn.Conv1d: taper.nn.Module
---@overload fun(inputs: integer, outputs: integer, kernel: integer|integer[], options?: table): taper.nn.Module
nn.Conv1d = layer("Conv1d", nn.conv1d, 1, false)

---nn.conv2d as a layer. It takes that function's options, and `bias` and `std` as Linear does.
---@class taper.nn.Conv2d: taper.nn.Module
---@overload fun(inputs: integer, outputs: integer, kernel: integer|integer[], options?: table): taper.nn.Module
nn.Conv2d = layer("Conv2d", nn.conv2d, 2, false)

---nn.conv3d as a layer. It takes that function's options, and `bias` and `std` as Linear does.
---@class taper.nn.Conv3d: taper.nn.Module
---@overload fun(inputs: integer, outputs: integer, kernel: integer|integer[], options?: table): taper.nn.Module
nn.Conv3d = layer("Conv3d", nn.conv3d, 3, false)

---nn.conv_transpose1d as a layer. It takes that function's options, and `bias` and `std` as Linear does.
---@class taper.nn.ConvTranspose1d: taper.nn.Module
---@overload fun(inputs: integer, outputs: integer, kernel: integer|integer[], options?: table): taper.nn.Module
nn.ConvTranspose1d = layer("ConvTranspose1d", nn.conv_transpose1d, 1, true)

---nn.conv_transpose2d as a layer. It takes that function's options, and `bias` and `std` as Linear does.
---@class taper.nn.ConvTranspose2d: taper.nn.Module
---@overload fun(inputs: integer, outputs: integer, kernel: integer|integer[], options?: table): taper.nn.Module
nn.ConvTranspose2d = layer("ConvTranspose2d", nn.conv_transpose2d, 2, true)

---nn.conv_transpose3d as a layer. It takes that function's options, and `bias` and `std` as Linear does.
---@class taper.nn.ConvTranspose3d: taper.nn.Module
---@overload fun(inputs: integer, outputs: integer, kernel: integer|integer[], options?: table): taper.nn.Module
nn.ConvTranspose3d = layer("ConvTranspose3d", nn.conv_transpose3d, 3, true)

return nn
