local compare = require "spec.backends.cuda.tiled_attention.compare"
local tp = require "taper"

describe("tiled attention with so many keys that backward is one pass", function()
  local long = { batch = 1, heads = 2, key_heads = 1, queries = 1400, keys = 1400, constants = true }
  local function with(changes) return require("taper.internal.arguments").merged(long, changes) end
  local odd = with({ size = 72, value_size = 40, queries = 333, keys = 1500, dtype = "float16" })
  compare.on_hopper(function()
    compare.rounds(it, { [25] = long, [26] = with({ size = 128, packed = true }), [27] = odd, [28] = long })

    -- With the window, the last queries see no key, and no job comes to them.
    for _, case in ipairs({ { 64, 1500 }, { 128, 1500 }, { 128, 2900, window = 1200 } }) do
      local size, queries = case[1], case[2]
      it(("gives all of dQ whatever its memory held: heads of %d, %d queries"):format(size, queries), function()
        local function random(heads, length) return tp.randn({ 3, heads, length, size }):bfloat16() end
        local q, k, v, grad = random(8, queries):requires_grad_(), random(2, 1500), random(2, 1500), random(8, queries)
        local function gradient()
          local options = { causal = true, window = case.window }
          local y = tp.nn.sdpa_kernel("tiled", tp.nn.scaled_dot_product_attention, q, k, v, options)
          return tp.grad(y, { q }, { grad_outputs = grad })[1]
        end
        tp.deterministic(true)
        local in_two_passes = gradient()
        tp.deterministic(false)
        local compiled = tp.compile(gradient)
        for _, run in ipairs({ gradient, gradient, compiled, compiled, compiled }) do
          tp.scope(function() tp.full(q:shape(), 0 / 0) end)
          tp.scope(function() assert.close(run(), in_two_passes, { rtol = 2 ^ -6, atol = 2 ^ -8 }) end)
        end
      end)
    end
  end)
end)
