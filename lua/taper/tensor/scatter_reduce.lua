-- scatter_reduce. The core scatters only by adding or overwriting, so the other reductions sort by position, scan each
-- run of equal positions, and write the run's last result.
local arguments = require "taper.internal.arguments"
local autograd = require "taper.tensor.autograd"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local cumulative = require "taper.tensor.cumulative"
local dims = require "taper.tensor.layout"
local handle = require "taper.tensor.handle"
local ops = require("taper.tensor.pointwise").ops
local scope = require "taper.tensor.scope"

---@class taper.Tensor
local Tensor = handle.Tensor

---Each reduction takes x, the source, and this.
---@class taper.Scatter
---@field dim integer
---@field index taper.Tensor with the source's shape
---@field counts taper.Tensor how many elements of the source reach each of x's
---@field include_self boolean

local function sum(x, source, at)
  return (at.include_self and x or x:masked_fill(at.counts:gt(0), 0)):scatter_add(at.dim, at.index, source)
end

local function mean(x, source, at)
  local terms = at.include_self and at.counts + 1 or at.counts:clamp_min(1)
  return (x:is_floating_point() and ops.div or ops.floor_divide)(sum(x, source, at), terms)
end

local function fold(x, source, at, combine)
  local dim, size = at.dim, x:size(at.dim)
  local positions, order = at.index:long():sort(dim)
  local running = cumulative.scan(source:gather(dim, order), dim, combine, positions)
  local is_end = composite.positions(order, dim):eq(order:size(dim) - 1)
  local is_last = positions:ne(positions:roll(-1, dim)):logical_or(is_end)
  local slots = create.zeros(dims.spliced(x:shape(), dim, dim, { size + 1 }), composite.like(x)) -- a spare for the rest
  local folded = slots:scatter(dim, ops.where(is_last, positions, size), running):narrow(dim, 1, size)
  return ops.where(at.counts:gt(0), at.include_self and combine(x, folded) or folded, x)
end

-- The elements that equal the result share its gradient evenly, which a chain of pairwise maxima would not give.
local extreme = autograd.custom_op({
  forward = function(saved, x, source, at, combine)
    saved.x, saved.source, saved.at, saved.y = x, source, at, fold(x, source, at, combine)
    return saved.y
  end,
  backward = function(saved, grad)
    local at, y = saved.at, saved.y
    local function reaches(candidate, result) return candidate:eq(result):logical_or(candidate:isnan()) end
    return scope.fuse(function()
      local from_x = at.include_self and reaches(saved.x, y) or at.counts:eq(0)
      local from_source = reaches(saved.source, y:gather(at.dim, at.index))
      local share = grad / from_x:long():scatter_add(at.dim, at.index, from_source)
      return ops.where(from_x, share, 0), ops.where(from_source, share:gather(at.dim, at.index), 0)
    end)
  end,
})

local REDUCTIONS = {
  sum = sum,
  mean = mean,
  prod = function(x, source, at) return fold(x, source, at, ops.mul) end,
  amax = function(x, source, at) return extreme(x, source, at, ops.maximum) end,
  amin = function(x, source, at) return extreme(x, source, at, ops.minimum) end,
}

---The part of `source` that the index covers.
local function covered(source, index)
  local fits = source:dim() == index:dim()
  for d = 1, fits and index:dim() or 0 do
    fits = fits and source:size(d) >= index:size(d)
  end
  if not fits then
    core.raise("scatter_reduce: a source of shape %s does not cover an index of shape %s",
      arguments.shape_text(source), arguments.shape_text(index))
  end
  for d, size in ipairs(index:shape()) do
    if source:size(d) > size then source = source:narrow(d, 1, size) end
  end
  return source
end

---A copy in which the elements of `source` are combined at `index` along `dim`: with the one that was there, unless
---`include_self` is false. The mean of integers rounds down.
---@param dim integer
---@param index taper.Tensor
---@param source taper.Tensor
---@param reduce "sum"|"prod"|"mean"|"amax"|"amin"
---@param options? {include_self?: boolean}
---@return taper.Tensor
function Tensor:scatter_reduce(dim, index, source, reduce, options)
  local op = "scatter_reduce"
  local at = arguments.options(op, options, { include_self = true })
  local reduction = arguments.choice(op, "reduction", reduce, REDUCTIONS)
  handle.peek(op, index)
  handle.peek(op, source)
  at.dim, at.index = dims.position(op, self, dim), index
  local wide = self:is_floating_point() and composite.wide_dtype(self) or "int64"
  return scope.fuse(function()
    at.counts = create.zeros(self:shape(), composite.like(self, { dtype = "int32" })):scatter_add(at.dim, index, 1)
    return reduction(self:to(wide), covered(source, index):to(wide), at):type_as(self)
  end)
end
composite.in_place("scatter_reduce")
