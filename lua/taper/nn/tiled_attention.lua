-- Attention in Taper's own kernels: traces the mask, the score and the dropout into a lambda, which runs inside them.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local attention_lambda = require "taper.nn.attention_lambda"
local autograd = require "taper.tensor.autograd"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local tp = require "taper.tensor"

local C, pointer = core.C, handle.pointer

local tiled = {}

local GIVEN = 6 -- the place, the score and the new score's gradient
local RUNS = { [1] = true, [8] = true, [16] = true, [32] = true, [64] = true }

---Calls `fn(...)`, and names the function in its errors.
local function inside(name, fn, ...)
  local ok, result = pcall(fn, ...)
  if ok and result:numel() == 1 then return result end
  local why = ok and "it gives a tensor of shape " .. arguments.shape_text(result) or tostring(result)
  return core.raise("attention: the %s cannot be computed one position at a time, as a kernel does: %s", name, why)
end

---Sets the results for the score and all its gradients. Returns the tensors that the last of those belong to.
local function trace_score(results, score, place, s, gradient)
  local anchor = core.modes.grad and s:requires_grad_():clone()
  s = anchor and anchor:clone() or s
  results[C.TP_USER_SCORE] = inside("score", score, s, place)
  if not anchor then return {} end

  local root, most = results[C.TP_USER_SCORE] + anchor, C.TP_LAMBDA_SOURCES -- so that the root is inside the cuts
  local lists = handle.Pointers(3 * most)
  core.attempt(C.tp_lambda_cut, pointer("attention", root), pointer("attention", anchor), lists, lists + most,
    lists + 2 * most)
  local cuts, sources, leaves = handle.take(3 * most, lists), {}, { s }
  for i = 1, most do
    sources[i], leaves[i + 1] = cuts[i], cuts[most + i]
  end
  local passes = autograd.passes -- this one is no backward pass of a function that is being compiled
  local grads = autograd.grad(root, leaves, { grad_outputs = gradient, allow_unused = true })
  autograd.passes = passes
  results[C.TP_USER_SCORE_GRADIENT] = grads[1]
  for i = 1, #sources do
    results[C.TP_USER_SOURCES + 2 * i - 2], results[C.TP_USER_SOURCES + 2 * i - 1] = cuts[2 * most + i], grads[i + 1]
  end
  return sources
end

local function record(functions, place, s, gradient)
  local results = {}
  if functions.mask then results[C.TP_USER_MASK] = inside("mask", functions.mask, place) end
  if functions.dropout then results[C.TP_USER_DROPOUT] = functions.dropout(place):float() * functions.dropout_gain end
  if functions.rounding then results[C.TP_USER_ROUNDING] = functions.rounding.one(s:detach(), gradient) end
  local sources = functions.score and trace_score(results, functions.score, place, s, gradient) or {}
  local lambda, reads = attention_lambda.finish(C.TP_USER_SOURCES + 2 * #sources, results)
  return lambda, reads, sources
end

---Raises unless the mask and the score could run inside a kernel. Chunks of the composed form rely on that too. They
---get scalars here, so that whatever works along a dimension, such as a flip, fails.
---@param functions taper.nn.AttentionFunctions
---@param device string
function tiled.check(functions, device)
  attention_lambda.trace(GIVEN, 0, device, function(place, s)
    if functions.mask then inside("mask", functions.mask, place) end
    if functions.score then inside("score", functions.score, s, place) end
  end)
end

---Calls a C function. If it is unavailable, returns the reason.
local function refusal(fn, ...)
  local why = nil
  core.attempt(function(...)
    local status = fn(...)
    if status ~= C.TP_UNAVAILABLE then return status end
    why = ffi.string(C.tp_last_error())
    return C.TP_OK
  end, ...)
  return why
end

---Why these kernels cannot serve the operands, if they cannot.
---@param q taper.Tensor
---@param k taper.Tensor
---@param v taper.Tensor
---@param functions taper.nn.AttentionFunctions
---@return string?
function tiled.obstacle(q, k, v, functions)
  local q_, k_, v_ = pointer("attention", q), pointer("attention", k), pointer("attention", v)
  local why = refusal(C.tp_tiled_attention_check, q_, k_, v_, functions.scale)
  core.end_call(nil)
  local rounding = functions.rounding
  if why or not rounding or rounding.one and RUNS[rounding.run] then return why end
  return "Taper's attention kernels scale probabilities only by the amax of blocks of 8 to 64"
end

---Rounded operands as FP8 tensor cores take them, and the factors that undo their scales; see tp_attention_options.
local function fp8_operands(fp8)
  local q, k, v = fp8.query.codes, fp8.key.codes:view("uint8"), fp8.value.codes:view("uint8")
  local padding, one = -k:size(3) % 16, tp.ones({}, { device = q:device() })
  if padding > 0 then
    k, v = k:pad({ 0, 0, 0, padding }), v:pad({ 0, 0, 0, padding })
  end
  local shuffled = k:unflatten(3, { -1, 4, 2, 2 }):transpose(4, 5):contiguous():view(k:shape())
  local of_scores, of_output = one / (fp8.query.scale or 1) / (fp8.key.scale or 1), one / (fp8.value.scale or 1)
  local factors = tp.stack({ of_scores, of_output, one * math.log(fp8.scale, 2) })
  return q:contiguous(), shuffled:view("e4m3"), v:transpose(3, 4):contiguous():view("e4m3"), factors
end

local function fp8_pointers(q, v, functions)
  local fp8, size = functions.rounding and functions.rounding.fp8, q:size(4)
  if not fp8 or functions.dropout or size % 16 ~= 0 or math.max(size, v:size(4)) > 128 then return nil end
  return (select(2, handle.pointers("attention", { tp.fuse(tp.no_grad, fp8_operands, fp8) })))
end

---The output, laid out by token, and the log-sum-exp; or nil and why these kernels cannot serve.
---@param q taper.Tensor
---@param k taper.Tensor
---@param v taper.Tensor
---@param functions taper.nn.AttentionFunctions
---@return taper.Tensor? output, taper.Tensor|string lse_or_reason
function tiled.attention(q, k, v, functions)
  local why = tiled.obstacle(q, k, v, functions)
  if why then return nil, why end

  local fp8 = fp8_pointers(q, v, functions)
  local lambda, reads, sources = attention_lambda.trace(GIVEN, 4, q:device(), function(...)
    return record(functions, ...)
  end)
  local _, read_pointers = handle.pointers("attention", reads)
  local _, source_pointers = handle.pointers("attention", sources)
  core.anchor({ read_pointers, source_pointers, fp8 })
  local options = ffi.new("tp_attention_options", functions.causal or false, functions.window or 0, functions.scale,
    lambda, #reads, #sources, read_pointers, source_pointers, functions.rounding and functions.rounding.run or 0, fp8)
  local pointers = handle.Pointers(2)
  local q_, k_, v_ = pointer("attention", q), pointer("attention", k), pointer("attention", v)
  why = refusal(C.tp_tiled_attention, q_, k_, v_, options, pointers)
  local results = handle.take(2, pointers)
  return results[1], why or results[2]
end

return tiled
