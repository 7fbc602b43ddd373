-- Attention, and the cache of keys and values that generation needs.
local Module = require "taper.nn.module"
local arguments = require "taper.internal.arguments"
local autocast = require "taper.amp.autocast"
local class = require "taper.internal.class"
local composed = require "taper.nn.composed_attention"
local core = require "taper.internal.core"
local guards = require "taper.internal.guards"
local handle = require "taper.tensor.handle"
local linear = require "taper.nn.linear"
local rotary = require "taper.nn.rotary"
local tp = require "taper.tensor"

local raise, shape_text, OPTIONAL = core.raise, arguments.shape_text, arguments.OPTIONAL

local nn = {}

local function check_shapes(q, k, v)
  local fits = q:dim() == 4 and k:dim() == 4 and v:dim() == 4
  fits = fits and q:size(1) == k:size(1) and q:size(2) % k:size(2) == 0 and q:size(4) == k:size(4)
  if not (fits and k:size(1) == v:size(1) and k:size(2) == v:size(2) and k:size(3) == v:size(3)) then
    raise(
      "attention: expected (batch, heads, length, size), with key heads that divide the heads; got q %s, k %s, v %s",
      shape_text(q),
      shape_text(k),
      shape_text(v)
    )
  end
  if q:dtype() ~= k:dtype() or q:dtype() ~= v:dtype() or not q:is_floating_point() then
    raise("attention: q, k and v must share a floating dtype, not %s, %s and %s", q:dtype(), k:dtype(), v:dtype())
  end
end

local function check_mask(mask, q, k)
  handle.peek("attention: the mask", mask)
  if mask:dtype() ~= "bool" and not mask:is_floating_point() then
    raise("attention: the mask must be bool or floating, not %s", mask:dtype())
  end
  local scores = { q:size(1), q:size(2), q:size(3), k:size(3) }
  for d = 1, mask:dim() do
    if d > 4 or mask:size(-d) ~= 1 and mask:size(-d) ~= scores[5 - d] then
      raise("attention: the mask %s does not fit the scores (%s)", shape_text(mask), table.concat(scores, ", "))
    end
  end
end

local function check_documents(documents, batch, length)
  local fits = documents:dim() == 2 and documents:size(1) == batch and documents:size(2) == length
  if not fits or documents:is_floating_point() then
    raise("attention: the documents must be integers of shape (%d, %d), not %s %s",
      batch, length, documents:dtype(), shape_text(documents))
  end
end

local function fused(q, k, v, options)
  if options.window then return nil, "it has no window" end
  if options.documents then return nil, "it takes no documents" end
  if options.mask then return nil, "it takes no mask" end
  if options.dropout > 0 then return nil, "it has no dropout" end
  return require("taper.cuda.attention").fused(q, k, v, { causal = options.causal, scale = options.scale })
end

local function lowered(x)
  handle.peek("attention", x)
  return x:is_floating_point() and x:to(autocast.activation_dtype(x)) or x
end

---@class taper.nn.DotProductOptions
---@field causal? boolean query i sees keys 1 to i
---@field window? integer a query sees only keys that are less than this far behind it
---@field documents? taper.Tensor ids (batch, length); a query sees only the keys of its own document
---@field mask? taper.Tensor a bool one is true where a query may look, and a floating one is added to the scores
---@field scale? number 1 / sqrt(size) by default
---@field dropout? number

local TENSOR, NUMBER = arguments.optional("tensor"), arguments.optional("number")
local DOT_PRODUCT =
  { causal = false, window = NUMBER, documents = TENSOR, mask = OPTIONAL, scale = OPTIONAL, dropout = 0 }

---softmax(q k' * scale) v over views of shape (batch, heads, length, size); k and v may have fewer heads. The options
---that hide keys all combine. A query that may look nowhere gives zeros.
---@param q taper.Tensor
---@param k taper.Tensor
---@param v taper.Tensor
---@param options? taper.nn.DotProductOptions
---@return taper.Tensor
function nn.scaled_dot_product_attention(q, k, v, options)
  options = arguments.options("attention", options, DOT_PRODUCT)
  q, k, v = lowered(q), lowered(k), lowered(v)
  check_shapes(q, k, v)
  if options.mask then check_mask(options.mask, q, k) end
  if options.documents then
    if q:size(3) ~= k:size(3) then raise("attention: documents need as many keys as queries") end
    check_documents(options.documents, q:size(1), q:size(3))
  end
  if options.window and arguments.positive("attention", "the window", options.window) >= q:size(3) then
    options.window = nil -- it hides nothing, and the fused kernel can serve
  end
  arguments.fraction("attention", "dropout", options.dropout)
  options.scale = options.scale or q:size(4) ^ -0.5
  if arguments.on_gpu(q) then
    local output, why = fused(q, k, v, options)
    if output then return output end
    core.warn("attention is composed of ordinary ops, which is slower. The fused kernel cannot serve: %s", why)
  end
  return composed.attention(q, k, v, options)
end

-- ---- Generation ----

local function new_cache(meta, length, ...)
  arguments.no_more("KVCache", "only a length, and keeps the dtype and device of the keys", ...)
  return setmetatable({ length = arguments.positive("KVCache", "the length", length), layers = {} }, meta)
end

---The keys and values of up to `length` positions, for every attention layer that it is passed to. Its shapes are fixed
---and its position is on the device, so one compiled function serves every step of generation.
---@class taper.nn.KVCache: taper.Class
---@field length integer
---@field position? taper.Tensor how many positions are filled: an int64 scalar, made on first use
---@field private layers table<taper.nn.Module, taper.Tensor[]>
---@overload fun(length: integer): taper.nn.KVCache
nn.KVCache = class("KVCache", {}, new_cache)

---The positions of the next `count` tokens.
---@param count integer
---@param device string
---@return taper.Tensor
function nn.KVCache:positions(count, device)
  guards.contents(self)
  self.position = self.position or tp.state(tp.zeros, {}, { dtype = "int64", device = device })
  return tp.arange(0, count, { device = device }) + self.position
end

---Moves past `count` tokens, once every layer has stored them.
---@param count integer
function nn.KVCache:advance(count)
  guards.contents(self)
  self.position:add_(count)
end

---Empties the cache for another text.
function nn.KVCache:reset()
  if guards.get(self, "position") then self.position:copy_(0) end
end

---Stores a layer's new keys and values (batch, heads, count, size), and returns all of them and the mask of those that
---each new query may see. Going past the length is reported as a bad index.
---@param layer taper.nn.Module
---@param ... taper.Tensor
---@return taper.Tensor keys, taper.Tensor values, taper.Tensor mask
function nn.KVCache:update(layer, ...)
  guards.contents(self)
  local stored, positions = self.layers[layer] or {}, nil
  self.layers[layer] = stored
  for i, new in ipairs({ ... }) do
    local batch, heads, count, size = unpack(new:shape())
    local like = { dtype = new:dtype(), device = new:device() }
    stored[i] = stored[i] or tp.state(tp.zeros, { batch, heads, self.length, size }, like)
    if stored[i]:size(1) ~= batch then raise("KVCache: it holds a batch of %d, not %d", stored[i]:size(1), batch) end
    if stored[i]:size(3) ~= self.length then raise("KVCache: the length cannot change once it is in use") end
    positions = self:positions(count, like.device):unsqueeze(2)
    tp.fuse(function() stored[i]:copy_(stored[i]:scatter(3, positions:expand(new:shape()), new:detach())) end)
  end
  return stored[1], stored[2], tp.arange(0, self.length, { device = stored[1]:device() }):le(positions)
end

-- ---- The layer ----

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
  local parts = self.qkv(x):split({ self.heads * size, self.kv_heads * size, self.kv_heads * size }, 3)
  local norms, positions, device = { self.q_norm, self.k_norm }, context.positions, x:device()
  if positions and not self.rotary then raise("MultiheadAttention: positions are for a layer with rotary") end
  if self.rotary then
    positions = positions or cache and cache:positions(length, device) or tp.arange(0, length, { device = device })
    positions = positions:unsqueeze(-1)
  end
  for i, part in ipairs(parts) do
    if norms[i] and self.qk_norm_span == "all" then part = norms[i](part) end
    part = part:view({ batch, length, part:size(3) / size, size })
    if norms[i] and self.qk_norm_span == "head" then part = norms[i](part) end
    parts[i] = (positions and i < 3 and self.rotary(part, positions) or part):transpose(2, 3)
  end
  return unpack(parts)
end

---The queries' places are on the device, so the window and the documents become part of the mask.
local function attend_cached(self, cache, options, q, k, v)
  if not self.causal then raise("MultiheadAttention: a cache needs causal attention") end
  local keys, values, seen = cache:update(self, k, v)
  local mask, documents, window, device = options.mask, options.documents, options.window, q:device()
  if window and window < cache.length then
    local behind = cache:positions(q:size(3), device):unsqueeze(2) - tp.arange(0, cache.length, { device = device })
    seen = seen:logical_and(behind:lt(window))
  end
  if documents then
    check_documents(documents, q:size(1), cache.length)
    local own = documents:index_select(2, cache:positions(q:size(3), device))
    seen = seen:logical_and(own:unsqueeze(3):eq(documents:unsqueeze(2)):unsqueeze(2))
  end
  if mask then
    check_mask(mask, q, keys)
    seen = tp.where(seen, mask, mask:dtype() == "bool" and seen or -math.huge)
  end
  local scale = options.scale or self.head_size ^ -0.5
  return composed.attention(q, keys, values, { mask = seen, dropout = options.dropout, scale = scale })
end

---@class taper.nn.AttentionContext
---@field mask? taper.Tensor as for nn.scaled_dot_product_attention
---@field documents? taper.Tensor ids (batch, length), or with a cache (batch, its length)
---@field positions? taper.Tensor (length) or (batch, length), for rotary
---@field cache? taper.nn.KVCache

local CONTEXT = { mask = OPTIONAL, documents = TENSOR, positions = TENSOR, cache = OPTIONAL }

---@param x taper.Tensor (batch, length, width)
---@param context? taper.nn.AttentionContext
---@return taper.Tensor
function nn.MultiheadAttention:forward(x, context)
  context = arguments.options("MultiheadAttention", context, CONTEXT)
  if handle.Tensor.dim(x) ~= 3 then
    raise("MultiheadAttention: expected (batch, length, width), got %s", shape_text(x))
  end
  local q, k, v = project(self, x, context)
  local options = { causal = self.causal, window = self.window, mask = context.mask, documents = context.documents }
  options.scale, options.dropout = self.scale, self.training and self.dropout or 0
  local attended = context.cache and attend_cached(self, context.cache, options, q, k, v)
    or nn.scaled_dot_product_attention(q, k, v, options)
  return self.out(attended:transpose(2, 3):reshape({ x:size(1), x:size(2), self.heads * self.head_size }))
end

function nn.MultiheadAttention:extra_repr()
  return ("heads = %d, kv_heads = %d%s"):format(self.heads, self.kv_heads, self.causal and ", causal" or "")
end

return nn
