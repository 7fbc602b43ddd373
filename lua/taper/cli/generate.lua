-- taper generate: continues a text with a language model.
local Experiment = require "taper.lab.experiment"
local Subject = require "taper.lab.subject"
local command = require "taper.cli.model_options"
local core = require "taper.internal.core"
local flags = require "taper.lab.flags"
local fs = require "taper.io.fs"
local tp = require "taper"

local GROUPS = { Subject.OPTIONS, { "Sampling; the model's generation_config.json changes these defaults",
  { "prompt TEXT", "the text to continue; - reads standard input" },
  { "tokens N", "how many tokens to make at most (100)", flags.WHOLE },
  { "temperature X", "0 takes the likeliest token (1)", flags.AMOUNT },
  { "top-k N", "keep only this many of the likeliest tokens; 0 keeps all (50)", flags.WHOLE },
  { "top-p X", "keep only the likeliest tokens that add up to this probability (1)", flags.AMOUNT },
  { "seed S", "the same seed gives the same text; by default each run differs", flags.WHOLE },
  { "precision NAME", "fp32, bf16, fp8, hif8, or another of those that taper train takes", default = "fp32" },
} }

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

local function generate(source, given)
  local precision = tp.precision.setup(given.precision or "fp32")
  local text = given.prompt == "-" and io.read("*a") or given.prompt or ""
  local subject = Subject.open(source, given)
  local model, tokenizer = subject:decoder(), subject.tokenizer
  subject:restore_learned(precision)
  local ids, defaults = prompt_ids(text, tokenizer), model.generation_config or {}
  tp.seed(given.seed or math.floor(core.C.tp_clock() * 1e6))
  emit(text)
  tp.amp.autocast(precision.autocast or { enabled = false }, tp.models.generate, model, ids, {
    tokens = given.tokens,
    temperature = given.temperature,
    top_k = given.top_k or defaults.top_k or 50,
    top_p = given.top_p,
    vocab = tokenizer and tokenizer.size or 256,
    stop = defaults.eos_token_id or tokenizer and tokenizer.eos,
    on_token = function(id)
      emit(tokenizer and tokenizer:decode({ id }, { continuation = true }) or string.char(id))
    end,
  })
  emit("\n")
end

return function(args)
  local source, given = command.parse(args, "taper generate", "Continues a text with a language model.", GROUPS)
  given.device = flags.device(given.device)
  Experiment.within(given, generate, source, given)
  return 0
end
