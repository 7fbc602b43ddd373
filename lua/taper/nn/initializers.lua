-- nn.init: first values for parameters. Each function fills a tensor in place, without a gradient, and returns it.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local linalg = require "taper.tensor.linalg"
local members = require "taper.nn.members"
local modes = require "taper.tensor.modes"
local random = require "taper.tensor.random"
local shares = require "taper.internal.shares"
local tp = require "taper.tensor"

local init = {}

---Where values for `x` go. A rank that does not hold it still draws them, which keeps its random stream in step.
local function target(x)
  return shares.is_absent(x) and tp.empty(x:shape(), { dtype = x:dtype(), device = x:device() }) or x
end

local function fill(x, values)
  if modes.get("skipping_init") then return x end
  tp.no_grad(tp.fuse, function() target(x):copy_(values(x:shape(), { device = x:device() })) end)
  return x
end

---Calls `fn(...)` with these functions doing nothing, to build a model whose weights are about to be loaded.
---@param fn any a function or a class
---@param ... any
---@return any ...
function init.skip(fn, ...) return modes.with("skipping_init", true, fn, ...) end

---Like init.skip, but new parameters have no memory either: each is one element, expanded to its shape.
---@nodoc
---@param fn function
---@param ... any
---@return any ...
function init.shapes_only(fn, ...) return modes.with("skipping_init", "shapes", fn, ...) end

---One value throughout.
---@param x taper.Tensor
---@param value number
---@return taper.Tensor x
function init.constant_(x, value)
  return fill(x, function() return value end)
end

---Zeros throughout.
---@param x taper.Tensor
---@return taper.Tensor x
function init.zeros_(x) return init.constant_(x, 0) end

---Ones throughout.
---@param x taper.Tensor
---@return taper.Tensor x
function init.ones_(x) return init.constant_(x, 1) end

---Uniform values from `low` up to but without `high`.
---@param x taper.Tensor
---@param low? number 0 by default
---@param high? number 1 by default
---@return taper.Tensor x
function init.uniform_(x, low, high)
  if not modes.get("skipping_init") then tp.no_grad(tp.scope, function() target(x):uniform_(low, high) end) end
  return x
end

---Normal values.
---@param x taper.Tensor
---@param mean? number 0 by default
---@param std? number 1 by default
---@return taper.Tensor x
function init.normal_(x, mean, std)
  return fill(x, function(shape, options) return tp.randn(shape, options) * (std or 1) + (mean or 0) end)
end

---The inverse of erf: Winitzki's approximation (2008), refined by Newton's method.
local function erfinv(y)
  local logarithm = (1 - y:square()):log()
  local middle = 2 / (math.pi * 0.147) + logarithm / 2
  local x = y:sign() * ((middle:square() - logarithm / 0.147):sqrt() - middle):clamp_min(0):sqrt()
  for _ = 1, 3 do
    x = x - (x:erf() - y) * x:square():exp() * (math.sqrt(math.pi) / 2)
  end
  return x
end

---Normal values that lie from `low` to `high`. As in PyTorch, the bounds are values, not multiples of `std`.
---@param x taper.Tensor
---@param mean? number 0 by default
---@param std? number 1 by default
---@param low? number -2 by default
---@param high? number 2 by default
---@return taper.Tensor x
function init.trunc_normal_(x, mean, std, low, high)
  local op = "trunc_normal_"
  mean, std, low, high = mean or 0, arguments.positive_number(op, "std", std or 1), low or -2, high or 2
  if not (low < high and low - mean < 7 * std and mean - high < 7 * std) then
    core.raise("%s: low must be below high, and the range within 7 deviations of the mean", op)
  end
  local least, most = random.held_within(op, arguments.dtype(op, x:dtype()), low, high, true)
  return fill(x, function(shape, options)
    local scale, like = std * math.sqrt(2), { dtype = "float64", device = options.device }
    local first, last = tp.full({}, (low - mean) / scale, like):erf(), tp.full({}, (high - mean) / scale, like):erf()
    local quantiles = first + (last - first) * (tp.rand(shape, options):double() + 2 ^ -25) -- never an end of the range
    return (erfinv(quantiles) * scale + mean):clamp(least, most)
  end)
end

local function fans(op, x)
  if x:dim() < 2 then core.raise("%s: a weight needs at least 2 dimensions, not %d", op, x:dim()) end
  return x:numel() / x:size(1), x:numel() / x:size(2)
end

---Uniform with variance 2 / (fan in + fan out), times `gain` squared (Glorot and Bengio, 2010).
---@param x taper.Tensor
---@param gain? number
---@return taper.Tensor x
function init.xavier_uniform_(x, gain)
  local fan_in, fan_out = fans("xavier_uniform_", x)
  local bound = (gain or 1) * math.sqrt(6 / (fan_in + fan_out))
  return init.uniform_(x, -bound, bound)
end

---Normal with variance 2 / fan in, for a layer before a ReLU (He et al., 2015).
---@param x taper.Tensor
---@return taper.Tensor x
function init.kaiming_normal_(x) return init.normal_(x, 0, math.sqrt(2 / fans("kaiming_normal_", x))) end

---Orthonormal rows or columns, whichever are fewer, times `gain` (Saxe et al., 2013). Dimensions after the first count
---as one.
---@param x taper.Tensor
---@param gain? number
---@return taper.Tensor x
function init.orthogonal_(x, gain)
  fans("orthogonal_", x)
  if x:numel() == 0 then return x end
  local rows, cols = x:size(1), x:numel() / x:size(1)
  return fill(x, function(shape, options)
    local normal = tp.randn({ math.max(rows, cols), math.min(rows, cols) }, options)
    local q, r = linalg.qr(x:dtype() == "float64" and normal:double() or normal)
    q = q * r:diagonal():sign() * (gain or 1) -- with R's diagonal positive, Q is uniform (Mezzadri, 2007)
    return (rows < cols and q:t() or q):reshape(shape)
  end)
end

---A parameter with no values yet, where a layer's options put it.
---@nodoc
---@param shape integer[]
---@param options {dtype?: taper.Dtype, device?: string}
---@return taper.Tensor
function init.parameter(shape, options)
  local like = { dtype = options.dtype, device = options.device }
  local function allocate()
    return modes.get("skipping_init") == "shapes" and tp.empty({}, like):expand(shape) or tp.empty(shape, like)
  end
  local new_matrix = #shape > 1 and modes.get("new_matrix") -- tp.dist.build sets it
  return new_matrix and new_matrix(shape, like, allocate) or members.Parameter(allocate())
end

---The weight (out, ...) and the bias of a linear map: uniform within 1 / sqrt(fan in) as in PyTorch, or with
---`options.std` a normal weight and a zero bias.
---@nodoc
---@param shape integer[]
---@param options {bias: boolean, std?: number, dtype?: taper.Dtype, device?: string}
---@param outputs? integer the length of the bias, if that is not the first size
---@return taper.Tensor weight, taper.Tensor? bias
function init.affine(shape, options, outputs)
  local weight = init.parameter(shape, options)
  local bias = options.bias and init.parameter({ outputs or shape[1] }, options) or nil
  if options.std then return init.normal_(weight, 0, options.std), bias and init.zeros_(bias) end
  local bound = fans("init", weight) ^ -0.5
  return init.uniform_(weight, -bound, bound), bias and init.uniform_(bias, -bound, bound)
end

return init
