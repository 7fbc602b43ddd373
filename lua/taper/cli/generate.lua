-- taper generate: continues a text with a language model.
local command = require "taper.cli.model_options"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local tp = require "taper"

local function parse(args)
  local parser = command.parser("taper generate", "Continues a text with a language model.")
  parser:epilog("The model's generation_config.json changes the defaults in brackets.")
  parser:option("--prompt", "The text to continue; - reads standard input.", "")
  parser:option("--tokens", "How many tokens to make at most (100).", nil, command.count(0))
  parser:option("--temperature", "0 takes the likeliest token (1).", nil, tonumber)
  parser:option("--top-k", "Keep only this many of the likeliest tokens; 0 keeps all (50).", nil, command.count(0))
  parser:option("--top-p", "Keep only the likeliest tokens that add up to this probability (1).", nil, tonumber)
  parser:option("--seed", "The same seed gives the same text. By default each run differs.", nil, command.count(0))
  parser:option("--precision", "fp32, bf16, fp8, hif8, or another of those that taper train takes.", "fp32")
  return parser:parse(args)
end

---The ids of a prompt. An empty one becomes the token that starts a text.
local function prompt_ids(text, tokenizer)
  if not tokenizer then return tp.frombytes(text ~= "" and text or "\n", "uint8", nil, { device = "cpu" }):totable() end
  local ids = tokenizer:encode(text)
  return ids[1] and ids or { tokenizer.bos or tokenizer.eos }
end

local function emit(text)
  local fault = fs.attempt(io.stdout, "write", text) or fs.attempt(io.stdout, "flush")
  if fault then core.raise("cannot write to standard output: %s", fs.cause(fault)) end
end

return function(args)
  local given = parse(args)
  local precision = tp.precision.setup(given.precision)
  local text = given.prompt == "-" and io.read("*a") or given.prompt
  local model, tokenizer = command.open(given)
  local ids = prompt_ids(text, tokenizer)
  tp.seed(given.seed or math.floor(core.C.tp_clock() * 1e6))
  emit(text)
  command.within(precision, tp.models.generate, model, ids, {
    tokens = given.tokens,
    temperature = given.temperature,
    top_k = given.top_k or model.generation_config.top_k or 50,
    top_p = given.top_p,
    vocab = tokenizer and tokenizer.size or 256,
    stop = model.generation_config.eos_token_id or tokenizer and tokenizer.eos,
    on_token = function(id) emit(tokenizer and tokenizer:decode({ id }, { continuation = true }) or string.char(id)) end,
  })
  emit("\n")
  return 0
end
