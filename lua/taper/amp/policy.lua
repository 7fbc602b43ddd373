-- What a recipe says, checked and with its defaults filled in: a policy for each operand of a product.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local delayed = require "taper.amp.delayed"
local formats = require "taper.precision.formats"
local scales = require "taper.precision.scales"

local raise, OPTIONAL = core.raise, arguments.OPTIONAL

local policy = {}

---@alias taper.amp.Role "input"|"weight"|"grad"

---@type taper.amp.Role[]
policy.ROLES = { "input", "weight", "grad" }

---"none": cast as it is. "current": a scale from the tensor's amax. "delayed": from the largest amax of earlier steps.
---"power_of_two": a power of two, refreshed from amax every few steps. "block": a scale from each block's amax.
---@alias taper.amp.Scaling "none"|"current"|"delayed"|"power_of_two"|"block"

---How one operand is rounded. Each key but `format` and `stored` may also be given for the whole recipe.
---@class taper.amp.OperandOptions
---@field format? taper.Format|string
---@field rounding? taper.Rounding
---@field saturate? boolean true by default
---@field scaling? taper.amp.Scaling "none" by default, or "block" if there is a block
---@field scale? number a fixed scale, with no other scaling
---@field stored? boolean the operand already holds its values times the fixed scale
---@field scale_rule? taper.ScaleRule
---@field target? number what amax is scaled to: the format's largest value; for HiF8 15, or 224 for gradients
---@field margin? number the target is divided by 2^margin
---@field history? integer how many amaxes delayed scaling looks back on: 1024, or 64 for HiF8
---@field interval? integer steps between the amaxes that enter it: 1, or 10 for "power_of_two"
---@field block? integer|integer[] along the summed dimension, or {rows, columns}: 128, and {128, 128} for weights

---@type table<string, any>
policy.SHARED = {
  rounding = OPTIONAL,
  saturate = OPTIONAL,
  scaling = OPTIONAL,
  scale = OPTIONAL,
  scale_rule = OPTIONAL,
  target = OPTIONAL,
  margin = OPTIONAL,
  history = OPTIONAL,
  interval = OPTIONAL,
  block = OPTIONAL,
}

local OPERAND = { format = OPTIONAL, stored = OPTIONAL }
for key in pairs(policy.SHARED) do
  OPERAND[key] = OPTIONAL
end

---@class taper.amp.Policy
---@field format taper.Format
---@field cast ffi.cdata*
---@field scaling "none"|"current"|"delayed"|"block"
---@field scale? number
---@field stored? boolean
---@field draws boolean its rounding takes random numbers
---@field rule taper.ScaleRule
---@field target number
---@field interval integer
---@field block? integer[]
---@field fields? taper.amp.Fields the state of delayed scaling
---@field folds boolean undoing the scale before the product loses nothing

local SCALINGS = { none = true, current = true, delayed = true, power_of_two = true, block = true }
local HIF8_TARGETS = { input = 15, weight = 15, grad = 224 }

---An operand's options as a table, whichever way they were written.
---@param role taper.amp.Role
---@param given any
---@return table|false
function policy.spelled_out(role, given)
  if not given then return false end
  if type(given) ~= "table" or formats.is_format(given) then return { format = given } end
  return arguments.options("recipe: " .. role, given, OPERAND)
end

local function settle_scaling(op, role, given, result)
  local format = result.format
  local block = given.block or format.block
  local scaling = given.scaling or block and not given.scale and "block" or "none"
  if not SCALINGS[scaling] then
    raise(
      "%s: unknown scaling %s (known: %s)",
      op,
      arguments.describe(scaling),
      table.concat(arguments.sorted_keys(SCALINGS), ", ")
    )
  end
  if given.scale and scaling ~= "none" then raise("%s: a fixed scale cannot go with %s scaling", op, scaling) end
  if result.stored and not given.scale then raise("%s: stored needs a fixed scale", op) end
  local seldom = scaling == "power_of_two"
  result.scale = given.scale and scales.check_positive(op, "the scale", given.scale)
  result.rule = given.scale_rule or format.scale_rule or (seldom or scaling == "block") and "power_of_two" or "exact"
  result.interval = arguments.positive(op, "the interval", given.interval or seldom and 10 or 1)
  if scaling == "block" then
    result.block = scales.check_block(op, block or role == "weight" and { 128, 128 } or 128)
  end
  -- A weight's amax is cheap and known ahead, and an old one would clip weights that were loaded since.
  if seldom or scaling == "delayed" then scaling = role == "weight" and "current" or "delayed" end
  if scaling == "delayed" then
    local length = given.history or seldom and 1 or format.name == "hif8" and 64 or 1024
    result.fields = delayed.fields(arguments.positive(op, "the history", length))
  end
  result.scaling = scaling
  result.folds = scales.check_rule(op, result.rule) ~= "exact"
  if scaling == "none" then result.folds = math.frexp(result.scale or 1) == 0.5 end
end

---@param role taper.amp.Role
---@param own table|false the operand's options
---@param shared table the recipe's
---@return taper.amp.Policy|false
function policy.new(role, own, shared)
  if not own then return false end
  local op, given =
    "recipe: " .. role, setmetatable({}, {
      __index = function(_, key)
        if own[key] == nil then return shared[key] end
        return own[key]
      end,
    })
  local format = formats.get(op, own.format)
  local result = { format = format, stored = own.stored, draws = given.rounding == "stochastic" }
  settle_scaling(op, role, given, result)
  if not result.block and (own.block or given.block and not own.scaling) then
    raise('%s: a block needs scaling = "block"', op)
  end
  local target = given.target or format.name == "hif8" and HIF8_TARGETS[role] or format.largest
  local margin = arguments.integer(op, "the margin", given.margin or 0)
  result.target = scales.check_positive(op, "the target", target) / 2 ^ margin
  result.cast = format:cast_options(op, {
    rounding = given.rounding,
    saturate = given.saturate == nil or given.saturate,
    report_clipping = role == "grad" and result.scaling == "none",
  })
  return result
end

return policy
