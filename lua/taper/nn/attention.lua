-- The attention layer.
local Module = require "taper.nn.module"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local dot_product = require "taper.nn.dot_product"
local handle = require "taper.tensor.handle"
local linear = require "taper.nn.linear"
local members = require "taper.nn.members"
local rotary = require "taper.nn.rotary"
local tp = require "taper.tensor"

local raise, shape_text, OPTIONAL = core.raise, arguments.shape_text, arguments.OPTIONAL
local NUMBER, FUNCTION = arguments.optional("number"), arguments.optional("function")

local nn = {}

---Self-attention over (batch, length, width). One product, `qkv`, makes the queries, keys and values in that order, and
---attention reads them from it without a copy.
---@class taper.nn.MultiheadAttention: taper.nn.Module
---@overload fun(width: integer, heads: integer, options?: taper.nn.AttentionOptions): taper.nn.Module
nn.MultiheadAttention = Module:extend("MultiheadAttention")

---@class taper.nn.AttentionOptions
---@field causal? boolean
---@field kv_heads? integer fewer than the heads for grouped-query attention
---@field head_size? integer width / heads by default
---@field rotary? boolean|table true, or the options of nn.RotaryEmbedding
---@field window? integer a query sees only keys that are less than this far behind it
---@field scale? number of the scores; 1 / sqrt(head_size) by default
---@field softcap? number
---@field sinks? boolean whether each head learns a sink, which starts at 0
---@field attend? function in place of nn.scaled_dot_product_attention; it is also the layer's field of that name
---@field qk_norm? fun(width: integer): taper.nn.Module makes the norms of queries and keys, which come before rotary
---@field qk_norm_span? "head"|"all" whether those take each head alone or all together ("head")
---@field dropout? number of the attention weights
---@field bias? boolean
---@field out_bias? boolean of the last product, if that differs
---@field std? number

---@param width integer
---@param heads integer
---@param options? taper.nn.AttentionOptions
function nn.MultiheadAttention:init(width, heads, options)
  local op = "MultiheadAttention"
  local chosen = arguments.layer_options(op, options, {
    causal = false,
    kv_heads = arguments.positive(op, "the heads", heads),
    head_size = arguments.positive(op, "the width", width) / heads,
    rotary = OPTIONAL,
    window = NUMBER,
    scale = NUMBER,
    softcap = NUMBER,
    sinks = false,
    attend = FUNCTION,
    qk_norm = OPTIONAL,
    qk_norm_span = "head",
    out_bias = arguments.optional("boolean"),
    dropout = 0,
    bias = true,
    std = OPTIONAL,
  })
  if chosen.head_size % 1 ~= 0 then raise("%s: %d heads do not divide the width %d", op, heads, width) end
  if heads % arguments.positive(op, "kv_heads", chosen.kv_heads) ~= 0 then
    raise("%s: %d key heads do not divide the %d heads", op, chosen.kv_heads, heads)
  end
  self.heads, self.kv_heads, self.head_size = heads, chosen.kv_heads, chosen.head_size
  self.causal, self.dropout = chosen.causal, arguments.fraction(op, "dropout", chosen.dropout)
  local part = arguments.pass_on(chosen, "bias", "std")
  local queries, keys = heads * self.head_size, self.kv_heads * self.head_size
  local joined = arguments.merged(part, { parts = { { "query", queries }, { "key", keys }, { "value", keys } } })
  self.qkv = linear.Linear(width, queries + 2 * keys, joined)
  self.out = linear.Linear(heads * self.head_size, width, arguments.merged(part, { bias = chosen.out_bias }))
  self.window, self.scale = chosen.window and arguments.positive(op, "the window", chosen.window), chosen.scale
  self.softcap, self.attend = chosen.softcap and arguments.positive_number(op, "softcap", chosen.softcap), chosen.attend
  if chosen.sinks then self.sinks = members.Parameter(tp.zeros({ heads })) end
  local spans_heads = arguments.choice(op, "qk_norm_span", chosen.qk_norm_span, { head = false, all = true })
  if spans_heads and not chosen.qk_norm then raise("%s: qk_norm_span needs a qk_norm", op) end
  if chosen.qk_norm then
    self.q_norm = chosen.qk_norm(self.head_size * (spans_heads and heads or 1))
    self.k_norm = chosen.qk_norm(self.head_size * (spans_heads and self.kv_heads or 1))
    self.qk_norm_span = chosen.qk_norm_span
  end
  if chosen.rotary then self.rotary = rotary.RotaryEmbedding(chosen.rotary ~= true and chosen.rotary or nil) end
end

local function project(self, x, context)
  local batch, length, size, cache = x:size(1), x:size(2), self.head_size, context.cache
  local qkv = self.qkv(x)
  local norms, positions, device = { self.q_norm, self.k_norm }, context.positions, x:device()
  if positions and not self.rotary then raise("MultiheadAttention: positions are for a layer with rotary") end
  if self.rotary then
    positions = positions or cache and cache:positions(length, device) or tp.arange(0, length, { device = device })
    positions = positions:unsqueeze(-1)
  end
  if cache and positions and not (self.q_norm or self.k_norm) then -- one launch then turns the queries and the keys
    local heads = qkv:view({ batch, length, self.heads + 2 * self.kv_heads, size })
    local turned, v = unpack(heads:split({ self.heads + self.kv_heads, self.kv_heads }, 3))
    local q, k = unpack(self.rotary(turned, positions):split({ self.heads, self.kv_heads }, 3))
    return q:transpose(2, 3), k:transpose(2, 3), v:transpose(2, 3)
  end
  local parts = qkv:split({ self.heads * size, self.kv_heads * size, self.kv_heads * size }, 3)
  for i, part in ipairs(parts) do
    if norms[i] and self.qk_norm_span == "all" then part = norms[i](part) end
    part = part:view({ batch, length, part:size(3) / size, size })
    if norms[i] and self.qk_norm_span == "head" then part = norms[i](part) end
    -- Backward needs only the rotated queries and keys, but a view of the values would keep the whole product.
    if i == 3 and positions and not self.q_norm and part.requires_grad then part = part:contiguous() end
    parts[i] = (positions and i < 3 and self.rotary(part, positions) or part):transpose(2, 3)
  end
  return unpack(parts)
end

local function attend(self, q, k, v, options, cache)
  if cache then
    if not options.causal then raise("MultiheadAttention: a cache needs causal attention") end
    if options.offset then raise("MultiheadAttention: a cache gives the offset") end
    k, v = cache:store(self, k, v)
    options.offset = cache.position:clone()
  end
  return (self.attend or dot_product.scaled_dot_product_attention)(q, k, v, options)
end

local function call(fn, ...) return fn(...) end

---What a call adds to the layer's own options, or puts in their place.
---@class taper.nn.AttentionContext: taper.nn.DotProductOptions
---@field positions? taper.Tensor (length) or (batch, length), for rotary
---@field cache? taper.nn.KVCache with it, `documents` and a mask tensor cover all its positions

local CONTEXT = { positions = arguments.optional("tensor"), cache = OPTIONAL }
for name in pairs(require("taper.nn.attention_options").NAMES) do
  CONTEXT[name] = OPTIONAL
end

---@param x taper.Tensor (batch, length, width)
---@param context? taper.nn.AttentionContext
---@return taper.Tensor output, taper.Tensor? lse
function nn.MultiheadAttention:forward(x, context)
  context = arguments.options("MultiheadAttention", context, CONTEXT)
  if handle.Tensor.dim(x) ~= 3 then
    raise("MultiheadAttention: expected (batch, length, width), got %s", shape_text(x))
  end
  if context.cache and not (type(context.cache) == "table" and context.cache.store) then
    raise("MultiheadAttention: the cache must be an nn.KVCache, not %s", arguments.describe(context.cache))
  end
  local q, k, v = project(self, x, context)
  local options = { causal = self.causal, window = self.window, scale = self.scale, softcap = self.softcap }
  options = arguments.merged(options, context)
  options.sinks, options.positions, options.cache = options.sinks or self.sinks, nil, nil
  options.dropout = self.training and (options.dropout or self.dropout) or 0
  -- As one region, a step of generation leaves a packed cache packed in eager code too.
  local fuses = context.cache and x:size(2) == 1 and arguments.on_gpu(x) and not self.attend
  local attended, lse = (fuses and tp.fuse or call)(attend, self, q, k, v, options, context.cache)
  local y = self.out(attended:transpose(2, 3):reshape({ x:size(1), x:size(2), self.heads * self.head_size }))
  if options.return_lse then return y, lse end
  return y
end

function nn.MultiheadAttention:extra_repr()
  return ("heads = %d, kv_heads = %d%s"):format(self.heads, self.kv_heads, self.causal and ", causal" or "")
end

return nn
