-- Pooling over (batch, channels, height, width). Sizes are one number, or {down, across}. Both passes only gather, so
-- they fuse with their neighbours and need no atomics.
local Module = require "taper.nn.module"
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local tp = require "taper.tensor"
local windows = require "taper.nn.windows"

local raise, widen, OPTIONAL = core.raise, composite.widen, arguments.OPTIONAL

local nn = {}

local function pool_geometry(op, kernel, options)
  options = arguments.options(op, options, { stride = OPTIONAL, padding = OPTIONAL })
  local geometry = windows.geometry(op, 2, kernel, { stride = options.stride or kernel, padding = options.padding })
  if geometry.padding[1] * 2 > geometry.kernel[1] or geometry.padding[2] * 2 > geometry.kernel[2] then
    raise("%s: the padding must be at most half the kernel", op)
  end
  return geometry
end

local LONGEST_UNROLLED = 16

---Reduces `fn(...)` along the rows of its arguments, which are (batch, places, row, channels) or broadcast to that. A
---short row is faster in one thread, as pointwise ops on its entries.
local function reduced(pairwise, whole, fn, ...)
  local operands = { ... }
  if operands[1]:size(-2) > LONGEST_UNROLLED then return whole(fn(...), -2) end
  local result
  for i = 1, operands[1]:size(-2) do
    local entries = {}
    for k, x in ipairs(operands) do
      entries[k] = x:select(-2, math.min(i, x:size(-2)))
    end
    result = result and pairwise(result, fn(unpack(entries))) or fn(unpack(entries))
  end
  return result
end

local function sum_of_valid(places, fn, ...)
  local function term(valid, ...) return valid:where(fn(...), 0) end
  return reduced(tp.add, tp.sum, term, places.valid:unsqueeze(3), ...)
end

---All values tie with a NaN.
local function is_largest(x, largest) return x:lt(largest):logical_not() end

-- The ops below take (batch, pixels, channels), and give (batch, windows, channels). `tables` makes their tables.

local function largest_and_ties(x, tables, counts_ties)
  local taps = tables(windows.taps)
  local patches = windows.read(x, taps)
  local largest = reduced(tp.maximum, tp.amax, function(patch) return patch end, patches)
  if not counts_ties then return largest end
  local ties = sum_of_valid(taps, function(...) return is_largest(...):int() end, patches, largest:unsqueeze(3))
  return largest, ties:to(patches:size(3) < 256 and "uint8" or "int32")
end

local function shared_among_largest(saved, grad)
  local covers = saved.tables(windows.covers)
  local function term(x, largest, share) return is_largest(x, largest):where(widen(share), 0) end
  local largest = windows.read(saved.y:detach(), covers)
  local shares = windows.read((widen(grad) / saved.ties):to(grad:dtype()), covers)
  return sum_of_valid(covers, term, saved.x:detach():unsqueeze(3), largest, shares):to(grad:dtype())
end

local max_pool = tp.custom_op({
  forward = function(saved, x, tables)
    saved.x, saved.tables = x, tables
    saved.y, saved.ties = tp.fuse(largest_and_ties, x, tables, saved.needs_grad[1])
    return saved.y
  end,
  backward = function(saved, grad) return tp.fuse(shared_among_largest, saved, grad) end,
})

local function averaged(x, tables, which, taps)
  local places = tables(which)
  return (sum_of_valid(places, widen, windows.read(x, places)) / taps):to(x:dtype())
end

local avg_pool = tp.custom_op({
  forward = function(saved, x, tables, taps)
    saved.tables, saved.taps = tables, taps
    return tp.fuse(averaged, x, tables, windows.taps, taps)
  end,
  backward = function(saved, grad) return tp.fuse(averaged, grad, saved.tables, windows.covers, saved.taps) end,
})

local function pool(op, apply, x, kernel, options)
  local geometry = pool_geometry(op, kernel, options)
  return windows.channels_last(op, 2, x, function(images, image)
    local counts, device = windows.counts(op, geometry, image), images:device()
    local function tables(which) return which(geometry, image, counts, device) end
    local taps = geometry.kernel[1] * geometry.kernel[2]
    return apply(images:contiguous():flatten(2, 3), tables, taps):unflatten(2, counts)
  end)
end

---The largest value of each window. Values that tie share the gradient.
---@param x taper.Tensor
---@param kernel integer|integer[]
---@param options? {stride?: integer|integer[], padding?: integer|integer[]} the stride is the kernel by default
---@return taper.Tensor
function nn.max_pool2d(x, kernel, options) return pool("max_pool2d", max_pool, x, kernel, options) end

---The mean of each window, padding included.
---@param x taper.Tensor
---@param kernel integer|integer[]
---@param options? {stride?: integer|integer[], padding?: integer|integer[]} the stride is the kernel by default
---@return taper.Tensor
function nn.avg_pool2d(x, kernel, options) return pool("avg_pool2d", avg_pool, x, kernel, options) end

local function mean(x, dims)
  return composite.in_float32(x:dtype(), function(wide) return wide:mean(dims) end, x)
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
  local height, width = unpack(windows.sizes(op, "size", size, 2, 1))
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
  windows.sizes(self.class_name, "size", size, 2, 1)
  self.size = size
end

---nn.avg_pool2d as a layer: `nn.AvgPool2d(kernel, options)`.
nn.AvgPool2d = pooling("AvgPool2d", nn.avg_pool2d)
---nn.max_pool2d as a layer: `nn.MaxPool2d(kernel, options)`.
nn.MaxPool2d = pooling("MaxPool2d", nn.max_pool2d)

return nn
