-- Rounding what an optimiser keeps in few bits. An update is often smaller than the format's step, so only stochastic
-- rounding lets it count.
local formats = require "taper.precision.formats"
local ops = require("taper.tensor.pointwise").ops
local tp = require "taper.tensor"

local rounding = {}

local FIRST_SEED = 2 ^ 52 -- far from the seeds that people type

---Uniform numbers for the tensors of one step, a new draw with each call. They depend on the step and the order alone,
---not on the device's stream, so that ranks stay equal and a state dict is all that a resumed optimiser needs.
---@param steps taper.Tensor the optimiser's count
---@return taper.Dither
function rounding.dither(steps)
  local draws = 0
  return function(x)
    draws = draws + 1
    local index = tp.arange(0, x:numel(), { device = x:device() }):view(x:shape())
    return ops.random_dither(FIRST_SEED + draws, steps:to(x:device()), index)
  end
end

---Writes the float32 `x` into the narrower `p`.
---@param p taper.Tensor
---@param x taper.Tensor
---@param dither taper.Dither
function rounding.write(p, x, dither)
  p:copy_(formats.get("master = false", p:stored_dtype()):round_dithered(x, dither(x)))
end

local function least_positive(format)
  for _, value in ipairs(format.grid and format.grid.values or {}) do
    if value > 0 then return value end
  end
  return format.smallest
end

---Rounds a matrix of state. Where a block has no negative value, nothing positive becomes zero: such state is a sum of
---squares, as Adam's second moment is, and the update divides by it.
---@param cast taper.Cast
---@param matrix taper.Tensor
---@param dither? taper.Dither
---@return taper.Rounded
function rounding.state(cast, matrix, dither)
  local rounded = cast:round(matrix, { dither = dither, unwatched = true })
  if not (cast.block or cast.scale) then return rounded end
  local source, parts = assert(rounded.source), rounded.parts
  local squares = (cast.block and source:amin(-1, { keepdim = true }) or source:amin()):ge(0)
  local least = least_positive(cast.format) + (parts.zero or 0)
  rounded.elements = ops.where(squares:logical_and(source:gt(0)), rounded.elements:clamp_min(least), rounded.elements)
  if cast.least_scale and cast.least_scale > 0 then
    parts.scale = ops.where(squares, parts.scale:clamp_min(cast.least_scale), parts.scale)
  end
  return rounded
end

return rounding
