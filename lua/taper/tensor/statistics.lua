-- Reductions composed from sums and extremes. Each takes one dimension, a list of them, or nothing for all.
local arguments = require "taper.internal.arguments"
local autograd = require "taper.tensor.autograd"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local dims = require "taper.tensor.layout"
local handle = require "taper.tensor.handle"
local ops = require("taper.tensor.pointwise").ops
local scope = require "taper.tensor.scope"

---@class taper.Tensor
local Tensor = handle.Tensor

local KEEP, KEEPDIM = { keepdim = true }, { keepdim = false }
local TYPED = { keepdim = false, dtype = arguments.OPTIONAL }

---How many elements go into each result.
local function count_reduced(op, x, dim)
  local mask, count = dims.mask(op, x, dim), 1
  for d, size in ipairs(x:shape()) do
    if dims.has(mask, d) then count = count * size end
  end
  return count
end

local function average(x, dim, keepdim) return x:sum(dim, { keepdim = keepdim }) / count_reduced("mean", x, dim) end

---The average.
---@param dim? integer|integer[]
---@param options? taper.ReduceOptions
---@return taper.Tensor
function Tensor:mean(dim, options)
  dim, options = dims.reduction("mean", self, dim, options, TYPED)
  return composite.in_float32(composite.result_dtype("mean", self, options.dtype), average, self, dim, options.keepdim)
end

---@class taper.SpreadOptions
---@field keepdim? boolean
---@field correction? number subtracted from the count: 1 by default, 0 for the population's

---The sum of squared deviations from the mean. Its gradient has no term for the mean, since deviations add up to zero.
---They are a result as well, so that a second derivative can go through them.
local squared_deviations = autograd.custom_op({
  materialize_grads = false,
  forward = function(saved, x, dim, keepdim)
    local mean = average(x, dim, true)
    saved.deviations, saved.dim, saved.kept_shape = x - mean, dim, mean:shape()
    return saved.deviations:square():sum(dim, { keepdim = keepdim }), saved.deviations
  end,
  backward = function(saved, of_sum, of_deviations)
    return scope.fuse(function()
      local direct = of_sum and of_sum:reshape(saved.kept_shape) * (2 * saved.deviations)
      local centered = of_deviations and of_deviations - average(of_deviations, saved.dim, true)
      return direct and centered and direct + centered or direct or centered
    end)
  end,
})

local function dispersion(op, x, dim, options)
  dim, options = dims.reduction(op, x, dim, options, { keepdim = false, correction = 1 })
  return composite.in_float32(composite.result_dtype(op, x), function(wide)
    local squares = squared_deviations(wide, dim, options.keepdim)
    local variance = squares / math.max(count_reduced(op, x, dim) - options.correction, 0)
    return op == "std" and ops.norm_sqrt(variance) or variance
  end, x)
end

---The variance, in two passes.
---@param dim? integer|integer[]
---@param options? taper.SpreadOptions
---@return taper.Tensor
function Tensor:var(dim, options) return dispersion("var", self, dim, options) end

---The standard deviation.
---@param dim? integer|integer[]
---@param options? taper.SpreadOptions
---@return taper.Tensor
function Tensor:std(dim, options) return dispersion("std", self, dim, options) end

local function vector_norm(x, p, dim, keep)
  if p == 2 then return ops.norm_sqrt(x:square():sum(dim, keep)) end
  if p == 1 then return x:abs():sum(dim, keep) end
  if p == 0 then return x:sign():abs():masked_fill(x:isnan(), 1):sum(dim, keep) end
  if p == math.huge then return x:abs():amax(dim, keep) end
  if p == -math.huge then return x:abs():amin(dim, keep) end
  -- Through where, so that zeros get a zero gradient and not 0 * inf.
  local function power(base, exponent)
    return ops.where(base:eq(0), 0 ^ exponent, base:masked_fill(base:eq(0), 1) ^ exponent)
  end
  return power(power(x:abs(), p):sum(dim, keep), 1 / p)
end

---The vector p-norm; 2 by default, and math.huge for the largest size.
---@param p? number
---@param dim? integer|integer[]
---@param options? taper.ReduceOptions
---@return taper.Tensor
function Tensor:norm(p, dim, options)
  if p ~= nil and type(p) ~= "number" then core.raise("norm: p must be a number, not %s", arguments.describe(p)) end
  dim, options = dims.reduction("norm", self, dim, options, TYPED)
  local dtype = composite.result_dtype("norm", self, options.dtype)
  return composite.in_float32(dtype, vector_norm, self, p or 2, dim, { keepdim = options.keepdim })
end

-- ---- Truth ----

local function truth(op, fold, x, dim, options)
  dim, options = dims.reduction(op, x, dim, options, KEEPDIM)
  return scope.fuse(function()
    if x:numel() > 0 then return fold(x:to("bool"), dim, options) end
    return create.full(x:sum(dim, options):shape(), op == "all", { device = x:device() })
  end)
end

---Whether any element is non-zero, as a bool tensor.
---@param dim? integer|integer[]
---@param options? {keepdim?: boolean}
---@return taper.Tensor
function Tensor:any(dim, options) return truth("any", Tensor.amax, self, dim, options) end

---Whether every element is non-zero, as a bool tensor.
---@param dim? integer|integer[]
---@param options? {keepdim?: boolean}
---@return taper.Tensor
function Tensor:all(dim, options) return truth("all", Tensor.amin, self, dim, options) end

---How many elements are non-zero, as int64.
---@param dim? integer|integer[]
---@return taper.Tensor
function Tensor:count_nonzero(dim)
  dims.mask("count_nonzero", self, dim)
  return scope.fuse(function() return self:ne(0):sum(dim) end)
end

-- ---- Extremes and where they are ----

local function position_of(op, fold, x, dim, options)
  dim, options = dims.reduction(op, x, dim, options, KEEPDIM)
  if count_reduced(op, x, dim) == 0 then
    core.raise("%s: no elements to choose from in shape %s", op, arguments.shape_text(x))
  end
  return scope.fuse(function()
    local values = dim and x:detach() or x:detach():flatten()
    local along = dims.position(op, values, dim or 1)
    local hit = values:eq(fold(values, along, KEEP))
    if x:is_floating_point() then hit = hit:logical_or(values:isnan()) end
    local positions, size = composite.positions(values, along), values:size(along)
    local first = ops.where(hit, size < 2 ^ 31 and positions:to("int32") or positions, size):amin(along, KEEP)
    local shape = x:shape()
    for d = #shape, 1, -1 do
      if not dim or d == along then shape = dims.spliced(shape, d, d, { options.keepdim and 1 or nil }) end
    end
    return first:to("int64"):view(shape)
  end)
end

---The position, from 0, of the first largest value along `dim`, or in the flattened tensor. NaN is the largest.
---@param dim? integer
---@param options? {keepdim?: boolean}
---@return taper.Tensor
function Tensor:argmax(dim, options) return position_of("argmax", Tensor.amax, self, dim, options) end

---The position, from 0, of the first smallest value along `dim`, or in the flattened tensor. NaN is the smallest.
---@param dim? integer
---@param options? {keepdim?: boolean}
---@return taper.Tensor
function Tensor:argmin(dim, options) return position_of("argmin", Tensor.amin, self, dim, options) end

local function extreme(op, fold, pairwise, x, dim, options)
  if handle.is_tensor(dim) then return pairwise(x, dim, options) end
  dim, options = dims.reduction(op, x, dim, options, KEEPDIM)
  if not dim then return fold(x, nil, options) end
  return scope.fuse(function()
    local positions = position_of(op, fold, x, dim, KEEP)
    local values = x.requires_grad and x:gather(dim, positions) or fold(x, dim, KEEP) -- only that one gets a gradient
    if options.keepdim then return values, arguments.extra_result(positions) end
    return values:squeeze(dim), arguments.extra_result(positions:squeeze(dim))
  end)
end

---The largest value. With a dimension, the largest values along it and their positions; with a tensor, maximum.
---@param dim? integer|taper.Tensor
---@param options? {keepdim?: boolean}
---@return taper.Tensor values, taper.Tensor positions
function Tensor:max(dim, options) return extreme("max", Tensor.amax, ops.maximum, self, dim, options) end

---The smallest value. With a dimension, the smallest values along it and their positions; with a tensor, minimum.
---@param dim? integer|taper.Tensor
---@param options? {keepdim?: boolean}
---@return taper.Tensor values, taper.Tensor positions
function Tensor:min(dim, options) return extreme("min", Tensor.amin, ops.minimum, self, dim, options) end
