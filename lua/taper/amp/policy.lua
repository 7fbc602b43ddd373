-- What a recipe says about one operand, checked and with its defaults filled in.
local Cast = require "taper.precision.cast"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local delayed = require "taper.amp.delayed"
local formats = require "taper.precision.formats"
local scales = require "taper.precision.scales"

local raise, OPTIONAL, optional = core.raise, arguments.OPTIONAL, arguments.optional

local policy = {}

---@alias taper.amp.Role "input"|"weight"|"grad"
---@alias taper.amp.Product "forward"|"input_grad"|"weight_grad"

---@type taper.amp.Role[]
policy.ROLES = { "input", "weight", "grad" }

---@type taper.amp.Product[]
policy.PRODUCTS = { "forward", "input_grad", "weight_grad" }

---@type table<taper.amp.Product, taper.amp.Role[]>
policy.OPERANDS = {
  forward = { "input", "weight" },
  input_grad = { "grad", "weight" },
  weight_grad = { "grad", "input" },
}

---The two products of each operand. The first sums along its rows, and the second down its columns.
---@type table<taper.amp.Role, taper.amp.Product[]>
policy.USES = {
  input = { "forward", "weight_grad" },
  weight = { "forward", "input_grad" },
  grad = { "input_grad", "weight_grad" },
}

---"none": cast as it is. "current": a scale from the tensor's amax. "delayed": from the largest amax of earlier steps.
---"power_of_two": a power of two, refreshed from amax every few steps. "block": a scale from each block's amax.
---@alias taper.amp.Scaling "none"|"current"|"delayed"|"power_of_two"|"block"

---An operand's own rounding, in ordinary ops. It is called for each product; in the forward one its gradient counts.
---@alias taper.amp.OperandFunction fun(x: taper.Tensor, site: taper.amp.OperandSite): taper.Tensor

---How one operand is rounded. Each key but `format`, `stored` and `reuse` may also be given for a product or a recipe.
---@class taper.amp.OperandOptions: taper.ScalingOptions
---@field format? taper.Format|string|taper.amp.OperandFunction
---@field rounding? taper.Rounding
---@field saturate? boolean true by default
---@field scaling? taper.amp.Scaling "none" by default, or "block" if there is a block
---@field scale? number a fixed scale, with no other scaling
---@field stored? boolean the operand already holds its values times the fixed scale
---@field reuse? boolean it is rounded once, for its first product, and its second takes the same values
---@field target? number what amax is scaled to: the format's largest value; for HiF8 15, or 224 for gradients
---@field margin? number the target is divided by 2^margin
---@field history? integer how many amaxes delayed scaling looks back on: 1024, or 64 for HiF8
---@field interval? integer steps between the amaxes that enter it: 1, or 10 for "power_of_two"
---@field carrier? taper.Dtype what products take its values in; by default bfloat16 if that is exact, else float32

---@type table<string, any>
policy.SHARED = arguments.merged(formats.SCALING_OPTIONS, {
  rounding = optional("string"),
  saturate = optional("boolean"),
  scaling = OPTIONAL,
  scale = OPTIONAL,
  target = OPTIONAL,
  margin = OPTIONAL,
  history = OPTIONAL,
  interval = OPTIONAL,
  carrier = optional("string"),
})

local OPERAND = arguments.merged(policy.SHARED, {
  format = OPTIONAL,
  stored = optional("boolean"),
  reuse = optional("boolean"),
})

---@class taper.amp.Policy
---@field cast? taper.Cast unless it is a function
---@field options? taper.QuantizeOptions what the cast was made from
---@field fn? taper.amp.OperandFunction
---@field scaling "none"|"current"|"delayed"|"block"
---@field stored? boolean
---@field reuse? boolean
---@field carrier? taper.Dtype
---@field interval? integer
---@field fields? taper.amp.Fields the state of delayed scaling
---@field key? string what that state is called in a site
---@field folds? boolean undoing its one scale before the product loses nothing

local SCALINGS = { none = true, current = true, delayed = true, power_of_two = true, block = true }
local SCALING_KEYS = arguments.sorted_keys(formats.SCALING_OPTIONS)
local HIF8_TARGETS = { input = 15, weight = 15, grad = 224 }
local CARRIERS = { bfloat16 = true, float16 = true, float32 = true }

---An operand's options as a table, whichever way they were written.
---@param role taper.amp.Role
---@param given any
---@return table|false
function policy.spelled_out(role, given)
  if not given then return false end
  if type(given) ~= "table" or formats.is_format(given) then return { format = given } end
  return arguments.options("recipe: " .. role, given, OPERAND)
end

local function scaling_of(op, format, own, given)
  local scaling = given.scaling or (given.block or format.block) and not given.scale and "block" or "none"
  arguments.choice(op, "scaling", scaling, SCALINGS)
  if given.scale and scaling ~= "none" then raise("%s: a fixed scale cannot go with %s scaling", op, scaling) end
  if own.stored and not given.scale then raise("%s: stored needs a fixed scale", op) end
  if scaling ~= "block" and (own.block or given.block and not own.scaling) then
    raise('%s: a block needs scaling = "block"', op)
  end
  return scaling
end

local function target_of(op, role, format, given)
  local target = given.target or format.name == "hif8" and HIF8_TARGETS[role] or given.margin and format.largest
  local margin = arguments.integer(op, "the margin", given.margin or 0)
  return target and scales.check_positive(op, "the target", target) / 2 ^ margin or nil
end

local function with_format(op, role, own, given)
  local format = formats.get(op, own.format)
  local scaling = scaling_of(op, format, own, given)
  local result, seldom = { stored = own.stored, scaling = scaling }, scaling == "power_of_two"
  local options = arguments.pass_on(given, "rounding", "saturate", unpack(SCALING_KEYS))
  options.scale = given.scale and scales.check_positive(op, "the scale", given.scale)
  options.target = target_of(op, role, format, given)
  options.block = scaling == "block" and (given.block or format.block or role == "weight" and { 128, 128 } or 128)
  if seldom or scaling == "delayed" then
    options.scale_rule = given.scale_rule or seldom and not format.scale_rule and "power_of_two" or nil
    -- By default a weight takes its own amax, since an old one would clip weights that were loaded since.
    result.scaling = role == "weight" and not given.delay_weights and "current" or "delayed"
  end
  if result.scaling == "current" then options.scale, options.block = "current", nil end
  if result.scaling == "delayed" then
    local length = given.history or seldom and 1 or format.name == "hif8" and 64 or 1024
    result.fields = delayed.fields(arguments.positive(op, "the history", length))
    result.interval = arguments.positive(op, "the interval", given.interval or seldom and 10 or 1)
  end
  if format.bits then
    options.saturate, options.report_clipping = given.saturate ~= false, role == "grad" and scaling == "none"
  end
  result.cast, result.options = Cast.new(op, format, options), options
  result.folds = scaling == "none" and math.frexp(given.scale or 1) == 0.5
    or scaling ~= "none" and result.cast.current_rule ~= "exact"
  return result
end

local function with_function(op, own)
  for _, key in ipairs(arguments.sorted_keys(own)) do
    if key ~= "format" and key ~= "reuse" and key ~= "carrier" then
      raise("%s: a function rounds and scales by itself, so it takes no %s", op, key)
    end
  end
  return { fn = own.format, scaling = "none" }
end

---@param role taper.amp.Role
---@param own table|false the operand's options
---@param shared table the recipe's
---@return taper.amp.Policy|false
function policy.new(role, own, shared)
  if not own then return false end
  local op, given = "recipe: " .. role, arguments.merged(shared, own)
  local result = type(own.format) == "function" and with_function(op, own) or with_format(op, role, own, given)
  if given.carrier then arguments.choice(op, "carrier", given.carrier, CARRIERS) end
  result.reuse, result.carrier = own.reuse, given.carrier
  return result
end

return policy
