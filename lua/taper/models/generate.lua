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

-- The tokens that a chunk of the prompts has, over the whole batch, and the fewest that it takes from each.
local GPU_CHUNK, CPU_CHUNK, SHORTEST_CHUNK = 1024, 64, 32

---A cache has whole tiles of keys, and too many for the block schedule, so that all lengths share their kernels. A GPU
---compiles composed attention for its length, so there are only four between one power of two and the next.
local function cache_length(tokens)
  local step = math.max(128, 2 ^ (select(2, math.frexp(tokens)) - 3))
  return math.max(384, math.ceil(tokens / step) * step)
end

local function check(options)
  for _, key in ipairs({ "tokens", "top_k" }) do
    if arguments.integer("generate", key, options[key]) < 0 then raise("generate: %s must not be negative", key) end
  end
  local temperature, top_p = options.temperature, options.top_p
  if temperature ~= temperature then raise("generate: the temperature is NaN") end
  if temperature < 0 then raise("generate: the temperature must not be negative") end
  if not (top_p > 0 and top_p <= 1) then raise("generate: top_p must be in (0, 1], not %s", top_p) end
  arguments.fraction("generate", "min_p", options.min_p)
  arguments.positive_number("generate", "repetition_penalty", options.repetition_penalty)
  if options.vocab and arguments.integer("generate", "vocab", options.vocab) < 1 then
    raise("generate: vocab must be positive")
  end
end

---Weakens the logits of the ids that `seen` marks.
local function penalize(logits, seen, penalty)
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

---Generation's state: one text for each row of a batch, and the cache that holds their last `filled` ids. A shorter
---text has padding on the left.
---@class taper.models.Generation
---@field model taper.models.Decoder
---@field texts integer[][]
---@field options table
---@field device string
---@field cache taper.nn.KVCache
---@field chunk integer the positions that each pass over the prompts takes
---@field filled integer
---@field padding? taper.Tensor (batch), in a batch of several
---@field seen? taper.Tensor (batch, vocab), with a repetition penalty

---@return taper.models.Generation
local function begin(model, texts, options)
  local context, weight = model.config.context, model.embed.weight
  local self = { model = model, texts = texts, options = options, device = weight:device(), filled = 0 }
  local share = (arguments.on_gpu(weight) and GPU_CHUNK or CPU_CHUNK) / 2 ^ select(2, math.frexp(#texts - 1))
  self.chunk = math.min(context, math.max(share, SHORTEST_CHUNK))
  self.cache = nn.KVCache(math.min(context, cache_length(math.max(self.chunk, longest(texts) + options.tokens))))
  self.padding = #texts > 1 and tp.zeros({ #texts }, { dtype = "int64", device = self.device }) or nil
  if options.repetition_penalty ~= 1 then
    self.seen = tp.zeros({ #texts, model.config.vocab }, { dtype = "uint8", device = self.device })
  end
  return self
end

---The features of ids that continue the cache. It hides each row's padding, and counts positions from the end of that.
local function features(self, ids)
  local cache, padding = self.cache, self.padding
  if self.seen then self.seen:scatter_(2, ids, 1) end
  if not padding then return self.model:features(ids, cache) end
  return self.model:features(ids, {
    cache = cache,
    mask = function(at) return at.key:ge(padding[at.batch]) end,
    positions = (cache:positions(ids:size(2), self.device) - padding:unsqueeze(2)):clamp_min(0),
  })
end

local function choose(self, last_features)
  local logits, options = self.model:logits(last_features), self.options
  return sample(self.seen and penalize(logits, self.seen, options.repetition_penalty) or logits, options)
end

---The ids of the chunk that starts after `start` positions. Padding, on either side, repeats the nearest id.
local function chunk_at(self, start)
  local rows = {}
  for row, text in ipairs(self.texts) do
    rows[row] = {}
    for i = 1, self.chunk do
      rows[row][i] = text[math.min(math.max(#text - self.filled + start + i, 1), #text)]
    end
  end
  return tp.tensor(rows, { dtype = "int64", device = self.device })
end

---Fills the cache with the last `count` positions of the texts, and gives the next ids. Every chunk has the same shape,
---so that no length needs kernels of its own: the last one overlaps the one before, or if it is alone, is padded.
local function prefill(self, count)
  local cache, chunk, padding = self.cache, self.chunk, {}
  for row, text in ipairs(self.texts) do
    padding[row] = math.max(count - #text, 0)
  end
  if self.padding then self.padding:copy_(tp.tensor(padding, { dtype = "int64", device = self.device })) end
  self.filled = count
  cache:reset()
  local start, last_start = 0, math.max(count - chunk, 0)
  while start < last_start do
    tp.scope(function() features(self, chunk_at(self, start)) end)
    local step = math.min(chunk, last_start - start)
    cache:advance(step - chunk)
    start = start + step
  end
  local all = features(self, chunk_at(self, start))
  cache:advance(count - start - chunk)
  return choose(self, all:select(2, count - start))
end

local function run(model, texts, options)
  local self, context = begin(model, texts, options), model.config.context
  local compiled = compile(function(ids) return choose(self, features(self, ids):select(2, 1)) end)
  local function step(ids)
    if self.filled == self.cache.length then return nil end
    self.filled = self.filled + 1
    return compiled(ids)
  end
  -- The device need not wait for the host to see an id: one text's next step is launched before that.
  local runs_ahead = #texts == 1 and arguments.on_gpu(model.embed.weight)
  local made, stopped, running, last = {}, {}, #texts, nil
  for row = 1, #texts do
    made[row] = {}
  end
  for token = 1, options.tokens do
    last = last or tp.scope(prefill, self, math.min(longest(texts), token > 1 and math.ceil(context / 2) or context))
    local goes_on = token < options.tokens
    local pending = runs_ahead and token > 1 and last:item_async()
    local following = pending and goes_on and step(last)
    for row, id in ipairs(pending and { pending:get() } or last:flatten():totable()) do
      table.insert(texts[row], id)
      if not stopped[row] and options.stops[id] then
        stopped[row], running = true, running - 1
      elseif not stopped[row] then
        table.insert(made[row], id)
        options.report(id, row)
      end
    end
    if running == 0 then break end
    last = following or goes_on and step(last)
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
