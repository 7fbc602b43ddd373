-- A recipe in which every rounding has a switch on the device, so that one compiled function can try each alone.
--
-- Every linear map rounds all six of its operands as the recipe says, and then multiplies in float32 either the rounded
-- operand or the plain one. The switches are tensors and not constants, so like layers also share their kernels.
local Call = require "taper.amp.call"
local arguments = require "taper.internal.arguments"
local autocast = require "taper.amp.autocast"
local autograd = require "taper.tensor.autograd"
local blocks = require "taper.precision.blocks"
local policy = require "taper.amp.policy"
local tp = require "taper.tensor"

local merged = arguments.merged

---The rounding of one operand of one product.
---@class taper.lab.Switch
---@field layer string
---@field product taper.amp.Product
---@field operand taper.amp.Role
---@field on taper.Tensor a bool scalar
---@field package state? boolean what `on` holds
---@field flops number of its product, summed over the calls that were traced
---@field joined boolean the recipe rounds an operand of this layer once for two products

---@class taper.lab.Switches
---@field list taper.lab.Switch[] in the order in which the layers ran
---@field private by_name table<string, taper.lab.Switch>
local Switches = {}
Switches.__index = Switches

local function key_of(site, product, role) return ("%s\0%s\0%s"):format(site.name, product, role) end

---Makes the switches of the products that this call needs.
---@private
function Switches:register(site, x, weight, needed)
  local joined = false
  for _, product in ipairs(policy.PRODUCTS) do
    for _, role in ipairs(policy.OPERANDS[product]) do
      joined = joined or site.products[product][role] and site.products[product][role].reuse or false
    end
  end
  for _, product in ipairs(policy.PRODUCTS) do
    for _, role in ipairs(needed[product] and policy.OPERANDS[product] or {}) do
      local key = key_of(site, product, role)
      if site.products[product][role] and not self.by_name[key] then
        local on = tp.state(tp.zeros, {}, { dtype = "bool", device = x:device() })
        self.by_name[key] = { layer = site.name, product = product, operand = role, on = on, flops = 0,
          joined = joined }
        self.list[#self.list + 1] = self.by_name[key]
      end
      local switch = self.by_name[key]
      if switch then switch.flops = switch.flops + 2 * x:numel() * weight:size(-2) end
    end
  end
end

---A call that gives each operand as values, not codes: rounded, or else plain but with the same Hadamard transform.
local function call_for(site, x, weight, rounds)
  local products = {}
  for name, own in pairs(site.products) do
    products[name] = merged(own, rounds and { folds = false } or { folds = false, input = false, weight = false,
      grad = false })
  end
  local own = setmetatable(merged(site, { products = products, save_codes = false }), getmetatable(site))
  local call = (site.new_call or Call.new)(own, x, weight)
  call.native = {}
  return call
end

local function values_of(call, product, factor)
  local values = factor.data:float()
  if factor.group_scale then
    values = values * call:over(factor.group_scale, values, product == "weight_grad" and 2 or 1, 1)
  end
  if factor.scale then values = values * factor.scale end
  return factor.row_scales and values * factor.row_scales or values
end

---An operand for each of its products that is needed, as its switch has it.
---@private
function Switches:choose(pair, role, x)
  local uses, chosen = policy.USES[role], {}
  local wanted = { pair.needed[uses[1]], pair.needed[uses[2]] }
  local rounded, plain = pair.rounding:round(role, x, wanted), pair.plain:round(role, x, wanted)
  for product, factor in pairs(plain) do
    local switch = self.by_name[key_of(pair.plain.site, product, role)]
    local values = switch and values_of(pair.rounding, product, rounded[product])
    chosen[product] = switch and tp.where(switch.on, values, factor.data) or factor.data
  end
  return chosen
end

local function multiply(call, product, a, b)
  if call.multiply then return call.multiply(product, { data = a }, { data = b }, "float32") end
  return autocast.without(a.matmul, a, b:transpose(-2, -1))
end

local switched_linear = autograd.custom_op({
  forward = function(saved, x, weight, self, site)
    local needed = { forward = true, input_grad = saved.needs_grad[1], weight_grad = saved.needs_grad[2] }
    self:register(site, x, weight, needed)
    local pair = { rounding = call_for(site, x, weight, true), plain = call_for(site, x, weight, false),
      needed = needed }
    pair.rounding.learning = true
    local input, weights = self:choose(pair, "input", x), self:choose(pair, "weight", weight)
    saved.switches, saved.pair, saved.input, saved.weight = self, pair, input.weight_grad, weights.input_grad
    return multiply(pair.plain, "forward", input.forward, weights.forward)
  end,
  backward = function(saved, grad)
    saved.pair.plain.site.recipe:restart()
    local grads = saved.switches:choose(saved.pair, "grad", grad)
    return saved.weight and multiply(saved.pair.plain, "input_grad", grads.input_grad, saved.weight),
      saved.input and multiply(saved.pair.plain, "weight_grad", grads.weight_grad, saved.input)
  end,
})

---Takes over the products of a recipe, which is then to be used under float32 autocast. All switches start off.
---@param recipe taper.amp.Recipe
---@return taper.lab.Switches
function Switches.new(recipe)
  local self = setmetatable({ list = {}, by_name = {} }, Switches)
  function recipe.product(site, x, weight, bias)
    local shape = x:shape()
    shape[#shape] = weight:size(-2)
    local y = switched_linear(weight:dim() == 2 and blocks.as_matrix(x) or x, weight, self, site):view(shape)
    return bias and y + bias or y
  end
  return self
end

---Turns on the switches that `is_on` picks, and the others off.
---@param is_on fun(switch: taper.lab.Switch): any
function Switches:set(is_on)
  for _, switch in ipairs(self.list) do
    local wanted = is_on(switch) and true or false
    if wanted ~= (switch.state or false) then switch.on:fill_(wanted and 1 or 0) end
    switch.state = wanted
  end
end

return Switches
