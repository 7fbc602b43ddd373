-- Attention in one kernel, through cuDNN.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"

local C, pointer = core.C, handle.pointer

local attention = {}

---`softmax(scale * q k^T) v` without storing the scores, or nil and the reason why no fused kernel fits.
---With `causal`, query i sees keys 1 to i. The scale defaults to 1 / sqrt(D).
---@param q taper.Tensor (B, H, T, D)
---@param k taper.Tensor (B, G, S, D), where G divides H
---@param v taper.Tensor (B, G, S, E)
---@param options? {causal?: boolean, scale?: number}
---@return taper.Tensor? output (B, H, T, E), laid out as (B, T, H, E)
---@return string? reason
function attention.fused(q, k, v, options)
  local layout = C.tp_layout_of(handle.peek("attention", q))
  local scale = math.max(tonumber(layout.shape[3]) or 1, 1) ^ -0.5
  options = arguments.options("attention", options, { causal = false, scale = scale })
  local q_, k_, v_ = pointer("attention", q), pointer("attention", k), pointer("attention", v)
  local output, reason = handle.Pointers(1), nil
  core.attempt(function()
    output[0] = C.tp_fused_attention(q_, k_, v_, options.causal, options.scale)
    local status = output[0] == nil and C.tp_last_status() or C.TP_OK
    if status ~= C.TP_UNAVAILABLE then return status end
    reason = ffi.string(C.tp_last_error())
    return C.TP_OK
  end)
  return handle.take(1, output)[1], reason
end

return attention
