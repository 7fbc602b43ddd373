-- The tiled kernel for a few queries and many keys, as in generation.
--
-- The query heads of a group become rows of one head, so that its keys are read once. The keys are then split among
-- further heads, so that every multiprocessor has work, and the parts are merged by their log-sum-exps.
local arguments = require "taper.internal.arguments"
local attention_functions = require "taper.nn.attention_functions"
local core = require "taper.internal.core"
local tiled = require "taper.nn.tiled_attention"
local tp = require "taper.tensor"

local decode = {}

local TILE, MULTIPROCESSORS = 128, 132
local KEEP = { keepdim = true }

---Whether a group's queries fill at most one tile, with no gradient, and no rounding that needs a whole row's sum.
---@param q taper.Tensor
---@param k taper.Tensor
---@param functions taper.nn.AttentionFunctions
---@return boolean
function decode.suits(q, k, functions)
  return not core.modes.grad and not functions.rounding and q:size(2) / k:size(2) * q:size(3) <= TILE
end

---The fewest equal parts that finish soonest. A head's keys must run on into the next head's.
local function count_parts(k, v)
  local heads, keys = k:size(1) * k:size(2), k:size(3)
  for _, x in ipairs({ k, v }) do
    if x:size(2) > 1 and x:stride(2) ~= keys * x:stride(3) then return 1 end
  end
  local best = 1
  for parts = 2, MULTIPROCESSORS / heads do
    if keys % parts == 0 and math.ceil(keys / parts / TILE) < math.ceil(keys / best / TILE) then best = parts end
  end
  return best
end

---The functions for the rearranged problem, whose mask includes the band.
local function rearranged(functions, group, length, parts, part_length)
  local function original(place)
    local head = place.head:floor_divide(parts) * group + place.query:floor_divide(length)
    return tiled.place(place.batch, head, place.query % length, place.head % parts * part_length + place.key)
  end
  local moved = arguments.pass_on(functions, "scale", "dropout_gain")
  local mask, score, dropout = functions.mask, functions.score, functions.dropout
  if mask or functions.causal or functions.window then
    function moved.mask(place) return attention_functions.visible(functions, original(place)) end
  end
  moved.score = score and function(s, place) return score(s, original(place)) end
  moved.dropout = dropout and function(place) return dropout(original(place)) end
  return moved
end

---Both have the parts along their last dimension, so that this is one kernel.
local function merged(outputs, lses)
  lses = lses:expand(outputs:shape()):contiguous()
  local peak = lses:amax(-1, KEEP)
  local weights = (lses - tp.where(peak:eq(-math.huge), 0, peak)):exp()
  local total = weights:sum(-1, KEEP):clamp_min(1)
  return ((outputs * weights):sum(-1, KEEP) / total):to(outputs:dtype()), peak + total:log()
end

---As tiled.attention.
---@param q taper.Tensor
---@param k taper.Tensor
---@param v taper.Tensor
---@param functions taper.nn.AttentionFunctions
---@return taper.Tensor? output, taper.Tensor|string lse_or_reason
function decode.attention(q, k, v, functions)
  local why = tiled.obstacle(q, k, v, functions)
  if why then return nil, why end
  local batch, heads, length, size = unpack(q:shape())
  local groups, parts, width = k:size(2), count_parts(k, v), v:size(4)
  local rows, part_length = heads / groups * length, k:size(3) / parts
  local function split(x) return x:view({ batch, groups * parts, part_length, x:size(4) }) end
  local queries = q:reshape({ batch, groups, 1, rows, size }):expand({ -1, -1, parts, -1, -1 }):flatten(2, 3)
  local output, lse =
    tiled.attention(queries, split(k), split(v), rearranged(functions, heads / groups, length, parts, part_length))
  if not output then return nil, lse end
  ---@cast lse taper.Tensor
  if parts > 1 then
    local outputs = output:view({ batch, groups, parts, rows, width }):movedim(3, -1)
    local lses = lse:view({ batch, groups, parts, rows, 1 }):movedim(3, -1)
    output, lse = tp.fuse(merged, outputs, lses)
    lse = lse:select(4, 1)
  end
  return output:reshape({ batch, heads, length, width }), lse:reshape({ batch, heads, length })
end

return decode
