-- The time from one token of tp.models.generate to the next, with seeded weights in bfloat16.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local timing = require "bench.timing"
local tp = require "taper"

local decode = {}

local WARMUP, TOKENS, LOGIT_TOLERANCE = 20, 120, 0.25

local MODELS = {
  Llama = { vocab = 128256, layers = 16, width = 2048, heads = 32, kv_heads = 8, hidden = 8192 },
  Qwen3 = { vocab = 151936, layers = 36, width = 2560, heads = 32, kv_heads = 8, head_size = 128, hidden = 9728 },
}

local CASES = {
  decode = { model = "Llama", position = 2048 },
  decode_other = { model = "Qwen3", position = 2048 },
  decode_sampled = { model = "Llama", position = 2048, options = { temperature = 1, top_k = 50 } },
  decode_long = { model = "Llama", position = 32768 },
  decode_long_mxfp8 = { model = "Llama", position = 32768, cache = "mxfp8" },
  decode_long_mxfp4 = { model = "Llama", position = 32768, cache = "mxfp4" },
}

---Raises unless each id was among the `top_k` likeliest, by one pass over the whole text.
local function check(model, text, made, top_k)
  table.move(made, 1, #made - 1, #text + 1, text)
  local features = model:features(tp.tensor({ text }, { dtype = "int64" }), tp.nn.KVCache(#text))
  local logits = model:logits(features[1]:narrow(1, #text - #made + 1, #made)):float()
  local chosen = logits:gather(2, tp.tensor(made, { dtype = "int64" }):unsqueeze(2)):squeeze(2)
  local shortfall = (logits:topk(top_k, 2):select(2, -1) - chosen):max():item()
  assert(shortfall <= LOGIT_TOLERANCE, ("an id's logit is %g too low to have been chosen"):format(shortfall))
end

local function time(case, model)
  local text, stamps = tp.randint(0, model.config.vocab, { case.position }):totable(), {}
  local options = arguments.merged({ tokens = TOKENS, temperature = 0, top_k = 1 }, case.options)
  function options.on_token() stamps[#stamps + 1] = core.C.tp_clock() end
  check(model, text, tp.models.generate(model, text, options), options.top_k)
  return { ms = 1e3 * (stamps[TOKENS] - stamps[WARMUP]) / (TOKENS - WARMUP), bytes = 2 * model:num_parameters() }
end

local function run(name)
  local case = CASES[name]
  tp.seed(1)
  local settings = { context = case.position + 2048, tied = true, dtype = "bfloat16" }
  local model = tp.models[case.model](MODELS[case.model], settings):eval()
  local precision = { dtype = "bfloat16", recipe = case.cache and tp.amp.recipe({ cache = case.cache }) }
  return tp.amp.autocast(precision, tp.no_grad, time, case, model)
end

---Gives the function that times each of job.names, and checks the ids that it made.
function decode.prepare(job)
  tp.set_default_device(job.device)
  return function() return timing.each(job.names, run) end
end

return decode
