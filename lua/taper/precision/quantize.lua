-- tp.quantize: a tensor's values as a format would hold them.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local formats = require "taper.precision.formats"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local scales = require "taper.precision.scales"
local scope = require "taper.tensor.scope"

local raise, OPTIONAL = core.raise, arguments.OPTIONAL

local quantize = {}

---@class taper.QuantizeOptions: taper.CastOptions
---@field scale? "current"|number|taper.Tensor one scale for the tensor: from its amax, or as given
---@field block? integer|integer[]|false what shares a scale: a length along the last dimension, or {rows, columns}
---@field scale_rule? taper.ScaleRule "exact" for one scale and "power_of_two" for blocks, unless the format has its own
---@field target? number what amax is scaled to; the format's largest value by default

local OPTIONS = { scale = OPTIONAL, block = OPTIONAL, scale_rule = OPTIONAL, target = OPTIONAL }
for key, default in pairs(formats.CAST_OPTIONS) do
  OPTIONS[key] = default
end

local function round_trip(x, format, options, cast)
  local scale, source = options.scale, x
  if options.block then source = scales.to_blocks(scales.as_matrix(x), options.block) end
  if options.block or scale == "current" then
    scale = scales.from_amax(scales.amax(source, options.block and { 2, 4 } or nil), options.target, options.scale_rule)
  end
  local y = format:round(source, scale, cast)
  if scale then y = y / scale end
  if options.block then y = scales.from_blocks(y, scales.as_matrix(x):shape()):reshape(x:shape()) end
  return x:is_floating_point() and y:to(x:dtype()) or y
end

---Scales `x`, rounds it to `format` and undoes the scale. The result is a plain tensor of x's dtype, and its gradient
---goes to `x` unchanged. A cast with a scale saturates unless told not to.
---@param x taper.Tensor
---@param format taper.Format|string
---@param options? taper.QuantizeOptions
---@return taper.Tensor
function quantize.quantize(x, format, options)
  local op = "quantize"
  handle.peek(op, x)
  format = formats.get(op, format)
  local given = arguments.options(op, options, OPTIONS)
  if given.block == nil and not given.scale then given.block = format.block end
  if given.block and given.scale then raise("quantize: give a scale or a block, not both") end
  if given.scale and given.scale ~= "current" and not handle.is_tensor(given.scale) then
    scales.check_positive(op, 'the scale, if it is not "current" or a tensor,', given.scale)
  end
  given.block = given.block and scales.check_block(op, given.block)
  given.target = scales.check_positive(op, "the target", given.target or format.largest)
  given.scale_rule =
    scales.check_rule(op, given.scale_rule or format.scale_rule or given.block and "power_of_two" or "exact")
  if given.saturate == nil then given.saturate = (given.block or given.scale) and true or false end
  local y = scope.fuse(modes.no_grad, round_trip, x, format, given, format:cast_options(op, given))
  return handle.make(core.C.tp_straight_through, handle.pointer(op, x), handle.pointer(op, y))
end

return quantize
