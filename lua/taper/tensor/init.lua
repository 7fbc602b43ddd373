-- Loads every tensor method, and gathers the functions of this layer. `tp` offers them all, and the layers between
-- require this module under that name.
local algebra = require "taper.tensor.algebra"
local arguments = require "taper.internal.arguments"
local autograd = require "taper.tensor.autograd"
local control = require "taper.tensor.control"
local create = require "taper.tensor.create"
local finfo = require "taper.tensor.finfo"
local grouped = require "taper.tensor.grouped"
local handle = require "taper.tensor.handle"
local like = require "taper.tensor.like"
local modes = require "taper.tensor.modes"
local pointwise = require "taper.tensor.pointwise"
local product = require "taper.tensor.product"
local random = require "taper.tensor.random"
local scan = require "taper.tensor.scan"
local scope = require "taper.tensor.scope"
local shapes = require "taper.tensor.shape"
local views = require "taper.tensor.views"
require "taper.tensor.arithmetic"
require "taper.tensor.convert"
require "taper.tensor.cumulative"
require "taper.tensor.distribution"
require "taper.tensor.gather"
require "taper.tensor.hif8"
require "taper.tensor.index"
require "taper.tensor.masks"
require "taper.tensor.reduce"
require "taper.tensor.scatter_reduce"
require "taper.tensor.softmax"
require "taper.tensor.sort"
require "taper.tensor.statistics"

---@class taper.tensor
---@field [string] any
local functions = {
  finfo = finfo,
  is_tensor = handle.is_tensor,
  linear = product.linear,

  custom_op = autograd.custom_op,
  grad = autograd.grad,
  recompute = autograd.recompute,

  indices_valid = control.indices_valid,
  scan = scan.scan,
  state = control.state,
  tap = control.tap,
  when = control.when,

  allow_tf32 = modes.allow_tf32,
  deterministic = modes.deterministic,
  device_count = modes.device_count,
  enable_grad = modes.enable_grad,
  get_default_device = modes.get_default_device,
  is_grad_enabled = modes.is_grad_enabled,
  no_grad = modes.no_grad,
  seed = modes.seed,
  set_default_device = modes.set_default_device,
  synchronize = modes.synchronize,

  empty_cache = scope.empty_cache,
  fuse = scope.fuse,
  memory = scope.memory,
  reset_peak_memory = scope.reset_peak_memory,
  scope = scope.scope,
  set_memory_limit = scope.set_memory_limit,
}
for _, group in ipairs({ algebra, create, grouped, like, random, shapes, views }) do
  for name, fn in pairs(group) do
    if name ~= "with_options" and name ~= "check_ends" and name ~= "held_within" then functions[name] = fn end
  end
end

-- The methods that are also functions: tp.sum(x, 1) is x:sum(1).
local METHODS = [[
  addcdiv addcmul all allclose amax amin any argmax argmin argsort bernoulli bincount bmm chunk clamp clone
  count_nonzero cummax cummin cumprod cumsum diag diagonal dot equal flatten flip gather gelu index_add index_copy
  index_fill index_select isclose log_softmax logcumsumexp logsumexp masked_fill masked_select matmul max mean median
  min mm movedim multinomial nan_to_num narrow nonzero norm one_hot outer pad permute prod quantile repeat_interleave
  reshape roll scatter scatter_add scatter_reduce searchsorted select softmax sort split squeeze std sum t tile topk
  transpose tril triu unbind unflatten unfold unique unsqueeze var]]
for name in METHODS:gmatch("%S+") do
  functions[name] = function(x, ...)
    handle.peek(name, x)
    return handle.Tensor[name](x, ...)
  end
end
for name in pairs(pointwise.rows) do
  functions[name] = pointwise.ops[name]
end

arguments.strict(handle.Tensor)
return arguments.strict(functions)
