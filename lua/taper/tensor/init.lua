-- Loads every tensor method, and gathers the functions that the `taper` module exports for tensors.
local algebra = require "taper.tensor.algebra"
local create = require "taper.tensor.create"
local handle = require "taper.tensor.handle"
local like = require "taper.tensor.like"
local pointwise = require "taper.tensor.pointwise"
local product = require "taper.tensor.product"
local random = require "taper.tensor.random"
local shapes = require "taper.tensor.shape"
local views = require "taper.tensor.views"
require "taper.tensor.arithmetic"
require "taper.tensor.convert"
require "taper.tensor.gather"
require "taper.tensor.hif8"
require "taper.tensor.index"
require "taper.tensor.masks"
require "taper.tensor.reduce"
require "taper.tensor.softmax"
require "taper.tensor.sort"
require "taper.tensor.statistics"

local functions = { is_tensor = handle.is_tensor, linear = product.linear }
for _, group in ipairs({ algebra, create, like, random, shapes, views }) do
  for name, fn in pairs(group) do
    if name ~= "with_options" then functions[name] = fn end
  end
end

-- The methods that are also functions: tp.sum(x, 1) is x:sum(1).
local METHODS = [[
  addcdiv addcmul all allclose amax amin any argmax argmin argsort bernoulli bmm chunk clamp clone count_nonzero
  cumsum diag diagonal dot equal flatten flip gather gelu index_add index_copy index_fill index_select isclose
  log_softmax logsumexp masked_fill masked_select matmul max mean min mm movedim multinomial nan_to_num narrow nonzero
  norm one_hot outer pad permute prod repeat_interleave reshape roll scatter scatter_add searchsorted select softmax
  sort split squeeze std sum t tile topk transpose tril triu unbind unflatten unfold unsqueeze var]]
for name in METHODS:gmatch("%S+") do
  functions[name] = function(x, ...)
    handle.peek(name, x)
    return handle.Tensor[name](x, ...)
  end
end
for name in pairs(pointwise.rows) do
  functions[name] = pointwise.ops[name]
end

return functions
