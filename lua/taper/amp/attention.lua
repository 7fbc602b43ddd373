-- Attention under a recipe: how its operands, its probabilities and its cache are rounded.
local arguments = require "taper.internal.arguments"
local autograd = require "taper.tensor.autograd"
local blocks = require "taper.precision.blocks"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local policy = require "taper.amp.policy"
local scope = require "taper.tensor.scope"

local raise, OPTIONAL = core.raise, arguments.OPTIONAL

local attention = {}

---What a recipe rounds in attention. Each takes nothing from the recipe's other keys.
---@class taper.amp.AttentionOptions
---@field query? taper.amp.Operand blocks run along the head
---@field key? taper.amp.Operand likewise
---@field value? taper.amp.Operand blocks run along the keys
---@field probabilities? taper.amp.Operand before they are divided by their sum; blocks run along the keys
---@field grad? taper.amp.Operand of the result; blocks run along the head

---@alias taper.amp.AttentionCasts table<"query"|"key"|"value"|"probabilities"|"grad"|"cache", taper.Cast>

local ROLES = { query = OPTIONAL, key = OPTIONAL, value = OPTIONAL, probabilities = OPTIONAL, grad = OPTIONAL }

local function refuse(role, why) raise("recipe: %s %s", role == "cache" and role or "attention's " .. role, why) end

local function cast_for(role, given)
  local kind = role == "grad" and role or "input"
  local own = policy.spelled_out(kind, given)
  if not own then return nil end
  if own.stored or own.reuse or own.carrier then refuse(role, "takes no stored, reuse or carrier") end
  local shared = own.scaling == "current" and own.format == "e4m3" and { scale_rule = "power_of_two" } or {}
  local made = policy.new(kind, own, shared) --[[@as taper.amp.Policy]]
  if not made.cast or made.scaling == "delayed" then refuse(role, "takes a format, with no delayed scaling") end
  return made.cast
end

-- These two are rounded a piece at a time, so no scale can depend on more than one row.
local function check_rows(role, cast)
  if cast and (cast.scale == "current" or cast.block and cast.block[1] > 1) then
    refuse(role, "can have a fixed scale or blocks along a row, but no scale from several rows")
  end
end

---The casts that a recipe's options ask for; nil if there are none.
---@param options taper.amp.RecipeOptions
---@return taper.amp.AttentionCasts?
function attention.casts(options)
  local casts = { cache = cast_for("cache", options.cache) }
  for role, given in pairs(arguments.options("recipe: attention", options.attention or nil, ROLES)) do
    casts[role] = cast_for(role, given)
  end
  local weights, cache = casts.probabilities, casts.cache
  check_rows("probabilities", weights)
  check_rows("cache", cache)
  if weights and weights.draws then refuse("probabilities", "cannot be rounded stochastically") end
  local run = weights and weights.block and weights.block[2] or 1
  if 128 % run ~= 0 then refuse("probabilities", "need blocks that divide 128") end
  if cache and (cache.tensor_scale or (cache.format.bits or 16) > 8) then
    refuse("cache", "needs a format of up to 8 bits, with no tensor scale")
  end
  return next(casts) and casts or nil
end

---The site of the running layer's attention, if the recipe in force rounds anything there.
---@return taper.amp.Site?
function attention.site()
  local recipe = modes.get("recipe")
  local site = recipe and recipe.attention_site and recipe:attention_site() -- calibration's stand-in has no sites
  return site and site.attention and site or nil
end

---What stands for the amax of all the probabilities, where the cast has a tensor scale.
local function unit_amax(cast, p) return cast.tensor_scale and create.ones({}, { device = p:device() }) or nil end

local function is_e4m3(cast) return cast and cast.format.name == "e4m3" and not cast.block end

---Whether FP8 tensor cores can take the cast's codes, and bfloat16 holds the very values that those stand for.
local function has_fp8_codes(cast)
  if not is_e4m3(cast) then return false end
  if cast.scale == "current" then return cast.current_rule ~= "exact" end
  return type(cast.scale) ~= "number" or math.frexp(cast.scale) == 0.5
end

---Rounds `x`, with no gradient, and shows the monitor.
---@param site taper.amp.Site
---@param role string
---@param x taper.Tensor
---@param monitor? taper.Monitor
---@return taper.Rounded
function attention.round(site, role, x, monitor)
  local cast = site.attention[role]
  local amax = role == "probabilities" and unit_amax(cast, x) or nil
  local rounded = cast:round(x:detach(), { amax = amax, coded = role ~= "cache" and has_fp8_codes(cast) })
  local seen = { cast = cast, rounded = rounded, count = x:numel() }
  if monitor then monitor:record(site.name, role, { "attention" }, seen) end
  return rounded
end

local function values_of(site, role, x, monitor)
  local cast = site.attention[role]
  local down = role == "value" and cast.block
  local rounded = attention.round(site, role, down and blocks.transposed(x, -2, -1) or x, monitor)
  if has_fp8_codes(cast) then -- the inverse of the scale is exact, and spares a division
    local values = rounded.elements:float() * (cast:multiplier(rounded.parts) or 1)
    return values:to(x:dtype()), rounded.elements, rounded.parts.scale
  end
  local y = cast:values(rounded, x:dtype(), true)
  return down and blocks.transposed(y, -2, -1) or y
end

---`rounded`, with the gradient going to `x`.
---@param x taper.Tensor
---@param rounded taper.Tensor
---@return taper.Tensor
function attention.straight_through(x, rounded)
  return handle.make(core.C.tp_straight_through, handle.pointer("attention", x), handle.pointer("attention", rounded))
end

---@alias taper.amp.Fp8Operand {codes: taper.Tensor, scale?: taper.Tensor} e4m3, and what multiplied the values

---A query, key or value as the site's format holds it, in its own dtype.
---@param site taper.amp.Site
---@param role "query"|"key"|"value"
---@param x taper.Tensor
---@return taper.Tensor values, taper.amp.Fp8Operand? fp8
function attention.operand(site, role, x)
  if not site.attention[role] then return x end
  local values, codes, scale = scope.fuse(modes.no_grad, values_of, site, role, x, modes.get("monitor"))
  return attention.straight_through(x, values), codes and { codes = codes, scale = scale }
end

local with_rounded_gradient = autograd.custom_op({
  once_differentiable = true,
  forward = function(saved, y, round)
    saved.round = round
    return y:detach()
  end,
  backward = function(saved, grad) return scope.fuse(saved.round, grad) end,
})

---Attention's result, whose gradient the site rounds on its way back.
---@param site taper.amp.Site
---@param y taper.Tensor
---@return taper.Tensor
function attention.result(site, y)
  if not site.attention.grad then return y end
  local monitor = modes.get("monitor")
  return with_rounded_gradient(y, function(grad) return (values_of(site, "grad", grad, monitor)) end)
end

---The steps of Cast:round and Cast:restore for one element, given its block's amax.
local function round_element(cast, p, amax)
  if not cast.block then
    local y = cast.format:round_checked(p, cast.scale, cast.element)
    return cast.scale and y / cast.scale or y
  end
  local parts = cast.rule.measure(p, amax, cast, { amax = unit_amax(cast, p) })
  local scaled, factor = cast.rule.normalize(p, parts, cast)
  return cast:restore({ elements = cast.format:round_checked(scaled, factor, cast.element), parts = parts }, true)
end

---How probabilities are rounded: all of a matrix's, or inside a kernel one at a time.
---@class taper.amp.ProbabilityRounding
---@field run integer the keys that share a scale, or 1
---@field all fun(p: taper.Tensor, monitor?: taper.Monitor): taper.Tensor
---@field one? fun(p: taper.Tensor, amax: taper.Tensor): taper.Tensor nil if a scale needs more than its run's amax
---@field fp8? {query: taper.amp.Fp8Operand, key: taper.amp.Fp8Operand, value: taper.amp.Fp8Operand, scale: number}

---Whether FP8 tensor cores can make both products. Their sums have 14 bits, which is too few for float16's precision.
local function suits_fp8(casts, dtype)
  if dtype ~= "bfloat16" then return false end
  for _, role in ipairs({ "query", "key", "value" }) do
    if not has_fp8_codes(casts[role]) then return false end
  end
  local weights = casts.probabilities
  return is_e4m3(weights) and weights.element.rounding == core.C.TP_ROUND_EVEN and (weights.scale or 1) <= 448
end

---@param site taper.amp.Site
---@param dtype taper.Dtype attention's, which the values pass through
---@param operands table<string, taper.amp.Fp8Operand> from attention.operand
---@return taper.amp.ProbabilityRounding?
function attention.probabilities(site, dtype, operands)
  local cast = site.attention.probabilities
  if not cast then return nil end
  local by_amax = not cast.block or cast.rule and not cast.rule.whole and not cast.zero_point
  return {
    run = cast.block and cast.block[2] or 1,
    all = function(p, monitor) return values_of(site, "probabilities", p, monitor):to(dtype):to(p:dtype()) end,
    one = by_amax and function(p, amax) return modes.with("exact", true, round_element, cast, p, amax) end or nil,
    fp8 = suits_fp8(site.attention, dtype) and arguments.merged(operands, { scale = cast.scale or 1 }) or nil,
  }
end

return attention
