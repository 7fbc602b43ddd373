-- Attention from ordinary ops, in float32: the CPU's attention, the GPU's fallback, and the fused kernel's oracle.
local activation = require "taper.nn.activation"
local autocast = require "taper.amp.autocast"
local composite = require "taper.tensor.composite"
local tp = require "taper.tensor"

local composed = {}

---The most scores that exist at once. With more, the queries go in chunks, each recomputed in backward.
composed.most_scores = 2 ^ 25

local KEEP = { keepdim = true }

-- Softmax, but a row of nothing but -inf gives zeros.
local softmax = tp.custom_op({
  forward = function(saved, scores)
    saved.weights = tp.fuse(function()
      local peak = scores:amax(-1, KEEP)
      local powers = (scores - tp.where(peak:eq(-math.huge), 0, peak)):exp()
      return powers * powers:sum(-1, KEEP):clamp_min(1):reciprocal()
    end)
    return saved.weights
  end,
  backward = function(saved, grad)
    return tp.fuse(function() return saved.weights * (grad - (grad * saved.weights):sum(-1, KEEP)) end)
  end,
})

---`chunk` has the positions of the first query and the first key.
local function weigh(scores, mask, chunk, options)
  scores = scores * options.scale
  if mask then
    scores = mask:dtype() == "bool" and tp.where(mask, scores, -math.huge) or scores + mask:to(scores:dtype())
  end
  if options.causal or options.window then
    local like = { dtype = "int32", device = scores:device() }
    local queries = tp.arange(chunk.query, chunk.query + scores:size(3), like):unsqueeze(2)
    local keys = tp.arange(chunk.key, chunk.key + scores:size(4), like)
    if options.causal then scores = tp.where(keys:le(queries), scores, -math.huge) end
    if options.window then scores = tp.where((queries - keys):lt(options.window), scores, -math.huge) end
  end
  if options.documents then
    local documents = options.documents:unsqueeze(2)
    local of_queries = documents:narrow(3, chunk.query + 1, scores:size(3)):unsqueeze(4)
    local of_keys = documents:narrow(3, chunk.key + 1, scores:size(4)):unsqueeze(3)
    scores = tp.where(of_queries:eq(of_keys), scores, -math.huge)
  end
  return activation.dropout(softmax(scores), options.dropout)
end

local function attend(q, k, v, mask, chunk, options)
  local batch, heads, length, size = unpack(q:shape())
  local groups, keys = k:size(2), k:size(3)
  local rows = heads / groups * length -- the heads that share a key head make one tall product
  local scores = q:reshape({ batch, groups, rows, size }):matmul(k:transpose(3, 4))
  local weights = tp.fuse(weigh, scores:view({ batch, heads, length, keys }), mask, chunk, options)
  return weights:reshape({ batch, groups, rows, keys }):matmul(v):view({ batch, heads, length, v:size(4) })
end

local function in_chunks(q, k, v, options)
  local length, keys, mask = q:size(3), k:size(3), options.mask
  local rows = math.max(1, math.floor(composed.most_scores / (q:size(1) * q:size(2) * keys)))
  if rows >= length then return attend(q, k, v, mask, { query = 0, key = 0 }, options) end
  rows = 2 ^ (select(2, math.frexp(rows)) - 1) -- a power of two keeps the rows of a causal chunk aligned
  mask = mask and mask:expand({ q:size(1), q:size(2), length, keys })
  local parts = {}
  for i, queries in ipairs(q:split(rows, 3)) do
    local first, count = (i - 1) * rows, queries:size(3)
    local skipped = options.window and math.max(0, math.min(first - options.window + 1, keys - 1)) or 0
    local seen = (options.causal and math.min(first + count, keys) or keys) - skipped
    local part = mask and mask:narrow(3, first + 1, count):narrow(4, skipped + 1, seen)
    local near_k, near_v = k:narrow(3, skipped + 1, seen), v:narrow(3, skipped + 1, seen)
    parts[i] = tp.scope(tp.recompute, attend, queries, near_k, near_v, part, { query = first, key = skipped }, options)
  end
  return tp.cat(parts, 3)
end

---@param q taper.Tensor (batch, heads, length, size)
---@param k taper.Tensor (batch, key heads, keys, size)
---@param v taper.Tensor (batch, key heads, keys, any size)
---@param options taper.nn.DotProductOptions with `scale` and `dropout`
---@return taper.Tensor
function composed.attention(q, k, v, options)
  return tp.scope(function()
    local keys, values = composite.widen(k):contiguous(), composite.widen(v):contiguous()
    return autocast.without(in_chunks, composite.widen(q), keys, values, options):to(q:dtype())
  end)
end

return composed
