-- Sliding windows over images, which convolutions and pooling share. Here channels come last, so that a window's rows
-- are contiguous; the layers give (batch, channels, height, width) views of such memory, and so need no transposing.
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local tp = require "taper.tensor"

local windows = {}

---Each field is {down, across}.
---@class taper.nn.Geometry
---@field kernel integer[]
---@field stride integer[]
---@field padding integer[]
---@field dilation integer[]

local function pair(op, what, value, least)
  if type(value) ~= "table" then value = { value, value } end
  if arguments.list(op, "the " .. what, value) > 2 then
    core.raise("%s: the %s is one number or two, not %d", op, what, #value)
  end
  for axis = 1, 2 do
    if arguments.integer(op, "the " .. what, value[axis]) < least then
      core.raise("%s: the %s must be at least %d, not %d", op, what, least, value[axis])
    end
  end
  return { value[1], value[2] }
end

local function extent(geometry, axis) return (geometry.kernel[axis] - 1) * geometry.dilation[axis] + 1 end

---@param op string
---@param kernel integer|integer[]
---@param options {stride?: any, padding?: any, dilation?: any} the padding may be "same"
---@return taper.nn.Geometry
function windows.geometry(op, kernel, options)
  local geometry = {
    kernel = pair(op, "kernel size", kernel, 1),
    stride = pair(op, "stride", options.stride or 1, 1),
    dilation = pair(op, "dilation", options.dilation or 1, 1),
  }
  local padding = options.padding or 0
  if padding == "same" then
    padding = { (extent(geometry, 1) - 1) / 2, (extent(geometry, 2) - 1) / 2 }
    if padding[1] % 1 + padding[2] % 1 > 0 or geometry.stride[1] * geometry.stride[2] > 1 then
      core.raise('%s: padding "same" needs an odd kernel and a stride of 1', op)
    end
  end
  geometry.padding = pair(op, "padding", padding, 0)
  return geometry
end

---The shape and strides of the windows of `x` (batch, height, width, channels).
local function window_layout(x, geometry)
  local stride, dilation, down, across = geometry.stride, geometry.dilation, x:stride(2), x:stride(3)
  local function count(axis) return math.floor((x:size(axis + 1) - extent(geometry, axis)) / stride[axis]) + 1 end
  return { x:size(1), count(1), count(2), geometry.kernel[1], geometry.kernel[2], x:size(4) }, {
    x:stride(1),
    down * stride[1],
    across * stride[2],
    down * dilation[1],
    across * dilation[2],
    x:stride(4),
  }
end

-- The gradient of unfolding. Windows that overlap would need a scatter, so each position in the kernel writes a plane
-- of its own, and the planes are summed.
local function fold(grad, shape, geometry)
  local kernel, padding = geometry.kernel, geometry.padding
  local overlap = extent(geometry, 1) > geometry.stride[1] or extent(geometry, 2) > geometry.stride[2]
  local planes = tp.zeros({ overlap and kernel[1] * kernel[2] or 1, unpack(shape) }, composite.like(grad))
  local sizes, strides = window_layout(planes[1], geometry)
  if overlap then
    strides[4], strides[5] = strides[4] + planes:stride(1) * kernel[2], strides[5] + planes:stride(1)
  end
  planes:as_strided(sizes, strides):copy_(grad)
  local inner = planes:narrow(3, padding[1] + 1, shape[2] - 2 * padding[1])
  return inner:narrow(4, padding[2] + 1, shape[3] - 2 * padding[2]):sum(1)
end

local unfold = tp.custom_op({
  forward = function(saved, x, geometry, fill)
    local down, across = unpack(geometry.padding)
    if down + across > 0 then
      local height, width = x:size(2), x:size(3)
      local frame = tp.full({ x:size(1), height + 2 * down, width + 2 * across, x:size(4) }, fill, composite.like(x))
      frame:narrow(2, down + 1, height):narrow(3, across + 1, width):copy_(x)
      x = frame
    end
    saved.shape, saved.geometry = x:shape(), geometry
    return x:as_strided(window_layout(x, geometry))
  end,
  backward = function(saved, grad) return tp.fuse(fold, grad, saved.shape, saved.geometry) end,
})

---Calls `fn(windows)` with a view (batch, rows, columns, kernel height, kernel width, channels) of the images `x`
---padded with `fill`. It must return (batch, rows, columns, channels), which comes back with the channels where `x` has
---them.
---@param op string
---@param x taper.Tensor (batch, channels, height, width), or one image
---@param geometry taper.nn.Geometry
---@param fill number
---@param fn fun(windows: taper.Tensor): taper.Tensor
---@return taper.Tensor
function windows.map(op, x, geometry, fill, fn)
  handle.peek(op, x)
  if x:dim() == 3 then return windows.map(op, x:unsqueeze(1), geometry, fill, fn)[1] end
  if x:dim() ~= 4 or not x:is_floating_point() then
    core.raise("%s: expected floating (batch, channels, height, width), got %s %s",
      op, x:dtype(), arguments.shape_text(x))
  end
  for axis = 1, 2 do
    if x:size(axis + 2) + 2 * geometry.padding[axis] < extent(geometry, axis) then
      local spans = ("%d x %d"):format(extent(geometry, 1), extent(geometry, 2))
      core.raise("%s: a window of %s does not fit the padded input %s", op, spans, arguments.shape_text(x))
    end
  end
  return tp.scope(function() return fn(unfold(x:permute({ 1, 3, 4, 2 }), geometry, fill)):permute({ 1, 4, 2, 3 }) end)
end

return windows
