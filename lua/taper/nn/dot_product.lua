-- nn.scaled_dot_product_attention, and the choice among its three forms.
local arguments = require "taper.internal.arguments"
local attention_functions = require "taper.nn.attention_functions"
local attention_options = require "taper.nn.attention_options"
local autocast = require "taper.amp.autocast"
local composed = require "taper.nn.composed_attention"
local core = require "taper.internal.core"
local decode = require "taper.nn.decode_attention"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local rounding = require "taper.amp.attention"
local tiled = require "taper.nn.tiled_attention"
local tp = require "taper.tensor"

local nn = {}

table.insert(modes.replayed, "sdpa_kernel")

local TILE, LONG, MANY_TILES = 128, 512, 256
local BEYOND_CUDNN =
  { "window", "documents", "lengths", "offset", "mask", "softcap", "bias", "score", "sinks", "return_lse" }

---Each form gives the output and the log-sum-exp, or nil and why it cannot serve.
local FORMS = {
  cudnn = function(q, k, v, functions, options)
    for _, name in ipairs(BEYOND_CUDNN) do
      if options[name] then return nil, "cuDNN's kernel takes no " .. name end
    end
    if options.dropout > 0 then return nil, "cuDNN's kernel takes no dropout" end
    if functions.rounding then return nil, "cuDNN's kernel cannot round the probabilities" end
    return require("taper.cuda.attention").fused(q, k, v, { causal = options.causal, scale = options.scale })
  end,
  tiled = function(q, k, v, functions, options)
    if decode.suits(q, functions) then return decode.attention(q, k, v, functions, options) end
    return tiled.attention(q, k, v, functions)
  end,
  composed = function(q, k, v, functions) return composed.attention(q, k, v, functions) end,
}

---Whether Taper's kernels are faster even where cuDNN's can serve: their tiles are full, and enough to share out.
local function outruns_cudnn(q, k, v)
  local size, tiles = q:size(4), k:size(1) * k:size(2) * k:size(3) / TILE
  local long = math.min(q:size(3), k:size(3)) >= LONG
  return (size == 64 or size == 128) and v:size(4) == size and long and tiles >= MANY_TILES
end

local function by_best_form(q, ...)
  local named, reasons = modes.get("sdpa_kernel") or not arguments.on_gpu(q) and "composed", {}
  local fused = outruns_cudnn(q, ...) and { "tiled", "cudnn" } or { "cudnn", "tiled" }
  for _, form in ipairs(named and { named } or fused) do
    local output, lse_or_why = FORMS[form](q, ...)
    if output then return output, lse_or_why end
    reasons[#reasons + 1] = lse_or_why ~= reasons[1] and lse_or_why or nil
  end
  local why = table.concat(reasons, "; ")
  if named then core.raise("attention: %q was asked for, and cannot serve: %s", named, why) end
  core.warn("attention is composed of ordinary ops, which is slower. No fused kernel can serve: %s", why)
  return FORMS.composed(q, ...)
end

---A sink takes its share of each row's weights, and gives nothing back.
local function with_sinks(output, lse, sinks, dtype)
  sinks = sinks:to(lse:dtype()):view({ 1, -1, 1 })
  local empty = lse:eq(-math.huge)
  local seen = tp.where(empty, 0, lse)
  local share = (seen - sinks):sigmoid():transpose(2, 3):unsqueeze(4)
  return (output:transpose(2, 3) * share):to(dtype):transpose(2, 3), tp.where(empty, sinks, seen:logaddexp(sinks))
end

local function lowered(x)
  handle.peek("attention", x)
  return x:is_floating_point() and x:to(autocast.activation_dtype(x)) or x
end

local function attend(q, k, v, options)
  q, k, v = lowered(q), lowered(k), lowered(v)
  options = attention_options.checked(q, k, v, options)
  local functions, site = attention_functions.of(q, options), rounding.site()
  if next(functions.users) then tp.no_grad(tiled.check, functions, q:device()) end
  if site then
    local fp8 = {}
    q, fp8.query = rounding.operand(site, "query", q)
    k, fp8.key = rounding.operand(site, "key", k)
    v, fp8.value = rounding.operand(site, "value", v)
    functions.rounding = rounding.probabilities(site, q:dtype(), fp8)
  end
  local monitor = functions.rounding and modes.get("monitor")
  if monitor then functions.rounding.all(tp.no_grad(composed.last_weights, q, k, functions), monitor) end
  local output, lse = by_best_form(q, k, v, functions, options)
  if options.sinks then
    output, lse = tp.fuse(with_sinks, output, lse, options.sinks, q:dtype())
  end
  output = site and rounding.result(site, output:to(q:dtype())) or output:to(q:dtype())
  if options.return_lse then return output, lse end
  return output
end

---softmax(q k' * scale) v over views of shape (batch, heads, length, size); k and v may have fewer heads. The options
---all combine. A query that may look nowhere gives zeros.
---@param q taper.Tensor
---@param k taper.Tensor
---@param v taper.Tensor
---@param options? taper.nn.DotProductOptions
---@return taper.Tensor output, taper.Tensor? lse
function nn.scaled_dot_product_attention(q, k, v, options) return tp.scope(attend, q, k, v, options) end

---Calls `fn(...)` with all attention in one form, which is an error where that cannot serve: "cudnn"; "tiled", Taper's
---own kernels; or "composed" of ordinary ops, the only one with second derivatives.
---@param form "cudnn"|"tiled"|"composed"
---@param fn function
---@param ... any
---@return any ...
function nn.sdpa_kernel(form, fn, ...)
  arguments.choice("sdpa_kernel", "the form", form, FORMS)
  return modes.with("sdpa_kernel", form, fn, ...)
end

return nn
