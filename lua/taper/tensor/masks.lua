-- Choosing elements by a condition.
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local dims = require "taper.tensor.layout"
local finfo = require "taper.tensor.finfo"
local handle = require "taper.tensor.handle"
local ops = require("taper.tensor.pointwise").ops
local scope = require "taper.tensor.scope"
local shapes = require "taper.tensor.shape"

local raise = core.raise

---@class taper.Tensor
local Tensor = handle.Tensor

local function check_mask(op, mask)
  handle.peek(op, mask)
  if mask:dtype() ~= "bool" then raise("%s: the mask must be bool, not %s", op, mask:dtype()) end
end

---`value` in a form that leaves x's dtype as it is.
local function as_fill_value(x, value)
  if handle.is_tensor(value) then return value:to(x:dtype()) end
  return x:is_floating_point() and value or create.full({}, value, composite.like(x))
end

---A copy with `value` where the bool `mask` holds.
---@param mask taper.Tensor
---@param value taper.Operand
---@return taper.Tensor
function Tensor:masked_fill(mask, value)
  check_mask("masked_fill", mask)
  return scope.fuse(function() return ops.where(mask, as_fill_value(self, value), self) end)
end
composite.in_place("masked_fill")

---Limits the values to [low, high]; either may be nil. NaN stays NaN.
---@param low? taper.Operand
---@param high? taper.Operand
---@return taper.Tensor
function Tensor:clamp(low, high)
  if low and high then return ops.clamp_between(self, low, high) end
  if not low and not high then raise("clamp: expected a lower limit, an upper one, or both") end
  return low and self:clamp_min(low) or self:clamp_max(high)
end
composite.in_place("clamp")

---Replaces NaN, by default with 0, and the infinities, by default with the dtype's largest finite values.
---@param options? {nan?: number, posinf?: number, neginf?: number}
---@return taper.Tensor
function Tensor:nan_to_num(options)
  local largest = self:is_floating_point() and finfo(self:dtype()).max
  options = arguments.options("nan_to_num", options, { nan = 0, posinf = largest or 0, neginf = -(largest or 0) })
  if not largest then return self:clone() end
  return scope.fuse(function()
    local bounded = ops.where(self:isinf(), options.neginf, self):masked_fill(self:eq(math.huge), options.posinf)
    return bounded:masked_fill(self:isnan(), options.nan)
  end)
end
composite.in_place("nan_to_num")

local function triangle(op, compare, x, diagonal)
  if x:dim() < 2 then raise("%s: expected at least 2 dimensions, got shape %s", op, arguments.shape_text(x)) end
  diagonal = arguments.integer(op, "the diagonal", diagonal or 0)
  return scope.fuse(function()
    local rows, columns = composite.positions(x, x:dim() - 1), composite.positions(x, x:dim())
    return ops.where(compare(columns, rows + diagonal), x, false)
  end)
end

---Zeroes each matrix above a diagonal: the main one, or one that many places higher.
---@param diagonal? integer
---@return taper.Tensor
function Tensor:tril(diagonal) return triangle("tril", ops.le, self, diagonal) end
composite.in_place("tril")

---Zeroes each matrix below a diagonal: the main one, or one that many places higher.
---@param diagonal? integer
---@return taper.Tensor
function Tensor:triu(diagonal) return triangle("triu", ops.ge, self, diagonal) end
composite.in_place("triu")

-- ---- Results whose size depends on the values ----

---The row-major offsets of the non-zero elements.
local function offsets(op, x)
  composite.refuse_in_trace(op, "use tp.where or masked_fill")
  local chosen = x:flatten():ne(0)
  local count = chosen:sum():item()
  return scope.fuse(function()
    local slots = ops.where(chosen, chosen:cumsum(1) - 1, count) -- the others land in a spare slot
    local found = create.zeros({ count + 1 }, { dtype = "int64", device = x:device() })
    return found:scatter(1, slots, composite.positions(chosen, 1)):narrow(1, 1, count)
  end)
end

---The positions of the non-zero elements, from 0, as an int64 matrix with a row for each. It waits for the device.
---@return taper.Tensor
function Tensor:nonzero()
  return scope.scope(function()
    local flat, shape, columns = offsets("nonzero", self), self:shape(), {}
    if #shape == 0 then return create.empty({ flat:numel(), 0 }, composite.like(flat)) end
    for d, size in ipairs(shape) do
      columns[d] = flat:floor_divide(dims.product(shape, d + 1)) % size
    end
    return shapes.stack(columns, 2)
  end)
end

---The elements where the bool `mask` holds, as a vector; the two broadcast. It waits for the device.
---@param mask taper.Tensor
---@return taper.Tensor
function Tensor:masked_select(mask)
  check_mask("masked_select", mask)
  local shape = dims.broadcast("masked_select", { self, mask })
  return scope.scope(
    function() return self:expand(shape):flatten():gather(1, offsets("masked_select", mask:expand(shape))) end
  )
end

-- ---- Comparing whole tensors ----

---Where |self - other| <= atol + rtol * |other|. Infinities are close only to themselves.
---@param other taper.Tensor
---@param options? {rtol?: number, atol?: number, equal_nan?: boolean} 1e-5, 1e-8 and false by default
---@return taper.Tensor
function Tensor:isclose(other, options)
  options = arguments.options("isclose", options, { rtol = 1e-5, atol = 1e-8, equal_nan = false })
  handle.peek("isclose", other)
  return scope.fuse(function()
    local a, b = composite.widen(self:detach()), composite.widen(other:detach())
    local gap = (a - b):abs()
    local close = a:eq(b):logical_or(gap:isfinite():logical_and(gap:le(b:abs() * options.rtol + options.atol)))
    return options.equal_nan and close:logical_or(a:isnan():logical_and(b:isnan())) or close
  end)
end

---Whether every element is close, as for isclose. It waits for the device.
---@param other taper.Tensor
---@param options? {rtol?: number, atol?: number, equal_nan?: boolean}
---@return boolean
function Tensor:allclose(other, options) return self:isclose(other, options):all():item() end

---Whether the shapes and all the values are equal. It waits for the device.
---@param other taper.Tensor
---@return boolean
function Tensor:equal(other)
  handle.peek("equal", other)
  return arguments.shape_text(self) == arguments.shape_text(other) and self:eq(other):all():item()
end
