-- Attention from ordinary ops, in float32 or wider: the CPU's attention, the GPU's fallback, and the kernels' oracle.
local attention_functions = require "taper.nn.attention_functions"
local autocast = require "taper.amp.autocast"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local tp = require "taper.tensor"

local composed = {}

---The most scores that exist at once. With more, the queries go in chunks, each recomputed in backward.
composed.most_scores = 2 ^ 25

local KEEP, MONITORED_QUERIES, TILE = { keepdim = true }, 64, 128

-- Softmax and the log-sum-exp, but a row of nothing but -inf gives zeros.
local softmax = tp.custom_op({
  forward = function(saved, scores)
    local weights, lse = tp.fuse(function()
      local peak = scores:amax(-1, KEEP)
      local powers = (scores - tp.where(peak:eq(-math.huge), 0, peak)):exp()
      local total = powers:sum(-1, KEEP):clamp_min(1)
      return powers * total:reciprocal(), peak + total:log()
    end)
    saved.weights = weights
    return weights, lse
  end,
  backward = function(saved, grad, lse_grad)
    return tp.fuse(function()
      if not grad then return saved.weights * lse_grad end
      local mean = (grad * saved.weights):sum(-1, KEEP)
      return saved.weights * (grad - (lse_grad and mean - lse_grad or mean))
    end)
  end,
  materialize_grads = false,
})

---The positions of scores of this shape, whose first query and key are `first`.
---@param shape integer[]
---@param first {query: integer, key: integer}
---@param device string
---@return taper.nn.AttentionPlace
function composed.place(shape, first, device)
  local starts, place = { 0, 0, first.query, first.key }, {}
  for d, name in ipairs({ "batch", "head", "query", "key" }) do
    local lone = { 1, 1, 1, 1 }
    lone[d] = shape[d]
    place[name] = tp.arange(starts[d], starts[d] + shape[d], { dtype = "int32", device = device }):view(lone)
  end
  function place.read(x)
    for d = 1, math.min(x:dim(), 2) do
      if x:size(-d) ~= 1 then x = x:narrow(-d, starts[5 - d] + 1, shape[5 - d]) end
    end
    return x
  end
  return place
end

local function adjusted(scores, place, functions)
  local shape, visible = scores:shape(), attention_functions.visible(functions, place)
  scores = scores * functions.scale
  if functions.score then -- its slope may be NaN where the key is hidden, and must not reach q and k
    scores = functions.score(visible and tp.where(visible, scores, 0) or scores, place):expand(shape)
  end
  return visible and tp.where(visible, scores, -math.huge) or scores
end

---The weights that a recipe rounds, as a kernel has them while it walks the tiles: exp(score - level), where exp(level)
---is the least power of two that no exp(score) of the row exceeds up to the end of the tile. Also gives the levels.
local function running_weights(scores)
  local keys = scores:size(4)
  local tiles = scores:pad({ 0, -keys % TILE }, { value = -math.huge }):unflatten(4, { -1, TILE })
  local levels = (tiles:amax(5, KEEP):cummax(4) / math.log(2)):ceil() * math.log(2)
  levels = levels:expand(tiles:shape()):flatten(4, 5):narrow(4, 1, keys)
  return (scores - tp.where(levels:eq(-math.huge), 0, levels)):exp(), levels
end

local function rounded_probabilities(scores, lse, rounding)
  local weights, levels = running_weights(scores)
  return rounding.all(weights) * (levels - lse):exp()
end

---(batch, heads, length, n) times (batch, key heads, n, m). The heads that share a key head make one tall product.
local function by_groups(x, y)
  local batch, heads, length, depth = unpack(x:shape())
  local tall = x:reshape({ batch, y:size(2), heads / y:size(2) * length, depth })
  return tall:matmul(y):view({ batch, heads, length, y:size(4) })
end

---Calls `finish(scores, place)` in the kernel that changes and masks them.
local function with_scores(q, k, first, functions, finish)
  local scores = by_groups(q, k:transpose(3, 4))
  return tp.fuse(function()
    local place = composed.place(scores:shape(), first, scores:device())
    return finish(adjusted(scores, place, functions), place)
  end)
end

---What rounding the weights adds to the result has a gradient only through their sum, by which it is divided.
local function attend(q, k, v, first, functions)
  local weights, lse, errors, unit = with_scores(q, k, first, functions, function(scores, place)
    local probabilities, lse = softmax(scores)
    local kept = functions.dropout and functions.dropout(place)
    local function dropped(p) return kept and tp.where(kept, p * functions.dropout_gain, 0) or p end
    if not functions.rounding then return dropped(probabilities), lse:squeeze(4) end
    local finite = tp.where(lse:eq(-math.huge), 0, lse)
    local rounded = tp.no_grad(rounded_probabilities, scores, finite, functions.rounding)
    local error = dropped(rounded - probabilities:detach())
    return dropped(probabilities), lse:squeeze(4), error, (finite:detach() - finite):exp()
  end)
  local output = by_groups(weights, v)
  return errors and output + by_groups(errors, v:detach()) * unit or output, lse
end

---The first key that a chunk of queries may see, and how many from there on; at least one. The band decides, and the
---mask too where reading it costs no wait.
local function keys_in_sight(queries, first_query, keys, functions)
  local first = functions.window and math.max(0, math.min(first_query - functions.window + 1, keys - 1)) or 0
  local count = (functions.causal and math.min(first_query + queries:size(3), keys) or keys) - first
  if not functions.mask or queries:device() ~= "cpu" or core.C.tp_tracing() then return first, count end
  local shape = { queries:size(1), queries:size(2), queries:size(3), count }
  local place = composed.place(shape, { query = first_query, key = first }, "cpu")
  local low, high = tp.fuse(function()
    local visible = attention_functions.visible(functions, place)
    return tp.where(visible, place.key, first + count - 1):min(), tp.where(visible, place.key, first):max()
  end)
  return low:item(), math.max(high:item() - low:item() + 1, 1)
end

---Zeros and a log-sum-exp of -inf, which keep their history.
local function attend_to_no_keys(q, k, v)
  local scores = by_groups(q, k:transpose(3, 4))
  return by_groups(scores, v), scores:sum(4) - math.huge
end

local function in_chunks(q, k, v, functions)
  local length, keys = q:size(3), k:size(3)
  if keys == 0 then return attend_to_no_keys(q, k, v) end
  local rows = math.max(1, math.floor(composed.most_scores / (q:size(1) * q:size(2) * keys)))
  if rows >= length then return attend(q, k, v, { query = 0, key = 0 }, functions) end
  rows = 2 ^ (select(2, math.frexp(rows)) - 1) -- a power of two keeps the rows of a causal chunk aligned
  if core.modes.grad then attention_functions.keep(functions) end
  local outputs, lses = {}, {}
  for i, queries in ipairs(q:split(rows, 3)) do
    local query = (i - 1) * rows
    local key, count = tp.scope(keys_in_sight, queries, query, keys, functions)
    local before = functions.rounding and key % TILE or 0 -- tiles start at the first key
    key, count = key - before, count + before
    local near_k, near_v = k:narrow(3, key + 1, count), v:narrow(3, key + 1, count)
    local first = { query = query, key = key }
    outputs[i], lses[i] = tp.scope(tp.recompute, attend, queries, near_k, near_v, first, functions)
  end
  return tp.cat(outputs, 3), tp.cat(lses, 3)
end

---@param q taper.Tensor (batch, heads, length, size)
---@param k taper.Tensor (batch, key heads, keys, size)
---@param v taper.Tensor (batch, key heads, keys, any size)
---@param functions taper.nn.AttentionFunctions
---@return taper.Tensor output, taper.Tensor lse both in float32 or wider
function composed.attention(q, k, v, functions)
  local keys, values = composite.widen(k):contiguous(), composite.widen(v):contiguous()
  return autocast.without(in_chunks, composite.widen(q), keys, values, functions)
end

---The weights of the last few queries, which stand for all in the monitor.
---@param q taper.Tensor
---@param k taper.Tensor
---@param functions taper.nn.AttentionFunctions
---@return taper.Tensor
function composed.last_weights(q, k, functions)
  local count = math.min(q:size(3), MONITORED_QUERIES)
  local first = { query = q:size(3) - count, key = 0 }
  local last = composite.widen(q:narrow(3, first.query + 1, count))
  return (autocast.without(with_scores, last, composite.widen(k), first, functions, running_weights))
end

return composed
