-- Sampling from a language model, one compiled step a token.
local arguments = require "taper.internal.arguments"
local compile = require("taper.compile").compile
local core = require "taper.internal.core"
local generation_config = require "taper.models.generation_config"
local nn = require "taper.nn"
local tp = require "taper.tensor"

local raise, OPTIONAL = core.raise, arguments.OPTIONAL

---@class taper.GenerateOptions
---@field tokens? integer how many to make at most (100)
---@field temperature? number 0 takes the likeliest token (1)
---@field top_k? integer keep only this many of the likeliest
---@field top_p? number keep only the likeliest that add up to this probability
---@field min_p? number keep only those with at least this share of the likeliest one's probability
---@field repetition_penalty? number weakens the logits of the ids that the text has by this factor (1)
---@field vocab? integer keep only the ids below this, where the model has more than its tokenizer
---@field stop? integer|integer[] end at this id or at any of these, which is left out
---@field on_token? fun(id: integer, prompt?: integer) called with each id as it is made; in a batch, also with whose

local OPTIONS = {
  tokens = 100, temperature = 1, top_k = 0, top_p = 1, min_p = 0, repetition_penalty = 1, vocab = OPTIONAL,
  stop = OPTIONAL, on_token = function() end,
}

---A cache has one of four lengths between one power of two and the next, so that similar calls share their kernels.
local function cache_length(tokens)
  local step = math.max(64, 2 ^ (select(2, math.frexp(tokens)) - 3))
  return math.ceil(tokens / step) * step
end

local function check(options)
  for _, key in ipairs({ "tokens", "top_k" }) do
    if arguments.integer("generate", key, options[key]) < 0 then raise("generate: %s must not be negative", key) end
  end
  if options.temperature < 0 then raise("generate: the temperature must not be negative") end
  if options.top_p <= 0 or options.top_p > 1 then raise("generate: top_p must be in (0, 1], not %s", options.top_p) end
  arguments.fraction("generate", "min_p", options.min_p)
  arguments.positive_number("generate", "repetition_penalty", options.repetition_penalty)
  if options.vocab and arguments.integer("generate", "vocab", options.vocab) < 1 then
    raise("generate: vocab must be positive")
  end
end

---Marks `ids` in `seen` (batch, vocab), and weakens the logits of all that are marked.
local function penalize(logits, ids, seen, penalty)
  seen:scatter_(2, ids, 1)
  logits = logits:float()
  return tp.where(seen:eq(0), logits, tp.where(logits:lt(0), logits * penalty, logits / penalty))
end

local function at_least(chances, share)
  return share > 0 and chances * chances:ge(chances:amax(2, { keepdim = true }) * share) or chances
end

---Ids (batch, 1) from logits (batch, vocab).
local function sample(logits, options)
  logits = logits:narrow(2, 1, math.min(options.vocab or math.huge, logits:size(2))):float()
  if options.temperature == 0 then return logits:argmax(2, { keepdim = true }) end
  logits = logits / options.temperature
  if options.top_k == 0 and options.top_p == 1 then return at_least(logits:softmax(2), options.min_p):multinomial(1) end
  local best, ids = logits:topk(math.min(options.top_k > 0 and options.top_k or math.huge, logits:size(2)), 2)
  local chances = best:softmax(2)
  if options.top_p < 1 then chances = chances * (chances:cumsum(2) - chances):lt(options.top_p) end
  return ids:gather(2, at_least(chances, options.min_p):multinomial(1))
end

local function longest(texts)
  local most = 0
  for _, text in ipairs(texts) do
    most = math.max(most, #text)
  end
  return most
end

---The last `count` ids of each text, and how many of them are padding: a short text repeats its first id on the left.
local function endings(texts, count, device)
  local rows, padding = {}, {}
  for row, text in ipairs(texts) do
    rows[row], padding[row] = {}, { math.max(count - #text, 0) }
    for i = 1, count do
      rows[row][i] = text[math.max(#text - count + i, 1)]
    end
  end
  return tp.tensor(rows, { dtype = "int64", device = device }), tp.tensor(padding, { dtype = "int64", device = device })
end

---Hides each row's padding, and counts its positions from the end of that.
local function padded_inputs(cache, padding, count)
  local device = padding:device()
  local mask = tp.arange(0, cache.length, { device = device }):ge(padding)
  return { cache = cache, mask = mask, positions = (cache:positions(count, device) - padding):clamp_min(0) }
end

local function run(model, texts, options)
  local context, device = model.config.context, model.embed.weight:device()
  local cache = nn.KVCache(math.min(context, cache_length(longest(texts) + options.tokens)))
  local penalty = options.repetition_penalty
  local seen = penalty ~= 1 and tp.zeros({ #texts, model.config.vocab }, { dtype = "uint8", device = device })
  local function advance(ids, padding)
    local inputs = #texts > 1 and padded_inputs(cache, padding, ids:size(2)) or cache
    local logits = model:logits(model:features(ids, inputs):select(2, -1))
    return sample(seen and penalize(logits, ids, seen, penalty) or logits, options)
  end
  local step, filled, last, padding = compile(advance), 0, nil, nil
  local made, stopped, running = {}, {}, #texts
  for row = 1, #texts do
    made[row] = {}
  end
  for _ = 1, options.tokens do
    if last and filled < cache.length then
      last, filled = step(last, #texts > 1 and padding or nil), filled + 1
    else
      filled = math.min(longest(texts), last and math.ceil(context / 2) or context)
      cache:reset()
      last, padding = endings(texts, filled, device)
      last = tp.scope(advance, last, padding)
    end
    for row, id in ipairs(last:flatten():totable()) do
      table.insert(texts[row], id)
      if not stopped[row] and options.stops[id] then
        stopped[row], running = true, running - 1
      elseif not stopped[row] then
        table.insert(made[row], id)
        options.report(id, row)
      end
    end
    if running == 0 then break end
  end
  return made
end

local function checked_copy(prompt, vocab)
  if type(prompt) ~= "table" or arguments.list("generate", "the prompt", prompt) == 0 then
    raise("generate: the prompt must be a list of at least one id")
  end
  local text = {}
  for i, id in ipairs(prompt) do
    text[i] = arguments.integer("generate", "each id", id)
    if id < 0 or id >= vocab then raise("generate: id %d is not among the model's %d", id, vocab) end
  end
  return text
end

---@param model taper.models.Decoder
---@param prompt integer[]|integer[][]
---@param options? taper.GenerateOptions
---@return integer[]|integer[][]
return function(model, prompt, options)
  local batched, texts = type(prompt) == "table" and type(prompt[1]) == "table", {}
  for row = 1, batched and arguments.list("generate", "the prompts", prompt) or 1 do
    texts[row] = checked_copy(batched and prompt[row] or not batched and prompt, model.config.vocab)
  end
  local defaults = arguments.merged(OPTIONS, generation_config.options(model, longest(texts)))
  options = arguments.options("generate", options, arguments.merged(defaults, { stop = OPTIONAL }))
  check(options)
  local stop = options.stop or defaults.stop
  stop, options.stops = type(stop) == "table" and stop or { stop }, {}
  for i = 1, arguments.list("generate", "stop", stop) do
    options.stops[arguments.integer("generate", "each id of stop", stop[i])] = true
  end
  options.report = batched and options.on_token or function(id) options.on_token(id) end
  local made = run(model, texts, options)
  return batched and made or made[1]
end
