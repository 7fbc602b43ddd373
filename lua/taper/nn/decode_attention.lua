-- Attention of a few queries with no gradient, as in generation: traces the mask, the score, the range of keys and the
-- cache's format into a lambda for kernels/decode/attention.cu.
local ffi = require "ffi"
local attention_functions = require "taper.nn.attention_functions"
local attention_lambda = require "taper.nn.attention_lambda"
local autocast = require "taper.amp.autocast"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local packed_rows = require "taper.nn.packed_rows"
local tiled = require "taper.nn.tiled_attention"

local C, pointer = core.C, handle.pointer

local decode = {}

local MOST_QUERIES = 16

---Whether there are few queries, with no gradient, no dropout, and no rounding that needs a whole row's sum.
---@param q taper.Tensor
---@param functions taper.nn.AttentionFunctions
---@return boolean
function decode.suits(q, functions)
  return not (core.modes.grad or functions.rounding or functions.dropout) and q:size(3) <= MOST_QUERIES
end

---The first key that any query of the place's batch may see, and the one after the last; nil for the ends.
local function range(place, options, queries, keys)
  local function by_batch(x)
    return (handle.is_tensor(x) and place.read(x:view({ -1, 1, 1, 1 })) or x or 0) + place.batch:long() * 0
  end
  local first = options.window and by_batch(options.offset) - (options.window - 1)
  local last = options.causal and by_batch(options.offset) + queries or nil
  if options.lengths then last = last and last:minimum(by_batch(options.lengths)) or by_batch(options.lengths) end
  return first and first:clamp(0, keys):int(), last and last:clamp(0, keys):int()
end

---As tiled.attention.
---@param q taper.Tensor
---@param k taper.Tensor
---@param v taper.Tensor
---@param functions taper.nn.AttentionFunctions
---@param options taper.nn.DotProductOptions which they were made from
---@return taper.Tensor? output, taper.Tensor|string lse_or_reason
function decode.attention(q, k, v, functions, options)
  local why = tiled.obstacle(q, k, v, functions)
  if why then return nil, why end

  local streams, restore = autocast.without(packed_rows.streams, k, v)
  local lambda, reads = attention_lambda.trace(C.TP_DECODE_PARAMETERS, 4, q:device(), function(place, score, ...)
    local results = {}
    results[C.TP_DECODE_MASK] = attention_functions.visible(functions, place)
    results[C.TP_DECODE_SCORE] = functions.score and functions.score(score, place)
    results[C.TP_DECODE_FIRST], results[C.TP_DECODE_END] = range(place, options, q:size(3), k:size(3))
    results[C.TP_DECODE_RESTORE] = restore and restore(...)
    return attention_lambda.finish(C.TP_DECODE_RESULTS, results)
  end)
  local _, read_pointers = handle.pointers("attention", reads)
  local request = ffi.new("tp_decode_options", functions.scale, lambda, #reads, #streams, read_pointers)
  for i, stream in ipairs(streams) do
    local table = stream.table and pointer("attention", stream.table)
    local keys, values = pointer("attention", stream.keys), pointer("attention", stream.values)
    request.streams[i - 1] = ffi.new("tp_decode_stream", keys, values, table, stream.bits, stream.span)
  end
  core.anchor({ read_pointers, reads, streams })
  local pointers = handle.Pointers(2)
  core.attempt(C.tp_decode_attention, pointer("attention", q), request, pointers)
  local results = handle.take(2, pointers)
  return results[1], results[2]
end

return decode
