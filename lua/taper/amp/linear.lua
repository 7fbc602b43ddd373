-- The linear map under a recipe: three products, each of two rounded operands.
--
--   y = input x weight^T        d input = grad x weight        d weight = grad^T x input
local arguments = require "taper.internal.arguments"
local autograd = require "taper.tensor.autograd"
local core = require "taper.internal.core"
local delayed = require "taper.amp.delayed"
local factor = require "taper.amp.factor"
local modes = require "taper.tensor.modes"
local scales = require "taper.precision.scales"
local scope = require "taper.tensor.scope"

local C = core.C

local linear = {}

---One call of a product.
---@class taper.amp.Call
---@field site taper.amp.Site
---@field dtype taper.Dtype of the result, and of operands that have no policy
---@field native boolean it runs on FP8 tensor cores
---@field learning boolean a backward pass may follow
---@field monitor? taper.Monitor
local Call = {}
Call.__index = Call

-- ---- Operands ----

function Call:coded(role)
  local policy = self.site.policies[role]
  return self.native or role ~= "grad" and self.site.save_codes and policy and policy.format:has_codes()
end

---`x` rounded by the role's policy; and if `also_transposed`, its transpose.
function Call:round(role, x, also_transposed)
  local policy = self.site.policies[role]
  local observe = self.monitor and self.monitor:observer(self.site, role, policy and policy.format or self.dtype)
  if not policy then
    local plain = { data = x:to(self.dtype) }
    if observe then observe(x, nil, plain.data) end
    return plain, also_transposed and factor.transpose(plain) or nil
  end
  local scale, coded = policy.scale, self:coded(role)
  if policy.scaling == "delayed" then
    local function take() return delayed.scale(self.site:state(role, x:device()), policy, x, self.learning):keep() end
    scale = role == "grad" and take() or autograd.remember(take)
  end
  local function ready(rounded) return coded and rounded or factor.widen(rounded, policy) end
  local rounded = ready(factor.round(x, policy, scale, coded, observe))
  -- Both runs of a recompute must draw the same random numbers, though only the second needs the transpose.
  if not (also_transposed or self.learning and policy.draws and policy.block) then return rounded end
  local transposed = factor.transposes(policy) and factor.transpose(rounded)
    or ready(factor.round(x:t(), policy, nil, coded))
  if self.native then transposed.data = transposed.data:contiguous() end -- now, while the producer has it in registers
  return rounded, also_transposed and transposed or nil
end

function Call:multiply(a, b, roles, ...)
  local policies = { self.site.policies[roles[1]], self.site.policies[roles[2]] }
  if a.coded and not self.native then a = factor.widen(a, policies[1]) end
  if b.coded and not self.native then b = factor.widen(b, policies[2]) end
  return factor.multiply(a, b, policies, ...)
end

-- ---- The op ----

local function forward(call, needs_grad, x, weight, bias)
  local input, input_t = call:round("input", x, needs_grad[2])
  local rounded, weight_t = call:round("weight", weight, needs_grad[1])
  local y = call:multiply(input, rounded, { "input", "weight" }, call.dtype, bias, call.site.fast_accumulation)
  return y, input_t, weight_t
end

local function backward(saved, grad)
  local call, dtypes = saved.call, saved.dtypes
  local rounded, transposed = call:round("grad", grad, saved.input_t ~= nil)
  -- Else a compiled step would decode in the forward pass, and hold the wide values after all.
  if call.site.save_codes and not call.native then C.tp_trace_fence() end
  return saved.weight_t and call:multiply(rounded, saved.weight_t, { "grad", "weight" }, dtypes[1]),
    saved.input_t and call:multiply(transposed, saved.input_t, { "grad", "input" }, dtypes[2]),
    saved.needs_grad[3] and grad:sum(1, { dtype = "float32" }) or nil
end

local apply = autograd.custom_op({
  once_differentiable = true,
  forward = function(saved, x, weight, bias, call)
    local y
    saved.call, saved.dtypes = call, { x:dtype(), weight:dtype() }
    y, saved.input_t, saved.weight_t = scope.fuse(forward, call, saved.needs_grad, x, weight, bias)
    return y
  end,
  backward = function(saved, grad)
    saved.call.site.recipe:restart()
    return scope.fuse(backward, saved, grad)
  end,
})

-- ---- FP8 tensor cores ----

local function is_fp8(policy)
  return policy and (policy.format.stored == C.TP_E4M3 or policy.format.stored == C.TP_E5M2)
end

local function block_rows(policy)
  local block = policy.block or { 0, C.TP_SCALE_BLOCK }
  return block[2] == C.TP_SCALE_BLOCK and (block[1] <= 1 or block[1] == block[2]) and block[1] or nil
end

---Why the tensor cores cannot multiply this pair, if so.
local function objection(a, b)
  if a.format.stored == C.TP_E5M2 and b.format.stored == C.TP_E5M2 then return "both operands of a product are e5m2" end
  local rows_a, rows_b = block_rows(a), block_rows(b)
  if not rows_a or not rows_b or (rows_a == 0) ~= (rows_b == 0) or math.min(rows_a, rows_b) > 1 then
    return "block scales must pair blocks of 1 x 128 with 1 x 128 or 128 x 128"
  end
end

local function is_native(policies, device)
  local input, weight, grad = policies.input, policies.weight, policies.grad
  device = arguments.device("linear", device)
  if C.tp_imitated(device) == C.TP_CPU or not (is_fp8(input) and is_fp8(weight) and is_fp8(grad)) then return false end
  local why = objection(input, weight) or objection(grad, weight) or objection(grad, input)
  if not why and not C.tp_has_fp8_products(device, input.block ~= nil) then
    why = input.block and "block scales need compute capability 9.0 and cuBLAS 12.9"
      or "they need compute capability 9.0, or 8.9 and cuBLAS 12.1.3"
  end
  if why then core.warn("FP8 products are emulated in bfloat16, which is slower than FP8 tensor cores: %s", why) end
  return not why
end

---`x` times the transpose of `weight`, plus `bias`, by the site's policies.
---@param site taper.amp.Site
---@param x taper.Tensor
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@return taper.Tensor
function linear.apply(site, x, weight, bias)
  local call = setmetatable({
    site = site,
    dtype = arguments.dtype_names[core.modes.autocast] or x:dtype(),
    native = is_native(site.policies, x:device()),
    learning = core.modes.grad or modes.get("journal") ~= nil,
    monitor = modes.get("monitor"),
  }, Call)
  local shape = x:shape()
  shape[#shape] = weight:size(1)
  return apply(scales.as_matrix(x), weight, bias, call):view(shape)
end

return linear
