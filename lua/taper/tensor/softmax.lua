-- Softmax and its logarithms. Each keeps one tensor for a gradient formula of its own.
local arguments = require "taper.internal.arguments"
local autograd = require "taper.tensor.autograd"
local composite = require "taper.tensor.composite"
local dims = require "taper.tensor.layout"
local handle = require "taper.tensor.handle"

local in_float32, widen = composite.in_float32, composite.widen

---@class taper.Tensor
local Tensor = handle.Tensor

local KEEP = { keepdim = true }

local function shifted(x, dim) return x:numel() > 0 and x - x:amax(dim, KEEP) or x:clone() end

---A method from `value(x, dim)` and `slope(y, grad, dim)`, which see wide tensors.
local function along_rows(op, value, slope)
  local apply = autograd.custom_op({
    forward = function(saved, x, dim, dtype)
      saved.y, saved.dim, saved.dtype = in_float32(dtype, value, x, dim), dim, x:dtype()
      return saved.y
    end,
    backward = function(saved, grad)
      return in_float32(saved.dtype, function(y) return slope(y, widen(grad), saved.dim) end, saved.y)
    end,
  })
  return function(x, dim, options)
    options = arguments.options(op, options, { dtype = arguments.OPTIONAL })
    return apply(x, dims.position(op, x, dim), composite.result_dtype(op, x, options.dtype))
  end
end

local softmax = along_rows("softmax", function(x, dim)
  local powers = shifted(x, dim):exp()
  return powers * powers:sum(dim, KEEP):reciprocal()
end, function(y, grad, dim) return y * (grad - (grad * y):sum(dim, KEEP)) end)

local log_softmax = along_rows("log_softmax", function(x, dim)
  local below = shifted(x, dim)
  return below - below:exp():sum(dim, KEEP):log()
end, function(y, grad, dim) return grad - y:exp() * grad:sum(dim, KEEP) end)

---exp(x) / sum(exp(x)) along `dim`, without overflow. A row of -inf gives NaN.
---@param dim integer
---@param options? {dtype?: taper.Dtype}
---@return taper.Tensor
function Tensor:softmax(dim, options) return softmax(self, dim, options) end

---The logarithm of softmax, without underflow.
---@param dim integer
---@param options? {dtype?: taper.Dtype}
---@return taper.Tensor
function Tensor:log_softmax(dim, options) return log_softmax(self, dim, options) end

---x less its largest finite value along `dim`, and that value.
local function below_largest(x, dim)
  if x:numel() == 0 then return x, 0 end
  local largest = x:amax(dim, KEEP)
  largest = largest:masked_fill(largest:isinf(), 0)
  return x - largest, largest
end

local logsumexp = autograd.custom_op({
  forward = function(saved, x, dim, dtype)
    saved.x, saved.dim = x, dim
    return in_float32(dtype, function(wide)
      local below, largest = below_largest(wide, dim)
      return below:exp():sum(dim, KEEP):log() + largest
    end, x)
  end,
  backward = function(saved, grad) -- softmax anew, since the rounded result has lost its low bits
    return in_float32(saved.x:dtype(), function(x)
      local powers = below_largest(x, saved.dim):exp()
      return powers * (widen(grad) / powers:sum(saved.dim, KEEP))
    end, saved.x)
  end,
})

---log(sum(exp(x))) over one dimension, a list of them, or all, without overflow.
---@param dim? integer|integer[]
---@param options? {keepdim?: boolean}
---@return taper.Tensor
function Tensor:logsumexp(dim, options)
  dim, options = dims.reduction("logsumexp", self, dim, options, { keepdim = false })
  local y = logsumexp(self, dim, self:is_floating_point() and composite.result_dtype("logsumexp", self) or "float32")
  return options.keepdim and y or y:squeeze(dim)
end
