-- A head and its cross-entropy with no pass over the logits.
--
-- Softmax needs a shift that keeps exp in range, and a row's maximum is known only after the product. The target's
-- logit is known before it. With that shift the product's epilogue stores the exponentials and sums their rows. They
-- are the logits' gradient but for one element and one factor a row, which moves to the small side of each product.
local arguments = require "taper.internal.arguments"
local autocast = require "taper.amp.autocast"
local control = require "taper.tensor.control"
local core = require "taper.internal.core"
local cross_entropy = require("taper.nn.loss").cross_entropy
local cuda = require "taper.cuda"
local handle = require "taper.tensor.handle"
local head = require "taper.nn.head"
local modes = require "taper.tensor.modes"
local ops = require("taper.tensor.pointwise").ops
local tp = require "taper.tensor"

local head_loss = {}

local C, KEEP, FIRST_DRIVER_TO_BRANCH = core.C, { keepdim = true }, 1204

-- A logit further than this above its target's would take the factors out of range. The product then runs again.
local LARGEST_LEAD = 50

-- With fewer logits than this the extra kernels cost more than the pass; with a wider input, our product does.
local FEWEST_LOGITS, WIDEST_INPUT = 2 ^ 26, 2048

local function composed(x, weight, bias, targets, options)
  return cross_entropy(head.linear(x, weight, bias), targets, options)
end

---The logits after their soft cap, in float32, and the cap's slope.
local function capped(logits, cap)
  if not cap then return logits:float(), 1 end
  local squashed = (logits:float() * (1 / cap)):tanh()
  return squashed * cap, 1 - squashed:square()
end

local function in_bfloat16(fn, ...) return autocast.autocast({ dtype = "bfloat16" }, fn, ...) end
local function bfloat16_linear(x, weight) return in_bfloat16(tp.linear, x, weight) end

---For all classes but the target: exp(logit - shift) times the cap's slope, the exponentials' sum, the largest logit.
local function exponentials(x, labels, shift, saved)
  local logits, slope = capped(bfloat16_linear(x, saved.padded), saved.options.softcap)
  local classes = tp.arange(0, #saved.padded, { dtype = "int32", device = x:device() })
  local counted = classes:ne(labels)
  if #saved.padded > #saved.weight then counted = counted:logical_and(classes:lt(#saved.weight)) end
  logits = tp.where(counted, logits, -math.huge)
  local terms = (logits - shift):exp()
  return (terms * slope):bfloat16(), terms:sum(2, KEEP), logits:amax(2, KEEP)
end

local function forward(saved, x, weight, targets, options)
  local column, extra, cap = targets:long():unsqueeze(2), head.padding(x, weight), options.softcap
  local valid = column:ne(options.ignore_index)
  local labels = handle.make(C.tp_check_index, handle.pointer("cross_entropy", tp.where(valid, column, 0)), #weight)
  saved.x, saved.weight, saved.targets, saved.options = x, weight, targets, options
  saved.padded = extra > 0 and weight:pad({ 0, 0, 0, extra }) or weight
  local chosen = weight[labels:flatten()]:bfloat16()
  local target, slope = capped((x:bfloat16():float() * chosen:float()):sum(2, KEEP), cap)
  local shift = target
  local terms, others, peak = exponentials(x, labels:int(), shift, saved)
  if not cap or 2 * cap > LARGEST_LEAD then
    local far = (peak - target):gt(LARGEST_LEAD)
    shift = tp.where(far, peak, target)
    tp.when(far:any(), function()
      -- As new values, or the compiler would keep the first logits for this.
      local again, sums = exponentials(ops.after(x, peak), ops.after(labels, labels):int(), shift, saved)
      terms:copy_(again)
      others:copy_(sums)
    end)
  end
  local excess, own = others + (target - shift):expm1(), others:neg() * slope --[[@as taper.Tensor]]
  saved.terms = terms:scatter_(2, labels, own:bfloat16())
  -- The target's term is the largest, so the factor undoes its rounding.
  local rounded = own:bfloat16():float()
  saved.factor = tp.where(valid, tp.where(rounded:ne(0), own / rounded, 1) / (1 + excess), 0)
  return tp.where(valid, shift - target + excess:log1p(), 0):sum()
end

---The gradients of `fn(x, weight)` for those of the two that need one.
local function gradients(needs_grad, fn, x, weight, options)
  local asked = {}
  asked[#asked + 1] = needs_grad[1] and x or nil
  asked[#asked + 1] = needs_grad[2] and weight or nil
  local found = tp.grad(fn(x, weight), asked, options)
  return needs_grad[1] and found[1] or nil, needs_grad[2] and found[#found] or nil
end

local function backward(saved, grad)
  local x, weight = saved.x, saved.weight
  if tp.is_grad_enabled() then -- for a second derivative
    local function loss(a, w) return in_bfloat16(composed, a, w, nil, saved.targets, saved.options) end
    local options = { grad_outputs = grad, create_graph = true }
    return gradients(saved.needs_grad, loss, x:view_as(x), weight:view_as(weight), options)
  end
  local factor = saved.factor * grad
  local scaled = (x:bfloat16():float() * factor):bfloat16():requires_grad_()
  local padded, options = saved.padded:detach():requires_grad_(), { grad_outputs = saved.terms }
  local dx, dw = modes.enable_grad(gradients, saved.needs_grad, bfloat16_linear, scaled, padded, options)
  return dx and dx:float() * factor, dw and dw:narrow(1, 1, #weight)
end

---The summed loss of `x` (rows, width) in bfloat16, by the way above.
---@type fun(x: taper.Tensor, weight: taper.Tensor, targets: taper.Tensor, options: table): taper.Tensor
head_loss.in_product = tp.custom_op({
  forward = function(...) return autocast.without(forward, ...) end,
  backward = backward,
})

---Whether our product will take the epilogue, in a step that can skip a branch. tp.explain plans for such a GPU.
local function has_epilogues(x)
  if not (control.may_reround and C.tp_tracing() and arguments.on_gpu(x)) then return false end
  if x:device() == "cpu" then return true end
  local major, minor = assert(cuda.version("driver")):match("(%d+)%.(%d+)")
  return cuda.properties(x:device()).arch == 90 and 100 * major + minor >= FIRST_DRIVER_TO_BRANCH
end

---Whether the loss is faster inside the head's product.
---@param x taper.Tensor (..., width)
---@param weight taper.Tensor
---@return boolean
function head_loss.gains(x, weight)
  local site, width = head.site(weight), x:size(-1)
  if autocast.activation_dtype(x) ~= "bfloat16" or site and (site.covered or modes.get("monitor")) then return false end
  return has_epilogues(x) and width <= WIDEST_INPUT and width % 8 == 0 and x:numel() / width * #weight >= FEWEST_LOGITS
end

---The summed cross-entropy of the head's logits, by the faster way.
---@param x taper.Tensor (rows, width)
---@param weight taper.Tensor
---@param bias? taper.Tensor
---@param targets taper.Tensor
---@param options taper.nn.CrossEntropyOptions
---@return taper.Tensor
function head_loss.sum(x, weight, bias, targets, options)
  local plain = not bias and options.label_smoothing == 0 and weight:dim() == 2 and weight:size(2) == x:size(2)
  if plain and head_loss.gains(x, weight) then return head_loss.in_product(x, weight, targets, options) end
  return composed(x, weight, bias, targets, options)
end

return head_loss
