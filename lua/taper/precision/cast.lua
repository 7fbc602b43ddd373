-- A cast: a format with the options that say how tensors are scaled into it and rounded. tp.quantize, tp.pack and
-- recipes all round through one of these.
local Format = require "taper.precision.format"
local arguments = require "taper.internal.arguments"
local blocks = require "taper.precision.blocks"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local formats = require "taper.precision.formats"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local ops = require("taper.tensor.pointwise").ops
local rules = require "taper.precision.rules"
local scales = require "taper.precision.scales"

local raise, OPTIONAL = core.raise, arguments.OPTIONAL

---@class taper.Cast
---@field format taper.Format
---@field element? ffi.cdata* how each element is rounded, from Format:cast_options
---@field scale? "current"|number|taper.Tensor with no block
---@field current_rule? "exact"|"power_of_two"|"mx" with no block
---@field block? integer[]
---@field rule? taper.Rule with a block, unless the format is a function
---@field target number
---@field least_scale number
---@field scale_format? taper.Format
---@field tensor_scale? boolean
---@field four_over_six? boolean
---@field zero_point? boolean
---@field draws? boolean it takes random numbers
local Cast = {}
Cast.__index = Cast

---A matrix, or a batch of them, after a cast.
---@class taper.Rounded
---@field elements taper.Tensor the format's values as float32, or in its own dtype; cut into blocks by `tiling`
---@field parts taper.ScaleParts the blocks' scales; with no block, `scale` is what the tensor was multiplied by
---@field tiling? taper.Tiling
---@field source? taper.Tensor what was rounded, laid out like `elements`
---@field stored? boolean that already held its values times the scale
---@field scaled? fun(): taper.Tensor the same in the format's units

---Gives uniform numbers in the shape of `x`.
---@alias taper.Dither fun(x: taper.Tensor): taper.Tensor

---@class taper.RoundOptions
---@field dither? taper.Dither it rounds stochastically by these numbers, whatever the cast's rounding
---@field unwatched? boolean a block that is not finite leaves the overflow status alone
---@field scale? taper.Operand in place of the cast's own
---@field current? boolean that is from Cast:current_scale, for the same options
---@field stored? boolean `x` has been multiplied by its scale already
---@field amax? taper.Tensor for its one scale or its tensor scale, if that is known
---@field coded? boolean the elements come in the format's own dtype

Cast.OPTIONS = arguments.merged(Format.OPTIONS, formats.SCALING_OPTIONS)
Cast.OPTIONS.scale, Cast.OPTIONS.target = OPTIONAL, OPTIONAL

local BLOCK_ONLY = { "scale_format", "tensor_scale", "four_over_six", "zero_point" }

local function for_function(op, format, options)
  for _, key in ipairs(arguments.sorted_keys(Cast.OPTIONS)) do
    if key ~= "block" and options[key] ~= nil then
      raise("%s: %s is a function that rounds and scales by itself, so it takes no %s", op, format.name, key)
    end
  end
  local block = options.block == nil and format.block or blocks.check(op, options.block)
  return setmetatable({ format = format, block = block }, Cast)
end

local function set_blocks(self, op, options, named_rule)
  local definition = self.format.definition
  -- A rule or a scale format that the cast names replaces how the format itself scales.
  local own = options.scale_rule == nil and definition or {}
  for _, key in ipairs(BLOCK_ONLY) do
    if options[key] == nil then self[key] = own[key] else self[key] = options[key] end
  end
  if self.scale_format then
    local format = formats.scale_format(op, self.scale_format)
    self.scale_format = format == "e8m0" and rules.E8M0 or format
  end
  if options.scale_format and not options.scale_rule and named_rule ~= "absmax" then named_rule = nil end
  self.rule = rules.choose(op, self, named_rule)
  self.least_scale = self.scale_format and self.scale_format.smallest or 0
  if options.target and self.zero_point then raise("%s: a zero point leaves no use for a target", op) end
  -- An integer format has one value more below zero, and amax is put halfway between its two ends.
  if not options.target and self.rule.halves then self.target = self.format.range[2] + 0.5 end
end

---@param op string
---@param format taper.Format
---@param options taper.QuantizeOptions with no unknown key
---@return taper.Cast
function Cast.new(op, format, options)
  if format.definition.quantize then return for_function(op, format, options) end
  local scale, block = options.scale, options.block
  if block and scale then raise("%s: give a scale or a block, not both", op) end
  if scale == "current" and format.definition.integer then scale, block = nil, "tensor" end
  if block == nil and not scale then block = format.block end
  if scale and scale ~= "current" and not handle.is_tensor(scale) then
    scales.check_positive(op, 'the scale, if it is not "current" or a tensor,', scale)
  end
  local self = setmetatable({ format = format, scale = scale or nil }, Cast)
  self.block = block and blocks.check(op, block) or nil
  local top = format.definition.integer and format.range[2] or format.largest
  self.target = scales.check_positive(op, "the target", options.target or top)
  local named_rule = options.scale_rule or format.scale_rule
  if self.block then
    set_blocks(self, op, options, named_rule)
  else
    for _, key in ipairs(BLOCK_ONLY) do
      if options[key] then raise("%s: %s needs a block", op, key) end
    end
    local inherited = named_rule == "mx" or named_rule == "power_of_two"
    self.current_rule = scales.check_rule(op, options.scale_rule or inherited and named_rule or "exact")
  end
  local element = arguments.merged(options)
  if element.saturate == nil then element.saturate = (block or scale) and true or false end
  self.element = format:cast_options(op, element)
  self.draws = self.element.rounding == core.C.TP_ROUND_STOCHASTIC
  return self
end

---Whether a matrix and its transpose have the same blocks.
---@return boolean
function Cast:is_symmetric() return not self.block or self.block[1] == self.block[2] end

---The most significant bits of an element times its block's scales.
---@return integer
function Cast:significant_bits()
  local bits, storage = self.format.precision, self.rule and self.rule.storage or {}
  if self.rule and not storage.scale then return bits + 24 end
  for name, format in pairs(storage) do
    bits = bits + (name ~= "zero" and format.precision > 1 and format.precision or 0)
  end
  return bits
end

---The narrowest of bfloat16 and float32 that holds those.
---@return taper.Dtype
function Cast:carrier() return self:significant_bits() <= 8 and "bfloat16" or "float32" end

-- ---- Rounding ----

---0 where the amax is finite. Elsewhere NaN, and the overflow status is set.
local function nan_unless_finite(amax, unwatched)
  return (unwatched and amax or ops.watch_overflow(amax, math.huge)) * 0
end

---Rounds `x` times `factor` by one of the format's methods, or by the options' dither.
local function elements_of(self, round, x, factor, options)
  if not options.dither then return round(self.format, x, factor, self.element) end
  return self.format:round_dithered(ops.as_float32(x) * (factor or 1), options.dither(x))
end

local function by_function(self, source, amax)
  local y = self.format.definition.quantize(source)
  if not handle.is_tensor(y) or arguments.shape_text(y) ~= arguments.shape_text(source) then
    local got = handle.is_tensor(y) and arguments.shape_text(y) or arguments.describe(y)
    local wanted = arguments.shape_text(source)
    raise("%s: its function must return a tensor of shape %s, not %s", self.format.name, wanted, got)
  end
  return ops.as_float32(y) - nan_unless_finite(amax)
end

local function round_blocks(self, x, options)
  local tiling = blocks.tiling(x:shape(), self.block, not self.rule or self.rule.whole)
  if self.element and self.element.nan_to_zero then x = ops.where(x:isnan(), 0, x) end
  local source = ops.as_float32(tiling:split(x))
  local amax = scales.amax(source, -1)
  if not self.rule then
    return { elements = by_function(self, source, amax), parts = {}, tiling = tiling, source = source }
  end
  local whole = self.tensor_scale and (options.amax or scales.amax(x)) or nil
  whole = whole and whole + nan_unless_finite(whole, options.unwatched)
  local parts = self.rule.measure(source, amax, self, { amax = whole, tiling = tiling })
  if type(parts) ~= "table" or not handle.is_tensor(parts.scale) then
    raise("%s: its scale rule's measure must return a table with a tensor `scale`", self.format.name)
  end
  if not whole then parts.scale = parts.scale + nan_unless_finite(amax, options.unwatched) end
  -- Hybrid rounding reads the last bits of the elements in their own dtype.
  local hybrid = self.format.stored == core.C.TP_HIF8
  local values, factor = self.rule.normalize(hybrid and tiling:split(x) or source, parts, self)
  local round = options.coded and self.format.encode_checked or self.format.round_checked
  return {
    elements = elements_of(self, round, values, factor, options),
    parts = parts,
    tiling = tiling,
    source = source,
    scaled = function() return factor and values:float() * factor or values end,
  }
end

---Whether a current scale can set the overflow status from its amax, which spares each element a test.
local function watches_amax(self, options)
  return options.coded and self.element.saturate and not (self.element.nan_to_zero or options.dither or options.stored)
end

---The scale of a tensor with this amax, for a cast with no block.
---@param amax taper.Tensor
---@param options taper.RoundOptions
---@return taper.Tensor
function Cast:current_scale(amax, options)
  if watches_amax(self, options) then amax = ops.watch_overflow(amax, math.huge) end
  return ops.as_float32(scales.from_amax(amax, self.target, self.current_rule))
end

---Rounds `x`, which with a block is a matrix or a batch of them, with no gradient.
---@param x taper.Tensor
---@param options taper.RoundOptions
---@return taper.Rounded
function Cast:round(x, options)
  if self.block then return modes.with("exact", true, round_blocks, self, x, options) end
  local scale = options.scale or self.scale
  local checked = (scale == "current" or options.current) and watches_amax(self, options)
  if scale == "current" then scale = self:current_scale(options.amax or scales.amax(x), options) end
  local round, applied = options.coded and self.format.encode or self.format.round, not options.stored and scale or nil
  return {
    elements = elements_of(self, checked and self.format.encode_checked or round, x, applied, options),
    parts = { scale = type(scale) == "number" and create.full({}, scale, { device = x:device() }) or scale },
    source = x,
    stored = options.stored,
    scaled = function() return x:float() * (applied or 1) end,
  }
end

-- ---- Undoing the scales ----

---What each block's elements are multiplied by: (..., blocks down, blocks across), or a scalar with no block.
---@param parts taper.ScaleParts
---@return taper.Tensor?
function Cast:multiplier(parts)
  local scale = parts.scale
  if scale and (not self.rule or self.rule.inverted) then scale = scale:reciprocal() end
  return scale and self.block and scale:squeeze(-1) or scale
end

---What the whole tensor is multiplied by after that, if it has a tensor scale.
---@param parts taper.ScaleParts
---@return taper.Tensor?
function Cast:tensor_multiplier(parts)
  return parts.amax and modes.with("exact", true, ops.div, parts.amax, rules.tensor_target(self))
end

local function restore(self, elements, parts, whole)
  elements = elements:float()
  if not self.rule then return parts.scale and elements / parts.scale or elements end
  local y = self.rule.restore(elements, parts)
  return whole and parts.amax and y * self:tensor_multiplier(parts) or y
end

---The values that the elements stand for, as float32 and still in blocks. Only `whole` applies a tensor scale.
---@param rounded taper.Rounded
---@param whole boolean
---@return taper.Tensor
function Cast:restore(rounded, whole)
  local exact = core.modes.exact or self.block ~= nil or rounded.parts.scale ~= nil
  return modes.with("exact", exact, restore, self, rounded.elements, rounded.parts, whole)
end

---The same as a matrix of `dtype`.
---@param rounded taper.Rounded
---@param dtype taper.Dtype
---@param whole boolean
---@return taper.Tensor
function Cast:values(rounded, dtype, whole)
  local y = self:restore(rounded, whole):to(dtype)
  return rounded.tiling and rounded.tiling:join(y) or y
end

return Cast
