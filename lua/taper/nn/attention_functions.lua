-- Attention's options as three functions of position: the mask, the score and the dropout. The composed form calls them
-- on a chunk of positions, and the tiled kernels trace them on one.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local pointwise = require "taper.tensor.pointwise"
local tp = require "taper.tensor"

local attention_functions = {}

---The positions, and a way to read a tensor that broadcasts with the scores at them.
---@class taper.nn.AttentionPlace: taper.nn.AttentionPosition
---@field read fun(x: taper.Tensor): taper.Tensor

---@class taper.nn.AttentionFunctions
---@field causal? boolean this and `window` are the band, which is known on the host; the mask leaves it out
---@field window? integer
---@field scale number
---@field mask? fun(place: taper.nn.AttentionPlace): taper.Tensor
---@field score? fun(score: taper.Tensor, place: taper.nn.AttentionPlace): taper.Tensor
---@field dropout? fun(place: taper.nn.AttentionPlace): taper.Tensor whether a weight is kept
---@field dropout_gain? number the factor of those that are
---@field rounding? taper.amp.ProbabilityRounding
---@field users {mask?: function, score?: function} the user's own functions among those

---@param visible? taper.Tensor
---@param also taper.Tensor
---@return taper.Tensor
local function both(visible, also) return visible and visible:logical_and(also) or also end

local function in_band(band, at, visible)
  if band.causal then visible = both(visible, at.key:le(at.query)) end
  if band.window then visible = both(visible, (at.query - at.key):lt(band.window)) end
  return visible
end

---Where both the band and the mask let a query look; nil if that is everywhere.
---@param functions taper.nn.AttentionFunctions
---@param place taper.nn.AttentionPlace
---@return taper.Tensor?
function attention_functions.visible(functions, place)
  return in_band(functions, place, functions.mask and functions.mask(place))
end

local function by_batch(x, place) return place.read(x:view({ -1, 1, 1, 1 })) end

---What the user's functions get: the queries' positions among the keys.
local function position_of(place, offset)
  if handle.is_tensor(offset) then offset = by_batch(offset, place) end
  local query = offset and (place.query + offset):int() or place.query
  return { batch = place.batch, head = place.head, query = query, key = place.key }
end

local function returned(name, x, fits, wanted)
  if handle.is_tensor(x) and fits(x) then return x end
  local got = handle.is_tensor(x) and "one of " .. x:dtype() or arguments.describe(x)
  return core.raise("attention: the %s function must return a %s tensor, not %s", name, wanted, got)
end

local function is_bool(x) return x:dtype() == "bool" end

local function mask_function(options)
  local mask, documents, lengths = options.mask, options.documents, options.lengths
  local moving_band = options.offset and (options.causal or options.window)
  if not (mask or documents or lengths or moving_band) then return nil end
  return function(place)
    local at = position_of(place, options.offset)
    local visible = moving_band and in_band(options, at) or nil
    if lengths then visible = both(visible, at.key:lt(by_batch(lengths, place))) end
    if documents then
      local row = documents:unsqueeze(2)
      local own = options.offset and documents[{ at.batch, at.query }] or place.read(row:unsqueeze(4))
      visible = both(visible, own:eq(place.read(row:unsqueeze(3))))
    end
    if not mask then return visible end
    local given = type(mask) == "function" and returned("mask", mask(at), is_bool, "bool") or place.read(mask)
    return both(visible, given --[[@as taper.Tensor]])
  end
end

local function score_function(options)
  local cap, bias, score = options.softcap, options.bias, options.score
  if not (cap or bias or score) then return nil end
  return function(s, place)
    local dtype = s:dtype()
    if cap then s = (s * (1 / cap)):tanh() * cap end
    if bias then s = s + place.read(bias):to(dtype) end
    if not score then return s end
    return returned("score", score(s, position_of(place, options.offset)), s.is_floating_point, "floating"):to(dtype)
  end
end

---A weight's fate depends only on one seed and its position, so every form of attention drops the same ones.
local function dropout_function(probability, q)
  local seed, heads = tp.randint(0, 2 ^ 32, {}, { device = q:device() }), q:size(2)
  return function(place)
    local row = (place.batch * heads + place.head):long() * 2 ^ 32 + place.query
    return pointwise.ops.random_unit(seed, row, place.key):ge(probability)
  end
end

---Keeps the tensors that `fn` holds: in upvalues, in tables there, and through other functions of its file.
local function keep_held(fn, seen)
  if type(fn) ~= "function" or seen[fn] then return end
  seen[fn] = true
  local info = debug.getinfo(fn, "Su")
  for i = 1, info.nups do
    local _, held = debug.getupvalue(fn, i)
    for _, value in next, type(held) == "table" and held or { held } do
      if handle.is_tensor(value) then pcall(value.keep, value) end -- one that is already freed is not in use
      if type(value) == "function" and debug.getinfo(value, "S").source == info.source then keep_held(value, seen) end
    end
  end
end

---Lets the functions be called again in backward, after the scopes that are open now have ended.
---@param functions taper.nn.AttentionFunctions
function attention_functions.keep(functions)
  local seen = {}
  for _, list in ipairs({ functions, functions.users }) do
    for _, fn in pairs(list) do
      keep_held(fn, seen)
    end
  end
end

---@param q taper.Tensor
---@param options taper.nn.DotProductOptions checked
---@return taper.nn.AttentionFunctions
function attention_functions.of(q, options)
  local functions = { scale = options.scale, mask = mask_function(options), score = score_function(options) }
  functions.users = { mask = type(options.mask) == "function" and options.mask or nil, score = options.score }
  if not options.offset then
    functions.causal, functions.window = options.causal, options.window
  end
  if options.dropout > 0 then
    functions.dropout = dropout_function(options.dropout, q)
    functions.dropout_gain = options.dropout < 1 and 1 / (1 - options.dropout) or 0
  end
  return functions
end

return attention_functions
