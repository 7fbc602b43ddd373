-- Running products, extremes and logarithms of sums, each composed as a scan of log2(length) pointwise steps.
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local dims = require "taper.tensor.layout"
local handle = require "taper.tensor.handle"
local ops = require("taper.tensor.pointwise").ops
local scope = require "taper.tensor.scope"
local views = require "taper.tensor.views"

---@class taper.Tensor
local Tensor = handle.Tensor

local cumulative = {}

---The running results of an associative `combine(earlier, later)` along `dim`, by Hillis and Steele's scan: each step
---combines every element with one twice as far back as the step before. With sorted `keys`, each new key restarts it.
---@param x taper.Tensor
---@param dim integer
---@param combine fun(earlier: taper.Tensor, later: taper.Tensor): taper.Tensor
---@param keys? taper.Tensor
---@return taper.Tensor
function cumulative.scan(x, dim, combine, keys)
  local size, reach = x:size(dim), 1
  if size < 2 then return x:clone() end
  while reach < size do
    local function earlier(of) return of:narrow(dim, 1, size - reach) end
    local function later(of) return of:narrow(dim, reach + 1, size - reach) end
    local combined = combine(earlier(x), later(x))
    if keys then combined = ops.where(earlier(keys):eq(later(keys)), combined, later(x)) end
    x, reach = views.cat({ x:narrow(dim, 1, reach), combined }, dim), 2 * reach
  end
  return x
end

---Running products along a dimension; int64 for integers.
---@param dim integer
---@return taper.Tensor
function Tensor:cumprod(dim)
  dim = dims.position("cumprod", self, dim)
  if not self:is_floating_point() then
    return scope.fuse(function() return cumulative.scan(self:long(), dim, ops.mul) end)
  end
  local dtype = composite.result_dtype("cumprod", self)
  return scope.fuse(function()
    -- The product of a stretch may overflow where that from the start does not. So work in float64, and where even that
    -- gave 0 * inf from finite elements, give 0.
    local products = cumulative.scan(self:double(), dim, ops.mul)
    local finite = self:isfinite():logical_not():cumsum(dim):eq(0)
    return products:masked_fill(products:isnan():logical_and(finite), 0):to(dtype)
  end)
end

---logaddexp, whose gradient would be NaN for two -inf.
local function add_logs(a, b)
  local neither = a:eq(-math.huge):logical_and(b:eq(-math.huge))
  return a:logaddexp(b:masked_fill(neither, 0)):masked_fill(neither, -math.huge)
end

---log(cumsum(exp(x))) along a dimension, without overflow.
---@param dim integer
---@return taper.Tensor
function Tensor:logcumsumexp(dim)
  dim = dims.position("logcumsumexp", self, dim)
  return composite.in_float32(composite.result_dtype("logcumsumexp", self), cumulative.scan, self, dim, add_logs)
end

local function running_extreme(op, extreme, x, dim)
  dim = dims.position(op, x, dim)
  return scope.fuse(function()
    local values = x:detach()
    local is_record = values:eq(cumulative.scan(values, dim, extreme)):logical_or(values:isnan())
    local positions = cumulative.scan(ops.where(is_record, composite.positions(x, dim), 0), dim, ops.maximum)
    return x:gather(dim, positions), arguments.extra_result(positions)
  end)
end

---The largest value so far along a dimension, and the last position where it was. NaN is the largest.
---@param dim integer
---@return taper.Tensor values, taper.Tensor positions
function Tensor:cummax(dim) return running_extreme("cummax", ops.maximum, self, dim) end

---The smallest value so far along a dimension, and the last position where it was. NaN is the smallest.
---@param dim integer
---@return taper.Tensor values, taper.Tensor positions
function Tensor:cummin(dim) return running_extreme("cummin", ops.minimum, self, dim) end

return cumulative
