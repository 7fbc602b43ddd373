-- Sorting. It is stable, NaN is the largest value, and positions count from 0.
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local dims = require "taper.tensor.layout"
local handle = require "taper.tensor.handle"
local scope = require "taper.tensor.scope"

local raise = core.raise

---@class taper.Tensor
local Tensor = handle.Tensor

local function order(op, x, dim, descending)
  return handle.make(core.C.tp_argsort, handle.pointer(op, x), dims.one(op, x, dim or -1), descending)
end

---The positions that sort the tensor along `dim`, the last by default.
---@param dim? integer
---@param options? {descending?: boolean}
---@return taper.Tensor
function Tensor:argsort(dim, options)
  dim, options = dims.reduction("argsort", self, dim, options, { descending = false })
  return order("argsort", self, dim, options.descending)
end

---The values sorted along `dim`, the last by default, and the positions that they came from.
---@param dim? integer
---@param options? {descending?: boolean}
---@return taper.Tensor values, taper.Tensor positions
function Tensor:sort(dim, options)
  dim, options = dims.reduction("sort", self, dim, options, { descending = false })
  local positions = order("sort", self, dim, options.descending)
  return self:gather(dim or -1, positions), arguments.extra_result(positions)
end

---The `k` largest values along `dim`, the last by default, largest first, and their positions.
---@param k integer
---@param dim? integer
---@param options? {largest?: boolean} false for the smallest
---@return taper.Tensor values, taper.Tensor positions
function Tensor:topk(k, dim, options)
  dim, options = dims.reduction("topk", self, dim, options, { largest = true })
  dim = dims.position("topk", self, dim or -1)
  if arguments.integer("topk", "k", k) < 0 or k > self:size(dim) then
    raise("topk: cannot take %d from a dimension of size %d", k, self:size(dim))
  end
  return scope.fuse(function()
    local positions = order("topk", self, dim, options.largest):narrow(dim, 1, k):clone()
    return self:gather(dim, positions), arguments.extra_result(positions)
  end)
end

---For each of `values`, how many elements of the tensor's sorted rows are below it, or with `right` not above it. The
---tensor is one row, or has a row for each row of `values`.
---@param values taper.Tensor
---@param options? {right?: boolean}
---@return taper.Tensor
function Tensor:searchsorted(values, options)
  local right = arguments.options("searchsorted", options, { right = false }).right
  handle.peek("searchsorted", values)
  local function batch(x) return table.concat(x:shape(), ", ", 1, x:dim() - 1) end
  if self:dim() == 0 or self:dim() > 1 and batch(self) ~= batch(values) then
    raise("searchsorted: rows of shape %s do not fit values of shape %s",
      arguments.shape_text(self), arguments.shape_text(values))
  end
  return scope.fuse(function()
    local rows, wanted, size = self:detach(), self:dim() == 1 and values:flatten() or values, self:size(-1)
    local count = create.zeros(wanted:shape(), composite.like(wanted, { dtype = "int64" }))
    for power = select(2, math.frexp(size)) - 1, 0, -1 do
      local longer = (count + 2 ^ power):clamp_max(size)
      local probe = rows:gather(-1, longer - 1)
      count = (right and probe:gt(wanted) or probe:ge(wanted)):where(count, longer)
    end
    return count:view_as(values)
  end)
end
