-- Attention in Taper's own kernels, forward and backward. A case is named attention_WORDS_SIZE_LENGTHk, where each word
-- is a variant below, and has 16,384 tokens of width 2,048, as in peers/attention.py.
local arguments = require "taper.internal.arguments"
local timing = require "bench.timing"
local tp = require "taper"

local attention = {}

local TOKENS, WIDTH, CHECKED_HEADS = 16384, 2048, 2
local MOST_ERROR = tp.finfo("bfloat16").eps

local function rounded(operands, probabilities)
  local casts = { query = operands, key = operands, value = operands, probabilities = probabilities or operands }
  return { recipe = tp.amp.recipe({ attention = casts }) }
end

-- Each gives options of the attention, a `recipe` or `forward_only`.
local VARIANTS = {
  causal = function() return { causal = true } end,
  window = function() return { causal = true, window = 512 } end,
  softcap = function() return { causal = true, softcap = 50 } end,
  forward = function() return { forward_only = true } end,
  hif8 = function() return rounded("hif8") end,
  mxfp4 = function() return rounded("mxfp4") end,
  fp8 = function() return rounded({ format = "e4m3", scaling = "current" }, { format = "e4m3", scale = 256 }) end,
}

function VARIANTS.documents(batch, _, length)
  return { causal = true, documents = tp.arange(0, batch * length):floor_divide(600):int():view({ batch, length }) }
end

function VARIANTS.prefix(batch, _, length)
  local prefix = (tp.arange(0, batch) * 37 + length / 4):int()
  return { mask = function(at) return at.key:lt(prefix[at.batch]):logical_or(at.key:le(at.query)) end }
end

function VARIANTS.alibi(_, heads)
  local slopes = (tp.arange(1, heads + 1) * (-8 / heads)):exp2()
  return { causal = true, score = function(s, at) return s - slopes[at.head] * (at.query - at.key) end }
end

local function step_for(form, variant)
  local options, casts = arguments.merged(variant), { dtype = "bfloat16", recipe = variant.recipe }
  options.recipe, options.forward_only = nil, nil
  local function attend(q, k, v)
    return tp.amp.autocast(casts, tp.nn.sdpa_kernel, form, tp.nn.scaled_dot_product_attention, q, k, v, options)
  end
  return function(q, k, v, grad)
    if variant.forward_only then return tp.no_grad(attend, q, k, v) end
    local y = attend(q, k, v)
    return y:detach(), unpack(tp.grad(y, { q, k, v }, { grad_outputs = grad }))
  end
end

---The first heads of the first sequence, which the composed form gets through quickly.
local function sample(x) return x:narrow(1, 1, 1):narrow(2, 1, CHECKED_HEADS) end

local function check(step, oracle, inputs)
  local got, samples = { step(unpack(inputs)) }, {}
  for i, x in ipairs(inputs) do
    samples[i] = sample(x):detach():requires_grad_(x.requires_grad)
  end
  for i, wanted in ipairs({ oracle(unpack(samples)) }) do
    local error = ((sample(got[i]):float() - wanted):norm() / wanted:float():norm()):item()
    assert(error <= MOST_ERROR, ("result %d is %.2g from the composed form's, in the norm"):format(i, error))
  end
end

---Its words, and the batch, heads, length and size.
local function parse(name)
  local words, size, length = name:match("^attention_(.+)_(%d+)_(%d+)k$")
  return words, TOKENS / (1024 * length), WIDTH / size, 1024 * length, tonumber(size)
end

local function inputs_for(name)
  local inputs, _, batch, heads, length, size = {}, parse(name)
  for i = 1, 4 do
    inputs[i] = tp.randn({ batch, length, heads, size }):bfloat16():transpose(2, 3):detach():requires_grad_(i < 4)
  end
  return inputs
end

local function variant_for(words, ...)
  local variant = {}
  for word in words:gmatch("[^_]+") do
    variant = arguments.merged(variant, VARIANTS[word](...))
  end
  return variant
end

---A case's compiled step, once it has agreed with the composed form.
local function checked_step(name)
  local words, batch, heads, length = parse(name)
  local step = tp.compile(step_for("tiled", variant_for(words, batch, heads, length)))
  tp.scope(function() check(step, step_for("composed", variant_for(words, 1, heads, length)), inputs_for(name)) end)
  tp.empty_cache()
  return step
end

---Compiles and checks each of job.names, and gives the function that times them.
function attention.prepare(job)
  tp.set_default_device("cuda")
  local outcomes = {}
  for _, name in ipairs(job.names) do
    outcomes[name] = { pcall(checked_step, name) }
  end
  local function time(name)
    local _, step = assert(unpack(outcomes[name]))
    local inputs = inputs_for(name)
    return { ms = timing.median_ms(function() step(unpack(inputs)) end) }
  end
  return function() return timing.each(job.names, time) end
end

return attention
