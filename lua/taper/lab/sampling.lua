-- Sampling from a language model, which may be any module that maps ids to logits.
local Decoder = require "taper.models.decoder"
local models = require "taper.models"
local nn = require "taper.nn"
local tp = require "taper.tensor"

local sampling = {}

---Gives a user's module the methods that tp.models.generate and tp.models.perplexity call. The module knows no KV
---cache, so it always runs on a whole window of fixed length; being causal, it does not see what lies beyond the ids.
local Windowed = Decoder:extend("Windowed")

function Windowed:init(model, length, vocab)
  local weight = model:parameters()[1]
  self.config, self.head = { context = length, vocab = vocab }, nn.Identity()
  self.embed = nn.Embedding(1, 1, { device = weight:device() }) -- where generate looks for the device
  self.window = nn.Buffer(tp.zeros({ 1, length }, { dtype = "int32", device = weight:device() }))
  self.run = function(ids) return model(ids) end -- not a member, so that its layers keep their paths
end

function Windowed:features(ids, inputs)
  local cache, count, device = inputs and (inputs.cache or inputs), ids:size(2), ids:device()
  local positions = cache and cache:positions(count, device) or tp.arange(0, count, { device = device })
  self.window:copy_(self.window:scatter(2, positions:unsqueeze(1), ids:int()))
  if cache then cache:advance(count) end
  return self.run(self.window):index_select(2, positions)
end

---`model` as tp.models.generate takes it.
---@param model taper.nn.Module in evaluation mode
---@param length integer the tokens that it was trained on at once
---@param vocab? integer
---@return taper.models.Decoder
function sampling.decoder(model, length, vocab)
  if model:is_a(Decoder) then return model --[[@as taper.models.Decoder]] end
  return Windowed(model, length, vocab or 256)
end

---The function for the option `sample` of tp.train.fit.
---@param options {prompt?: string, sample: integer, length: integer, vocab?: integer}
---@param tokenizer? taper.Tokenizer nil for bytes
---@return fun(model: table): string
function sampling.for_training(options, tokenizer)
  local prompt = options.prompt ~= "" and options.prompt or "\n"
  local ids = tokenizer and tokenizer:encode(prompt) or { prompt:byte(1, -1) }
  local settings = { tokens = options.sample, temperature = 0.8, top_k = 40 }
  settings.vocab = tokenizer and tokenizer.size or 256
  return function(model)
    local drawn, bytes = models.generate(sampling.decoder(model, options.length, options.vocab), ids, settings), {}
    if tokenizer then return (options.prompt or "") .. tokenizer:decode(drawn, { continuation = true }) end
    for i, id in ipairs(drawn) do
      bytes[i] = string.char(id --[[@as integer]])
    end
    return (options.prompt or "") .. table.concat(bytes)
  end
end

return sampling
