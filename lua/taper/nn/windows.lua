-- Sliding windows over images of one to three dimensions, which convolutions and pooling share. Here channels come
-- last; the layers give (batch, channels, ...) views of such memory, and so need no transposing. A tap is a place in
-- the kernel, and a pixel a place in an image. Both count from 0 through the flattened dimensions.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local tp = require "taper.tensor"

local windows = {}

---Each field has a number for each dimension.
---@class taper.nn.Geometry
---@field kernel integer[]
---@field stride integer[]
---@field padding integer[]
---@field dilation integer[]

local COUNTS = { "one number", "one number or two", "one number or three" }

---One number or a list, as a list of `dims` whole numbers from `least` on.
---@param op string
---@param what string
---@param value any
---@param dims integer
---@param least integer
---@return integer[]
function windows.sizes(op, what, value, dims, least)
  if type(value) == "table" and arguments.list(op, "the " .. what, value) ~= dims then
    core.raise("%s: the %s is %s, not %d", op, what, COUNTS[dims], #value)
  end
  local sizes = {}
  for d = 1, dims do
    sizes[d] = arguments.integer(op, "the " .. what, type(value) == "table" and value[d] or value)
    if sizes[d] < least then core.raise("%s: the %s must be at least %d, not %d", op, what, least, sizes[d]) end
    if sizes[d] >= 2 ^ 31 then core.raise("%s: the %s must be below 2^31, not %d", op, what, sizes[d]) end
  end
  return sizes
end

---How many pixels a window spans along dimension `d`.
---@param geometry taper.nn.Geometry
---@param d integer
---@return integer
function windows.extent(geometry, d) return (geometry.kernel[d] - 1) * geometry.dilation[d] + 1 end

---@param op string
---@param dims integer
---@param kernel integer|integer[]
---@param options {stride?: any, padding?: any, dilation?: any} the padding may be "same" or "valid"
---@return taper.nn.Geometry
function windows.geometry(op, dims, kernel, options)
  local padding = options.padding ~= "valid" and options.padding or 0
  local geometry = {
    kernel = windows.sizes(op, "kernel size", kernel, dims, 1),
    stride = windows.sizes(op, "stride", options.stride or 1, dims, 1),
    dilation = windows.sizes(op, "dilation", options.dilation or 1, dims, 1),
  }
  if padding == "same" then
    padding = {}
    for d = 1, dims do
      padding[d] = (windows.extent(geometry, d) - 1) / 2
      if padding[d] % 1 > 0 or geometry.stride[d] > 1 then
        core.raise('%s: padding "same" needs an odd kernel and a stride of 1', op)
      end
    end
  end
  geometry.padding = windows.sizes(op, "padding", padding, dims, 0)
  return geometry
end

---How many windows fit along each dimension of an image.
---@param op string
---@param geometry taper.nn.Geometry
---@param image integer[]
---@return integer[]
function windows.counts(op, geometry, image)
  local counts, extents, fit = {}, {}, true
  for d, size in ipairs(image) do
    extents[d] = windows.extent(geometry, d)
    counts[d] = math.floor((size + 2 * geometry.padding[d] - extents[d]) / geometry.stride[d]) + 1
    fit = fit and counts[d] > 0
  end
  if not fit then
    local format = "%s: a window of %s does not fit an image of %s with its padding"
    core.raise(format, op, table.concat(extents, " x "), table.concat(image, " x "))
  end
  return counts
end

local NAMES = { "length", "height, width", "depth, height, width" }

---Calls `fn(images, sizes)` with `x` as (batch, sizes..., channels). It returns likewise, which comes back with the
---channels where `x` has them.
---@param op string
---@param dims integer
---@param x taper.Tensor (batch, channels, sizes...), or one image
---@param fn fun(images: taper.Tensor, sizes: integer[]): taper.Tensor
---@return taper.Tensor
function windows.channels_last(op, dims, x, fn)
  handle.peek(op, x)
  if x:dim() ~= dims + 1 and x:dim() ~= dims + 2 or not x:is_floating_point() then
    core.raise("%s: expected floating (batch, channels, %s), got %s %s",
      op, NAMES[dims], x:dtype(), arguments.shape_text(x))
  end
  return tp.scope(function()
    local batch = x:dim() == dims + 1 and x:unsqueeze(1) or x
    local y = fn(batch:movedim(2, -1), { select(3, unpack(batch:shape())) }):movedim(-1, 2)
    return x:dim() == dims + 1 and y[1] or y
  end)
end

-- ---- Tables of places ----

---For each of some places, a row of others that it reads.
---@class taper.nn.Places
---@field index taper.Tensor int64 (places, row), always within range
---@field valid taper.Tensor bool of that shape: false where the entry stands for none

---Joins tables along single dimensions of `sizes`, which `along(d)` gives, into one over the flattened dimensions.
local function joined(sizes, along)
  local index, valid = along(1)
  for d = 2, #sizes do
    local own, inside = along(d)
    local shape = { index:size(1) * own:size(1), index:size(2) * own:size(2) }
    local function outer(x) return x:unsqueeze(2):unsqueeze(4) end
    index = (outer(index) * sizes[d] + own:unsqueeze(2)):view(shape)
    valid = outer(valid):logical_and(inside:unsqueeze(2)):view(shape)
  end
  return { index = index, valid = valid }
end

---For each window, the pixel under each tap; for a tap on the padding, the nearest one.
---@param geometry taper.nn.Geometry
---@param image integer[]
---@param counts integer[] of windows
---@param device string
---@return taper.nn.Places
function windows.taps(geometry, image, counts, device)
  return joined(image, function(d)
    local starts = tp.arange(0, counts[d], { device = device }) * geometry.stride[d] - geometry.padding[d]
    local pixels = starts:unsqueeze(2) + tp.arange(0, geometry.kernel[d], { device = device }) * geometry.dilation[d]
    local nearest = pixels:clamp(0, image[d] - 1)
    return nearest, nearest:eq(pixels)
  end)
end

---For each pixel, the windows that cover it, where there is no dilation.
---@param geometry taper.nn.Geometry
---@param image integer[]
---@param counts integer[] of windows
---@param device string
---@return taper.nn.Places
function windows.covers(geometry, image, counts, device)
  return joined(counts, function(d)
    local kernel, stride = geometry.kernel[d], geometry.stride[d]
    local pixels = tp.arange(0, image[d], { device = device }):unsqueeze(2) + geometry.padding[d]
    local last = pixels:floor_divide(stride):clamp_max(counts[d] - 1)
    local window = last - tp.arange(0, math.min(math.ceil(kernel / stride), counts[d]), { device = device })
    local valid = window:ge(0):logical_and((window * stride + kernel):gt(pixels))
    return valid:where(window, last), valid
  end)
end

---`x` (batch, sizes..., channels) read through a table, as (batch, places, row, channels).
---@param x taper.Tensor
---@param places taper.nn.Places
---@return taper.Tensor
function windows.read(x, places)
  return x:contiguous():flatten(2, -2):index_select(2, places.index:flatten()):unflatten(2, places.index:shape())
end

return windows
