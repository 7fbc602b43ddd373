-- Random tensors. A seed gives the same uniform stream on every device.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local dims = require "taper.tensor.layout"
local handle = require "taper.tensor.handle"
local scope = require "taper.tensor.scope"

local C, raise, make = core.C, core.raise, handle.make

---@class taper.Tensor
local Tensor = handle.Tensor

local random = {}

local function sample(op, shape, options, dtype, combine)
  local rank, sizes = arguments.sizes(op, shape)
  return create.with_options(op, options, dtype, function(code, device)
    if dtype == "float32" and not C.tp_dtype_is_float(code) then raise("%s: the dtype must be floating", op) end
    return scope.fuse(function()
      local function draw(bits) return make(C.tp_random, rank, sizes, bits, device) end
      return combine(draw, arguments.dtype_names[code]):to(arguments.dtype_names[code])
    end)
  end)
end

---The value of the dtype that is nearest to `bound` on one side (1 for above), or equal to it if `inclusive`.
local function held_beside(dtype, bound, side, inclusive)
  local held, gap = C.tp_dtype_round(dtype, bound), math.max(math.abs(bound) * 2 ^ -53, 2 ^ -1074)
  while (held - bound) * side < 0 or held == bound and not inclusive do
    held, gap = C.tp_dtype_round(dtype, bound + side * gap), 2 * gap
  end
  return held
end

---The least and greatest values of the dtype from `low` to `high`. Random values are clamped to them, since rounding
---to the dtype could otherwise leave the range.
---@param op string
---@param dtype integer
---@param low number
---@param high number
---@param with_high boolean whether `high` itself is in the range
---@return number, number
function random.held_within(op, dtype, low, high, with_high)
  create.check_ends(op, dtype, low, high)
  local least, most = held_beside(dtype, low, 1, true), held_beside(dtype, high, -1, with_high)
  if least > most or most ~= most then
    raise("%s: %s has no value from %.17g to %.17g", op, arguments.dtype_names[dtype], low, high)
  end
  return least, most
end

local PRECISION = { bfloat16 = 8, float16 = 11, e4m3 = 4, e5m2 = 3 }

---Uniform in [0, 1). A seed gives the same values on every device.
---@param shape integer[]
---@param options? taper.TensorOptions
---@return taper.Tensor
function random.rand(shape, options)
  return sample("rand", shape, options, "float32", function(draw, dtype)
    local steps = PRECISION[dtype] and 2 ^ PRECISION[dtype] -- rounding to nearest could give 1
    return steps and (draw(false) * steps):floor() / steps or draw(false)
  end)
end

---Normal with mean 0 and variance 1, by the Box-Muller transform.
---@param shape integer[]
---@param options? taper.TensorOptions
---@return taper.Tensor
function random.randn(shape, options)
  return sample(
    "randn",
    shape,
    options,
    "float32",
    function(draw) return ((1 - draw(false)):log() * -2):sqrt() * (draw(false) * (2 * math.pi)):cos() end
  )
end

---Whole numbers from `low` up to but without `high`; int64 by default.
---@param low integer
---@param high integer
---@param shape integer[]
---@param options? taper.TensorOptions
---@return taper.Tensor
function random.randint(low, high, shape, options)
  if arguments.integer("randint", "low", low) >= arguments.integer("randint", "high", high) then
    raise("randint: low must be below high, got %d and %d", low, high)
  end
  return sample("randint", shape, options, "int64", function(draw, dtype)
    local code, span = arguments.dtype("randint", dtype), ffi.cast("int64_t", high) - low
    if dtype == "bool" and (low < 0 or high > 2) then raise("randint: bool holds only 0 and 1") end
    local least, most = random.held_within("randint", code, low, high - 1, true)
    local x = (draw(true):bitwise_right_shift(1) * 2 ^ 32 + draw(true)) % span + low
    return (least ~= low or most ~= high - 1) and x:clamp(least, most) or x
  end)
end

local function numbers(op, a, b)
  if type(a) ~= "number" or type(b) ~= "number" or (b - a) * 0 ~= 0 then
    raise("%s: expected finite numbers, got %s and %s", op, arguments.describe(a), arguments.describe(b))
  end
  return a, b
end

local function check_floating(op, x)
  if not x:is_floating_point() then raise("%s: not defined for %s", op, x:dtype()) end
end

---Fills the tensor from a normal distribution.
---@param mean? number 0 by default
---@param std? number 1 by default
---@return taper.Tensor self
function Tensor:normal_(mean, std)
  mean, std = numbers("normal_", mean or 0, std or 1)
  if std < 0 then raise("normal_: the standard deviation must not be negative, got %g", std) end
  check_floating("normal_", self)
  scope.fuse(function()
    local dtype = std == 1 and mean == 0 and self:dtype() or composite.wide_dtype(self)
    self:copy_(random.randn(self:shape(), composite.like(self, { dtype = dtype })) * std + mean)
  end)
  return self
end

---Fills the tensor uniformly from `low` up to but without `high`.
---@param low? number 0 by default
---@param high? number 1 by default
---@return taper.Tensor self
function Tensor:uniform_(low, high)
  low, high = numbers("uniform_", low or 0, high or 1)
  if low > high then raise("uniform_: low must not be above high, got %g and %g", low, high) end
  check_floating("uniform_", self)
  if low == high then return self:fill_(low) end
  local least, most = random.held_within("uniform_", C.tp_layout_of(self.ptr_).stored, low, high, false)
  local dtype = high - low > 2 ^ 127 and "float64" or composite.wide_dtype(self)
  if low == 0 and high == 1 then dtype = self:dtype() end -- the same values as tp.rand
  scope.fuse(function()
    local unit = random.rand(self:shape(), composite.like(self, { dtype = dtype }))
    self:copy_((unit * (high - low) + low):clamp(least, most))
  end)
  return self
end

local function coin_flips(op, x, p)
  if type(p) == "number" and not (p >= 0 and p <= 1) then
    raise("%s: the probability must be in [0, 1], not %g", op, p)
  end
  return random.rand(x:shape(), { device = x:device() }):lt(p)
end

---1 with the probability that each element gives, else 0.
---@return taper.Tensor
function Tensor:bernoulli()
  return scope.fuse(function() return coin_flips("bernoulli", self, self):to(self:dtype()) end)
end

---Fills the tensor with 1 with probability `p`, else 0.
---@param p? number|taper.Tensor 0.5 by default
---@return taper.Tensor self
function Tensor:bernoulli_(p)
  scope.fuse(function() self:copy_(coin_flips("bernoulli_", self, p or 0.5)) end)
  return self
end

---Uniform in (0, 1), in steps of 2^-32: float32's 2^-24 would overrate the rare classes of a large vocabulary.
local function open_unit(shape, device)
  local rank, sizes = arguments.sizes("multinomial", shape)
  local bits = make(C.tp_random, rank, sizes, true, arguments.device("multinomial", device))
  return (bits:double() + 0.5) * 2 ^ -32
end

---`count` positions, from 0, drawn from each row of non-negative weights. A row with a negative or non-finite weight,
---or too few positive ones, is reported as an index of -1.
---@param count integer
---@param options? {replacement?: boolean}
---@return taper.Tensor
function Tensor:multinomial(count, options)
  local replacement = arguments.options("multinomial", options, { replacement = false }).replacement
  composite.result_dtype("multinomial", self)
  if self:dim() < 1 or self:dim() > 2 then
    raise("multinomial: expected 1 or 2 dimensions, got shape %s", arguments.shape_text(self))
  end
  local classes = self:size(-1)
  if
    arguments.integer("multinomial", "the count", count) < 1 or count > classes and (not replacement or classes == 0)
  then
    raise("multinomial: cannot draw %d from %d classes%s", count, classes, replacement and "" or " without replacement")
  end
  return scope.fuse(function()
    local weights = self:detach():double()
    local drawn
    if replacement and count > 1 then
      local bounds = weights:cumsum(-1)
      local shape = dims.spliced(self:shape(), self:dim(), self:dim(), { count })
      drawn = bounds:searchsorted(open_unit(shape, self:device()) * bounds:narrow(-1, -1, 1))
    else -- the first to arrive in a race of exponential clocks
      local pace = weights / -open_unit(self:shape(), self:device()):log()
      drawn = count == 1 and pace:argmax(-1, { keepdim = true }) or select(2, pace:topk(count))
    end
    local sound = weights:ge(0):logical_and(weights:isfinite()):all(-1, { keepdim = true })
    local enough = weights:gt(0):sum(-1, { keepdim = true }):ge(replacement and 1 or count)
    local marked = sound:logical_and(enough):where(drawn, -1)
    return make(C.tp_check_index, handle.pointer("multinomial", marked), classes)
  end)
end

---0 to count - 1 in a random order; int64 by default.
---@param count integer
---@param options? taper.TensorOptions
---@return taper.Tensor
function random.randperm(count, options)
  if arguments.integer("randperm", "the count", count) < 0 then raise("randperm: the count must not be negative") end
  return create.with_options("randperm", options, "int64", function(dtype, device)
    for value = math.max(count - 2, 0), count - 1 do -- if two neighbours are exact, all below them are
      if C.tp_dtype_round(dtype, value) ~= value then
        raise("randperm: %s cannot hold %d", arguments.dtype_names[dtype], value)
      end
    end
    return scope.fuse(function()
      local keys = random.randint(0, 2 ^ 53, { count }, { device = ffi.string(C.tp_device_name(device)) })
      return keys:argsort():to(arguments.dtype_names[dtype])
    end)
  end)
end

return random
