-- tp.quantize: a tensor's values as a format would hold them.
local Cast = require "taper.precision.cast"
local arguments = require "taper.internal.arguments"
local autograd = require "taper.tensor.autograd"
local blocks = require "taper.precision.blocks"
local core = require "taper.internal.core"
local formats = require "taper.precision.formats"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local ops = require("taper.tensor.pointwise").ops
local scope = require "taper.tensor.scope"

local quantize = {}

---@class taper.QuantizeOptions: taper.CastOptions, taper.ScalingOptions
---@field scale? "current"|number|taper.Tensor one scale for the tensor: from its amax, or as given
---@field target? number what amax is scaled to; the format's largest value by default
---@field dim? integer the dimension that blocks run along; the last by default

local OPTIONS = arguments.merged(Cast.OPTIONS, { dim = arguments.OPTIONAL })

---The cast that the arguments of tp.quantize or tp.pack describe, and the dimension of its blocks, from 1.
---@nodoc
---@param op string
---@param rank integer
---@param format any
---@param options any
---@return taper.Cast, integer
function quantize.describe(op, rank, format, options)
  options = arguments.options(op, options, OPTIONS)
  local last = math.max(rank, 1)
  local dim = arguments.position(op, "dimension", options.dim or -1, last)
  options.dim = nil
  local cast = Cast.new(op, formats.get(op, format), options)
  for _, key in ipairs({ "target", "scale_rule" }) do
    if options[key] and not cast.block and cast.scale ~= "current" then
      core.raise('%s: %s needs a block or scale = "current"', op, key)
    end
  end
  return cast, cast.block and dim or last
end

---`x` as a matrix whose rows run along `dim`.
---@nodoc
---@param x taper.Tensor
---@param dim integer
---@return taper.Tensor
function quantize.along(x, dim)
  if dim >= x:dim() then return blocks.as_matrix(x) end
  return x:dim() == 2 and blocks.transposed(x, -2, -1) or blocks.as_matrix(x:movedim(dim, -1))
end

---The inverse of quantize.along, for a tensor of `shape`, except that it may have another size along `dim`.
---@nodoc
---@param matrix taper.Tensor
---@param shape integer[]
---@param dim integer
---@return taper.Tensor
function quantize.back(matrix, shape, dim)
  if #shape == 0 then return matrix:reshape(matrix:numel() == 1 and {} or { matrix:numel() }) end
  local moved = { unpack(shape) }
  table.remove(moved, dim)
  moved[#moved + 1] = matrix:size(-1)
  return matrix:reshape(moved):movedim(-1, dim):contiguous()
end

local function round_trip(x, cast, dim)
  local dtype = x:is_floating_point() and x:dtype() or "float32"
  if not cast.block then return cast:values(cast:round(x, {}), dtype, true) end
  return quantize.back(cast:values(cast:round(quantize.along(x, dim), {}), dtype, true), x:shape(), dim)
end

-- As in "Learned Step Size Quantization" (Esser et al., arXiv 1902.08153): rounding counts as the identity, and a
-- clipped value as a constant of the format.
local with_learned_scale = autograd.custom_op({
  forward = function(saved, x, scale, cast, dim)
    local y = scope.fuse(round_trip, x, cast, dim)
    saved.x, saved.scale, saved.y, saved.range = x, scale, y, cast.format.range
    return y
  end,
  backward = function(saved, grad)
    return scope.fuse(function()
      local x, scale = saved.x:float(), saved.scale
      local scaled = x * scale
      local inside = scaled:ge(saved.range[1]):logical_and(scaled:le(saved.range[2]))
      local each, dims = grad:float() * (ops.where(inside, x, 0) - saved.y:float()) / scale, {}
      for d = 1, each:dim() do
        local own = d - each:dim() + scale:dim()
        dims[#dims + 1] = (own < 1 or scale:size(own) == 1) and d or nil
      end
      return grad, (dims[1] and each:sum(dims) or each):reshape(scale:shape()):to(scale:dtype())
    end)
  end,
})

---Scales `x`, rounds it to `format` and undoes the scale. The result is a plain tensor of x's dtype, and its gradient
---goes to `x` unchanged, and to a `scale` that requires one. A cast with a scale saturates unless told not to.
---@param x taper.Tensor
---@param format taper.Format|string
---@param options? taper.QuantizeOptions
---@return taper.Tensor
function quantize.quantize(x, format, options)
  local op = "quantize"
  handle.peek(op, x)
  local cast, dim = quantize.describe(op, x:dim(), format, options)
  local scale = cast.scale --[[@as taper.Tensor]]
  if core.modes.grad and handle.is_tensor(scale) and scale.requires_grad then
    return with_learned_scale(x, scale, cast, dim)
  end
  local y = scope.fuse(modes.no_grad, round_trip, x, cast, dim)
  return handle.make(core.C.tp_straight_through, handle.pointer(op, x), handle.pointer(op, y))
end

return quantize
