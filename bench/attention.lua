-- Attention in Taper's own kernels, forward and backward. A case is named attention_VARIANT_SIZE_LENGTHk, and has
-- 16,384 tokens of width 2,048, as in peers/attention.py.
local testing = require "taper.testing"
local timing = require "bench.timing"
local tp = require "taper"

local attention = {}

local TOKENS, WIDTH = 16384, 2048

local VARIANTS = {
  causal = function() return { causal = true } end,
  window = function() return { causal = true, window = 512 } end,
  softcap = function() return { causal = true, softcap = 50 } end,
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

local function step_for(form, options)
  return function(q, k, v, grad)
    local y = tp.nn.sdpa_kernel(form, tp.nn.scaled_dot_product_attention, q, k, v, options)
    return y:detach(), unpack(tp.grad(y, { q, k, v }, { grad_outputs = grad }))
  end
end

local function time(name)
  local variant, size, length = name:match("^attention_(%a+)_(%d+)_(%d+)k$")
  size, length = tonumber(size), 1024 * length
  local batch, heads, inputs = TOKENS / length, WIDTH / size, {}
  for i = 1, 4 do
    inputs[i] = tp.randn({ batch, length, heads, size }):bfloat16():transpose(2, 3):detach():requires_grad_(i < 4)
  end
  local options = VARIANTS[variant](batch, heads, length)
  local step = tp.compile(step_for("tiled", options))
  local got = { step(unpack(inputs)) }
  for i, wanted in ipairs({ step_for("composed", options)(unpack(inputs)) }) do
    testing.close(got[i], wanted, { atol = 0.02 * wanted:abs():max():item() })
  end
  return { ms = timing.median_ms(function() step(unpack(inputs)) end) }
end

---Gives the function that checks each of job.names against the composed form and then times it.
function attention.prepare(job)
  tp.set_default_device("cuda")
  return function()
    local results = {}
    for _, name in ipairs(job.names) do
      local ok, result = pcall(tp.scope, time, name)
      results[name] = ok and result or { problem = tostring(result) }
    end
    return results
  end
end

return attention
