-- Random tensors. A seed gives the same uniform stream on every device.
local ffi = require "ffi"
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

local random = {}

local function numbers(op, a, b)
  if type(a) ~= "number" or type(b) ~= "number" then
    raise("%s: expected numbers, got %s and %s", op, arguments.describe(a), arguments.describe(b))
  end
  return a, b
end

local function refill(op, x, draw, scale, shift)
  if not x:is_floating_point() then raise("%s: not defined for %s", op, x:dtype()) end
  scope.fuse(function()
    -- Where nothing is scaled, drawing in x's own dtype keeps uniform values below 1.
    local dtype = scale == 1 and shift == 0 and x:dtype() or composite.wide_dtype(x)
    x:copy_(draw(x:shape(), composite.like(x, { dtype = dtype })) * scale + shift)
  end)
  return x
end

---Fills the tensor from a normal distribution.
---@param mean? number 0 by default
---@param std? number 1 by default
---@return taper.Tensor self
function Tensor:normal_(mean, std)
  mean, std = numbers("normal_", mean or 0, std or 1)
  if std < 0 then raise("normal_: the standard deviation must not be negative, got %g", std) end
  return refill("normal_", self, create.randn, std, mean)
end

---Fills the tensor uniformly between `low` and `high`.
---@param low? number 0 by default
---@param high? number 1 by default
---@return taper.Tensor self
function Tensor:uniform_(low, high)
  low, high = numbers("uniform_", low or 0, high or 1)
  if low > high then raise("uniform_: low must not be above high, got %g and %g", low, high) end
  return refill("uniform_", self, create.rand, high - low, low)
end

local function coin_flips(op, x, p)
  if type(p) == "number" and not (p >= 0 and p <= 1) then
    raise("%s: the probability must be in [0, 1], not %g", op, p)
  end
  return create.rand(x:shape(), { device = x:device() }):lt(p)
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
  local bits = handle.make(core.C.tp_random, rank, sizes, true, arguments.device("multinomial", device))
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
    return handle.make(core.C.tp_check_index, handle.pointer("multinomial", marked), classes)
  end)
end

---0 to count - 1 in a random order; int64 by default.
---@param count integer
---@param options? taper.TensorOptions
---@return taper.Tensor
function random.randperm(count, options)
  if arguments.integer("randperm", "the count", count) < 0 then raise("randperm: the count must not be negative") end
  return create.with_options("randperm", options, "int64", function(dtype, device)
    return scope.fuse(function()
      local keys = create.randint(0, 2 ^ 53, { count }, { device = ffi.string(core.C.tp_device_name(device)) })
      return keys:argsort():to(arguments.dtype_names[dtype])
    end)
  end)
end

return random
