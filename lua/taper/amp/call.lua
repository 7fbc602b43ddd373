-- One call of a linear map under a recipe, and how it rounds each operand for its two products.
local arguments = require "taper.internal.arguments"
local autograd = require "taper.tensor.autograd"
local blocks = require "taper.precision.blocks"
local control = require "taper.tensor.control"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local delayed = require "taper.amp.delayed"
local fp8 = require "taper.amp.fp8"
local hadamard = require "taper.precision.hadamard"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local operand = require "taper.amp.operand"
local ops = require("taper.tensor.pointwise").ops
local policies = require "taper.amp.policy"
local scales = require "taper.precision.scales"
local shares = require "taper.internal.shares"

---Stands for operand.multiply, with its dtype and bias last. The factors hold values and at most one scale.
---@alias taper.amp.Multiply fun(product: string, a: taper.amp.Factor, b: taper.amp.Factor, ...): taper.Tensor

---@class taper.amp.Call
---@field site taper.amp.Site
---@field owner {storage: integer, device: string} the layer's weight, which learned parameters belong with
---@field dtype taper.Dtype of the result, and of operands that have no policy
---@field native table<taper.amp.Product, boolean> it runs on FP8 tensor cores
---@field learning boolean a backward pass may follow
---@field multiply? taper.amp.Multiply
---@field monitor? taper.Monitor
local Call = {}
Call.__index = Call

---One rounding of an operand.
---@class taper.amp.Use
---@field role taper.amp.Role
---@field products taper.amp.Product[] that take it
---@field policy taper.amp.Policy|false
---@field hadamard? integer
---@field transposed? boolean it is rounded down its columns, as the rows of its transpose
---@field amax? taper.Tensor for the scale of the whole tensor
---@field group_scale? taper.Tensor see grouped.lua

---@param site taper.amp.Site
---@param x taper.Tensor
---@param weight taper.Tensor
---@return taper.amp.Call
function Call.new(site, x, weight)
  local native = {}
  for name, roles in pairs(policies.OPERANDS) do
    native[name] = fp8.is_native(site.products[name][roles[1]], site.products[name][roles[2]], x)
  end
  return setmetatable({
    site = site,
    owner = { storage = shares.storage_id(weight), device = weight:device() },
    dtype = arguments.dtype_names[core.modes.autocast] or x:dtype(),
    native = native,
    learning = core.modes.grad or modes.get("journal") ~= nil,
    monitor = modes.get("monitor"),
  }, Call)
end

-- ---- Before rounding ----

local SIGNS = { 1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1 } -- TransformerEngine's
local sign_tensors = {}

---The same signs in every run. Past the first 16 they are the top bits of Park and Miller's generator.
local function signs_for(size, device)
  local key = size .. " " .. device
  if not sign_tensors[key] then
    local signs, state = {}, 1
    for i = 1, size do
      state = state * 48271 % 2147483647
      signs[i] = SIGNS[i] or state < 2 ^ 30 and 1 or -1
    end
    sign_tensors[key] = control.state(create.tensor, signs, { dtype = "float32", device = device })
  end
  return sign_tensors[key]
end

---`x` with the use's sum along its rows, and transformed. Both operands get the transform, so it is never undone.
local function arranged(use, x)
  if use.transposed then x = blocks.transposed(x, -2, -1) end
  if not use.hadamard then return x end
  return hadamard.along_rows(blocks.padded(x, 1, use.hadamard), use.hadamard, signs_for(use.hadamard, x:device()))
end

---`x` itself, for ops that must wait for `token`. The compiler can then neither share nor fuse them with earlier ones.
local function after(x, token) return ops.after(x, token:as_strided({}, {})) end

local function map(list, fn, ...)
  local results = {}
  for i, item in ipairs(list) do
    results[i] = fn(item, ...)
  end
  return results
end

---Whether rounding each of these runs of columns by itself gives the bits of rounding them together.
local function rounds_apart(use, parts)
  local cast = use.policy and use.policy.cast
  if not cast or cast.draws then return false end
  for _, size in ipairs({ use.hadamard or 1, unpack(cast.block or {}) }) do
    for _, part in ipairs(parts) do
      if size == math.huge or part:size(2) % size ~= 0 then return false end
    end
  end
  return true
end

---A gradient in the parts that it was joined from, if that changes no result; else whole.
---@private
function Call:parts_of(uses, x)
  local parts = uses[1] and uses[1].role == "grad" and not self.monitor and blocks.column_parts(x) or { x }
  for _, use in ipairs(parts[2] and uses or {}) do
    if self.site.products[use.products[1]].folds or not rounds_apart(use, parts) then return { x } end
  end
  return parts
end

---@protected
function Call:amax(use, x) return scales.amax(use.hadamard and arranged(use, x) or x) end

---Finds the amaxes that scale whole tensors in one pass over the parts. Casts under a tensor scale then make a second
---pass together, and transform the parts again, which costs less than keeping the transformed copy.
---@private
function Call:with_amaxes(uses, parts)
  local sum
  for _, use in ipairs(uses) do
    local cast = use.policy and use.policy.cast
    local scaled = cast and (cast.tensor_scale or cast.scale == "current" or use.policy.scaling == "delayed")
    for _, x in ipairs(scaled and parts or {}) do
      local amax = self:amax(use, x)
      use.amax = use.amax and use.amax:maximum(amax) or amax
    end
    if scaled and cast.tensor_scale then sum = sum and sum + use.amax or use.amax end
  end
  return sum and map(parts, after, sum) or parts
end

-- ---- Rounding ----

-- A compiled step rounds backward's factors in backward, if that moves at most so many bytes for each that it spares.
-- Current scaling pays for a second read of the source; blocks wait only where backward's next kernel reads it anyway.
Call.LATE_PRICES = { current = 5, block = 0.25 }

---@protected
function Call:observe(use, seen)
  if self.monitor then self.monitor:record(self.site.name, use.role, use.products, seen) end
end

---What the use's function makes of `x`, which lies as the layer has it.
---@param use taper.amp.Use
---@param x taper.Tensor
---@param dim integer the one that is summed
---@return taper.Tensor
function Call:by_function(use, x, dim)
  local site = self.site:for_operand(use.role, use.products[1], dim, self.owner)
  local y = modes.with("recipe", nil, modes.with, "monitor", nil, modes.with, "exact", true, use.policy.fn, x, site)
  if not handle.is_tensor(y) or arguments.shape_text(y) ~= arguments.shape_text(x) then
    local got = handle.is_tensor(y) and arguments.shape_text(y) or arguments.describe(y)
    local wanted = arguments.shape_text(x)
    core.raise("recipe: the function for %s must return a tensor of shape %s, not %s", use.role, wanted, got)
  end
  modes.no_grad(self.observe, self, use, { source = x, values = y })
  return y
end

---The options for rounding a use, with its scale if that is for the whole of it.
---@protected
function Call:round_options(use)
  local policy = use.policy
  local options = { coded = self.native[use.products[1]], stored = policy.stored }
  if policy.scaling == "delayed" then
    local store, key = self.site.recipe.store, self.site.name .. "." .. policy.key
    local function take() return delayed.scale(store, key, policy, use.amax, self.learning):keep() end
    options.scale = use.role == "grad" and take() or autograd.remember(take)
  elseif policy.cast.scale == "current" then
    options.scale, options.current = policy.cast:current_scale(use.amax, options), true
  end
  return options
end

---Each of the parts, rounded.
---@protected
function Call:by_cast(use, parts)
  local policy, options = use.policy, self:round_options(use)
  options.amax = use.amax
  return map(parts, function(part)
    local x = arranged(use, part)
    local rounded = policy.cast:round(x, options)
    self:observe(use, { cast = policy.cast, rounded = rounded, count = x:numel() })
    return rounded
  end)
end

-- Below so many elements, a transposed copy and cuBLASLt take less time than our kernel needs to start.
Call.FEWEST_IN_PLACE = 2 ^ 22

---Whether the weight's gradient reads the use's FP8 codes as they lie, with no transposed copy.
---@private
function Call:is_read_in_place(use, rounded)
  if use.role ~= "grad" or use.policy.cast.block then return false end
  local count = 0
  for _, part in ipairs(rounded) do
    count = count + part.elements:numel()
  end
  return count >= self.FEWEST_IN_PLACE and core.C.tp_transposes_fp8(arguments.device("linear", self.owner.device))
end

---The rounded parts of a matrix as the factor for `product`, transposed if `flip`.
---@protected
function Call:factor(use, rounded, product, flip)
  local policy, dim = use.policy, use.transposed and -2 or -1
  local factor
  if not self.native[product] then
    rounded.joined = rounded.joined or operand.joined(map(rounded, operand.as_values, policy, self.dtype), dim)
    factor = flip and operand.transpose(rounded.joined) or rounded.joined
  elseif flip and not self:is_read_in_place(use, rounded) then -- now, while the producer has the codes in registers
    factor = operand.joined(map(map(rounded, operand.as_codes, policy.cast), operand.transpose), -2)
    factor.data = factor.data:contiguous()
  else
    rounded.codes = rounded.codes or operand.joined(map(rounded, operand.as_codes, policy.cast), dim)
    factor = flip and operand.transpose(rounded.codes) or rounded.codes
  end
  if not self.site.products[product].folds then return factor end
  local folded, changed = fp8.fold(factor.data)
  self.site.recipe.store:count_misfits(changed, factor.data:numel())
  return folded
end

---The use's factor for each of its products.
---@protected
function Call:factors(use, parts, given)
  local policy, factors, first = use.policy, {}, policies.USES[use.role][1]
  local x, rounded, plain = parts[1], nil, nil
  if policy and policy.cast then
    rounded = self:by_cast(use, parts)
  elseif policy then
    local dim = (use.transposed or use.products[1] == first) and -1 or -2
    local data = given or self:by_function(use, arranged(use, x), dim)
    plain = { data = data:to(policy.carrier or self.dtype) }
  else
    local source = arranged(use, x)
    plain = { data = source:to(self.dtype) }
    self:observe(use, { source = source, values = plain.data, format = self.dtype })
  end
  for _, product in ipairs(use.products) do
    local flip = product ~= first and not use.transposed
    local remote = use.role == "weight" and self.site.remote
    local small = remote or product ~= first and use.role ~= "grad" and self.site.save_codes
    if plain then
      factors[product] = flip and operand.transpose(plain) or plain
    elseif small and not self.native[product] and (policy.cast.format.bits or 16) <= 8 then
      local function finish(unpacked) return self:factor(use, { unpacked }, product, flip) end
      factors[product] = operand.packed(assert(rounded)[1], policy.cast, finish)
    else
      factors[product] = self:factor(use, rounded, product, flip)
      local may_wait = product ~= first and use.role ~= "grad" and not self.site.products[product].folds
      local price = may_wait and self.LATE_PRICES[policy.scaling]
      if price then core.C.tp_trace_make_late(handle.pointer("linear", factors[product].data), price) end
    end
  end
  return factors
end

---How `role` is rounded for one of its products.
---@param role taper.amp.Role
---@param index integer 1 or 2, as in policy.USES
---@return taper.amp.Use
function Call:use(role, index)
  local name = policies.USES[role][index]
  local product = self.site.products[name]
  local use = { role = role, products = { name }, policy = product[role], hadamard = product.hadamard }
  use.transposed = index == 2 and (use.hadamard or use.policy and use.policy.cast and use.policy.cast.block) and true
  return use
end

---Whether one rounding of `role` serves both its products.
---@param role taper.amp.Role
---@return boolean
function Call:shares(role)
  local first, second = self:use(role, 1), self:use(role, 2)
  local policy = first.policy
  if policy ~= second.policy or first.hadamard or second.hadamard then return false end
  if not policy or policy.reuse then return true end
  return policy.cast ~= nil and policy.cast:is_symmetric()
    and self.native[first.products[1]] == self.native[second.products[1]]
end

---The factors of `x` for the role's first and second products, by product, where they are `wanted`.
---@param role taper.amp.Role
---@param x taper.Tensor
---@param wanted boolean[]
---@param given? taper.Tensor what the role's function has already made for the first
---@return table<taper.amp.Product, taper.amp.Factor>
function Call:round(role, x, wanted, given)
  local uses, factors = {}, {}
  if self:shares(role) then
    uses[1] = self:use(role, 1)
    uses[1].products = {}
    for i, name in ipairs(policies.USES[role]) do
      table.insert(uses[1].products, wanted[i] and name or nil)
    end
  else
    for i = 1, 2 do
      uses[#uses + 1] = wanted[i] and self:use(role, i) or nil
    end
  end
  local parts = self:with_amaxes(uses, self:parts_of(uses, x))
  for i, use in ipairs(uses) do
    factors = arguments.merged(factors, self:factors(use, parts, i == 1 and given or nil))
  end
  for product, factor in pairs(role == "weight" and self.site.remote and factors or {}) do
    factors[product] = self.site.remote(factor, product)
  end
  return factors
end

Call.arranged = arranged

return Call
