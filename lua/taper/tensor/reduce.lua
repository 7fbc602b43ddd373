-- Reductions. Each takes one dimension, a list of them, or nothing for all.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local dims = require "taper.tensor.layout"
local handle = require "taper.tensor.handle"

local C, make, pointer = core.C, handle.make, handle.pointer

---@class taper.Tensor
local Tensor = handle.Tensor

---@class taper.ReduceOptions
---@field keepdim? boolean keep the reduced dimensions, with size 1
---@field dtype? taper.Dtype

local OPTIONS = { keepdim = false, dtype = arguments.OPTIONAL }

local function reduce(op, reducer, x, dim, options)
  dim, options = dims.reduction(op, x, dim, options, OPTIONS)
  local dtype = options.dtype and arguments.dtype(op, options.dtype) or -1
  return make(C.tp_reduce, reducer, pointer(op, x), dims.mask(op, x, dim), options.keepdim, dtype)
end

---The sum, made in float32 or wider; int64 for integers.
---@param dim? integer|integer[]
---@param options? taper.ReduceOptions
---@return taper.Tensor
function Tensor:sum(dim, options) return reduce("sum", C.TP_SUM, self, dim, options) end

---The product; int64 for integers.
---@param dim? integer|integer[]
---@param options? taper.ReduceOptions
---@return taper.Tensor
function Tensor:prod(dim, options) return reduce("prod", C.TP_PRODUCT, self, dim, options) end

---The largest value; NaN wins.
---@param dim? integer|integer[]
---@param options? taper.ReduceOptions
---@return taper.Tensor
function Tensor:amax(dim, options) return reduce("amax", C.TP_MAX, self, dim, options) end

---The smallest value; NaN wins.
---@param dim? integer|integer[]
---@param options? taper.ReduceOptions
---@return taper.Tensor
function Tensor:amin(dim, options) return reduce("amin", C.TP_MIN, self, dim, options) end

---Running sums along a dimension.
---@param dim integer
---@return taper.Tensor
function Tensor:cumsum(dim) return make(C.tp_cumsum, pointer("cumsum", self), dims.one("cumsum", self, dim)) end
