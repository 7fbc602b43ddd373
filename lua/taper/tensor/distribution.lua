-- How a tensor's values are distributed: medians, quantiles, distinct values and counts.
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local dims = require "taper.tensor.layout"
local handle = require "taper.tensor.handle"
local ops = require("taper.tensor.pointwise").ops
local scope = require "taper.tensor.scope"

local raise = core.raise

---@class taper.Tensor
local Tensor = handle.Tensor

local KEEP = { keepdim = true }

local function check_not_empty(op, x, dim)
  if (dim and x:size(dim) or x:numel()) == 0 then
    raise("%s: no elements to choose from in shape %s", op, arguments.shape_text(x))
  end
end

---The shape of a reduction over all of `x`.
local function scalar_shape(x, keepdim)
  local shape = {}
  for d = 1, keepdim and x:dim() or 0 do
    shape[d] = 1
  end
  return shape
end

-- ---- Medians and quantiles ----

local function median_position(x, dim)
  local size, nans = x:size(dim), x:isnan():sum(dim, KEEP) -- they sort last
  return x:argsort(dim):gather(dim, ops.where(nans:gt(0), size - nans, math.floor((size - 1) / 2)))
end

local function median_of_all(x)
  if x:numel() == 0 and x:is_floating_point() then return (x:sum() * (0 / 0)):type_as(x) end
  check_not_empty("median", x)
  local flat = x:flatten()
  local median = flat:detach():gather(1, median_position(flat, 1))
  if not x.requires_grad then return median end
  return ops.where(flat:eq(median):logical_or(flat:isnan()), flat, -math.huge):amax() -- ties share the gradient
end

---The middle value, or the lower of the two; NaN if there is one. With a dimension, those along it and their positions.
---@param dim? integer
---@param options? {keepdim?: boolean}
---@return taper.Tensor values, taper.Tensor positions
function Tensor:median(dim, options)
  dim, options = dims.reduction("median", self, dim, options, { keepdim = false })
  if not dim then
    return scope.fuse(function() return median_of_all(self):view(scalar_shape(self, options.keepdim)) end)
  end
  dim = dims.position("median", self, dim)
  check_not_empty("median", self, dim)
  return scope.fuse(function()
    local positions = median_position(self, dim)
    local values = self:gather(dim, positions)
    if options.keepdim then return values, arguments.extra_result(positions) end
    return values:squeeze(dim), arguments.extra_result(positions:squeeze(dim))
  end)
end

-- Each gives the value at fractional positions `rank`, from `at(whole positions)`.
local INTERPOLATIONS = {
  lower = function(at, rank) return at(rank:floor()) end,
  higher = function(at, rank) return at(rank:ceil()) end,
  nearest = function(at, rank) return at(rank:round()) end,
  midpoint = function(at, rank) return at(rank:floor()):lerp(at(rank:ceil()), 0.5) end,
  linear = function(at, rank)
    local below = at(rank:floor())
    return below:lerp(at(rank:ceil()), rank:frac():type_as(below))
  end,
}

---`q` as a float64 tensor beside `x`.
local function fractions(q, x)
  if not handle.is_tensor(q) then
    for _, fraction in ipairs(dims.listed("quantile", "q", q or false)) do
      arguments.fraction("quantile", "q", fraction)
    end
    local like = { dtype = "float64", device = x:device() }
    return type(q) == "number" and create.full({}, q, like) or create.tensor(q, like)
  end
  if q:dim() > 1 then raise("quantile: q must be a scalar or a vector, not shape %s", arguments.shape_text(q)) end
  return q:double()
end

---@class taper.QuantileOptions
---@field keepdim? boolean
---@field interpolation? "linear"|"lower"|"higher"|"nearest"|"midpoint" between two elements; "linear" by default

---The value that the fraction `q` of the elements lie below, along `dim` or among all; NaN if there is one. With
---several fractions, the result has a first dimension for them. A tensor `q` outside [0, 1] is reported as index -1.
---@param q number|number[]|taper.Tensor
---@param dim? integer
---@param options? taper.QuantileOptions
---@return taper.Tensor
function Tensor:quantile(q, dim, options)
  dim, options = dims.reduction("quantile", self, dim, options, { keepdim = false, interpolation = "linear" })
  local interpolate = arguments.choice("quantile", "interpolation", options.interpolation, INTERPOLATIONS)
  dim, q = dim and dims.position("quantile", self, dim), fractions(q, self)
  check_not_empty("quantile", self, dim)
  local shape = scalar_shape(self, options.keepdim)
  if dim then shape = dims.spliced(self:shape(), dim, dim, { options.keepdim and 1 or nil }) end
  return composite.in_float32(composite.result_dtype("quantile", self), function(x)
    local sorted = (dim and x:movedim(dim, -1) or x:flatten()):sort()
    local last, wanted = sorted:size(-1) - 1, q:flatten()
    local rank = ops.where(sorted:narrow(-1, -1, 1):isnan(), last, wanted * last)
    rank = ops.where(wanted:ge(0):logical_and(wanted:le(1)), rank, -1)
    local values = interpolate(function(positions) return sorted:gather(-1, positions:long()) end, rank)
    return values:movedim(-1, 1):reshape(dims.spliced(shape, 1, 0, q:shape()))
  end, self)
end

-- ---- Distinct values and counts ----

---The distinct values in ascending order, as a vector; each NaN is distinct. It waits for the device. On request it
---also gives where each element is among them, and then how often each occurs.
---@param options? {return_inverse?: boolean, return_counts?: boolean}
---@return taper.Tensor values, taper.Tensor? inverse, taper.Tensor? counts
function Tensor:unique(options)
  options = arguments.options("unique", options, { return_inverse = false, return_counts = false })
  composite.refuse_in_trace("unique", "use sort")
  return scope.scope(function()
    local sorted, order = self:flatten():sort()
    local starts = composite.positions(sorted, 1):eq(0):logical_or(sorted:ne(sorted:roll(1, 1)))
    local groups, results = starts:cumsum(1) - 1, { sorted[starts] }
    if options.return_inverse then
      results[2] = arguments.extra_result(groups:scatter(1, order, groups):view_as(self))
    end
    if options.return_counts then results[#results + 1] = arguments.extra_result(groups:bincount()) end
    return unpack(results)
  end)
end

---How often each of 0, 1, ... occurs in a vector of integers, or with `weights` the sum of its weights. There are
---`minlength` bins, or as many as the largest value needs, for which it waits. A compiled function has exactly
---`minlength`, and reports a larger value as a bad index.
---@param weights? taper.Tensor|{minlength?: integer}
---@param options? {minlength?: integer}
---@return taper.Tensor
function Tensor:bincount(weights, options)
  if type(weights) == "table" then
    arguments.no_more("bincount", "its options last", options)
    weights, options = nil, weights
  end
  local bins = arguments.options("bincount", options, { minlength = 0 }).minlength
  if self:dim() ~= 1 or self:is_floating_point() or self:dtype() == "bool" then
    raise("bincount: expected a vector of integers, got %s %s", self:dtype(), arguments.shape_text(self))
  end
  if weights and handle.peek("bincount", weights) and arguments.shape_text(weights) ~= arguments.shape_text(self) then
    raise("bincount: weights %s do not fit values %s", arguments.shape_text(weights), arguments.shape_text(self))
  end
  if arguments.integer("bincount", "minlength", bins) < 0 then raise("bincount: minlength must not be negative") end
  if bins == 0 then composite.refuse_in_trace("bincount", "give minlength") end
  if #self > 0 and not core.C.tp_tracing() then bins = math.max(bins, self:amax():item() + 1, 1) end
  -- A GPU adds a bin's weights one by one, in no fixed order, so float32 is too short for the sums.
  local dtype = weights and "float64" or "int64"
  return scope.fuse(function()
    local empty = create.zeros({ bins }, composite.like(self, { dtype = dtype }))
    local sums = empty:scatter_add(1, self, weights and weights:to(dtype) or 1)
    return weights and weights:dtype() == "float32" and sums:float() or sums
  end)
end
