-- A recipe's options for a layer, resolved into a policy for each operand of each of its three products.
local arguments = require "taper.internal.arguments"
local attention = require "taper.amp.attention"
local core = require "taper.internal.core"
local fp8 = require "taper.amp.fp8"
local hadamard = require "taper.precision.hadamard"
local policy = require "taper.amp.policy"

local raise, OPTIONAL = core.raise, arguments.OPTIONAL

local treatment = {}

---How one product differs from the rest of its recipe.
---@class taper.amp.ProductOptions: taper.amp.OperandOptions
---@field input? taper.amp.Operand the product's two operands, over the recipe's
---@field weight? taper.amp.Operand
---@field grad? taper.amp.Operand
---@field hadamard? integer both operands get a Hadamard transform of this size along the sum, with fixed random signs

---@alias taper.amp.Operand taper.amp.OperandOptions|taper.Format|taper.amp.OperandFunction|string|false

---@class taper.amp.ProductPolicy
---@field [taper.amp.Role] taper.amp.Policy|false an operand with none keeps the autocast dtype
---@field hadamard? integer
---@field folds? boolean its operands' values go on to e4m3

---@nodoc
---@class taper.amp.Treatment
---@field products table<taper.amp.Product, taper.amp.ProductPolicy>
---@field attention? taper.amp.AttentionCasts
---@field save_codes? boolean
---@field fast_accumulation boolean

local PRODUCTS = { forward = OPTIONAL, input_grad = OPTIONAL, weight_grad = OPTIONAL }

local function product_options(name, given)
  if not given then return false end
  local known = arguments.merged(policy.SHARED, { hadamard = OPTIONAL })
  for _, role in ipairs(policy.OPERANDS[name]) do
    known[role] = OPTIONAL
  end
  return arguments.options("recipe: " .. name, given ~= true and given or nil, known)
end

---`given` on top of `under`, with each operand's keys merged one by one.
local function merge_operands(under, given)
  local result = arguments.merged(under, given)
  for _, role in ipairs(policy.ROLES) do
    local below, own = policy.spelled_out(role, under[role]), policy.spelled_out(role, given[role])
    if given[role] ~= nil or under[role] ~= nil then
      result[role] = given[role] == nil and below or own and arguments.merged(below or {}, own)
    end
  end
  return result
end

---Options on top of others, merged down to each operand of each product.
---@param under table
---@param given table
---@return table
function treatment.merge(under, given)
  local result = merge_operands(under, given)
  if not given.products then return result end
  result.products = arguments.merged(under.products or {})
  for name, changes in pairs(arguments.options("recipe: products", given.products, PRODUCTS)) do
    local own = product_options(name, changes)
    result.products[name] = own and merge_operands(changes ~= true and result.products[name] or {}, own)
  end
  return result
end

---The operand's options within a product, or nil if that changes none of them.
local function changed_operand(role, options, changes)
  if changes[role] == false then return false end
  local own, changed = arguments.merged(options[role] or {}), changes[role] ~= nil
  if changed and changes[role].format then -- how the other format was scaled does not carry over
    own = type(changes[role].format) ~= "function" and arguments.pass_on(own, "rounding") or {}
  end
  for key in pairs(own.format and policy.SHARED or changed and policy.SHARED or {}) do
    if changes[key] ~= nil then own[key], changed = changes[key], true end
  end
  return changed and arguments.merged(own, changes[role]) or nil
end

local function product_policy(name, options, common)
  local changes, result = (options.products or {})[name], {}
  for _, role in ipairs(policy.OPERANDS[name]) do
    local own = changes and changed_operand(role, options, changes)
    if own == nil then result[role] = common[role] else result[role] = policy.new(role, own, options) end
    if own and result[role] then result[role].key = name .. "/" .. role end
  end
  result.hadamard = changes and changes.hadamard and hadamard.check_size("recipe: " .. name, changes.hadamard) or nil
  return result
end

local function check_reuse(role, products)
  local first, second = products[policy.USES[role][1]], products[policy.USES[role][2]]
  if first[role] and first[role].fn and first.hadamard and policy.USES[role][1] == "forward" then
    raise("recipe: %s is a function, whose gradient cannot pass the forward product's Hadamard transform", role)
  end
  if not (second[role] and second[role].reuse) then return end
  if second[role] ~= first[role] or first.hadamard or second.hadamard then
    raise("recipe: %s is rounded once for both its products, so neither can change it or transform it", role)
  end
end

---@param options table from treatment.merge
---@return taper.amp.Treatment
function treatment.new(options)
  local common, products = {}, {}
  for _, role in ipairs(policy.ROLES) do
    common[role] = policy.new(role, options[role], options)
    if common[role] then common[role].key = role end
  end
  for _, name in ipairs(policy.PRODUCTS) do
    products[name] = product_policy(name, options, common)
  end
  for _, role in ipairs(policy.ROLES) do
    check_reuse(role, products)
  end
  for _, name in ipairs(policy.PRODUCTS) do
    local a, b = products[name][policy.OPERANDS[name][1]], products[name][policy.OPERANDS[name][2]]
    products[name].folds = options.fp8_products and fp8.can_fold(a) and fp8.can_fold(b)
    if options.fp8_products and (a or b) and not products[name].folds then
      raise("recipe: %s: fp8_products needs elements of up to 4 significant bits, and powers of two as scales", name)
    end
  end
  return {
    products = products,
    attention = attention.casts(options),
    save_codes = options.save_codes,
    fast_accumulation = options.fast_accumulation ~= false,
  }
end

---Every policy of a treatment, once for each of its uses.
---@param of taper.amp.Treatment
---@return taper.amp.Policy[]
function treatment.policies(of)
  local list = {}
  for _, name in ipairs(policy.PRODUCTS) do
    for _, role in ipairs(policy.OPERANDS[name]) do
      list[#list + 1] = of.products[name][role] or nil
    end
  end
  return list
end

return treatment
