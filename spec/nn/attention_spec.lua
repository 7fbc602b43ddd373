local composed = require "taper.nn.composed_attention"
local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn
local attention = nn.scaled_dot_product_attention

local function plain(q, k, v, options)
  local repeats = q:size(2) / k:size(2)
  k, v = k:repeat_interleave(repeats, 2), v:repeat_interleave(repeats, 2)
  local scores = q:matmul(k:transpose(3, 4)) * (options.scale or q:size(4) ^ -0.5)
  if options.causal then scores = scores + tp.full({ q:size(3), k:size(3) }, -math.huge):triu(1) end
  local mask = options.mask
  if mask then scores = mask:dtype() == "bool" and tp.where(mask, scores, -math.huge) or scores + mask end
  return scores:softmax(-1):matmul(v)
end

local function operands(heads, key_heads, length, keys, size)
  local leaf = { requires_grad = true }
  return {
    tp.randn({ 2, heads, length, size }, leaf),
    tp.randn({ 2, key_heads, keys, size }, leaf),
    tp.randn({ 2, key_heads, keys, size }, leaf),
  }
end

local function results(fn, inputs, options)
  local y = fn(inputs[1], inputs[2], inputs[3], options)
  return { y, unpack(tp.grad(y:float():sin():sum(), inputs)) }
end

testing.each_device(function()
  describe("attention", function()
    local most_scores = composed.most_scores
    before_each(function() tp.seed(2) end)
    after_each(function() composed.most_scores = most_scores end)

    for name, limit in pairs({ whole = most_scores, ["in chunks"] = 100 }) do
      it("matches its definition, eager and compiled: " .. name, function()
        composed.most_scores = limit
        local inputs, allowed =
          operands(4, 2, 5, 6, 3), tp.rand({ 2, 1, 1, 6 }):lt(0.5):logical_or(tp.arange(0, 6):eq(0))
        for _, options in ipairs({ {}, { causal = true, mask = allowed }, { scale = 2, mask = tp.randn({ 5, 6 }) } }) do
          local expected = results(plain, inputs, options)
          for _, run in ipairs({ results, tp.compile(results) }) do
            for i, actual in ipairs(run(attention, inputs, options)) do
              assert.close(actual, expected[i], { atol = 2e-5 })
            end
          end
        end
      end)

      it("has the gradient of its own dropout mask: " .. name, function()
        composed.most_scores = limit / 5
        local options = { causal = true, dropout = 0.3 }
        assert.gradients_match(function(q, k, v) return attention(q, k, v, options) end, operands(2, 1, 3, 3, 2))
      end)
    end

    it("follows float32 in bfloat16, with grouped queries", function()
      local inputs = operands(4, 2, 32, 32, 32)
      local function lowered(...) return tp.amp.autocast({ dtype = "bfloat16" }, attention, ...) end
      local actual, expected = results(lowered, inputs, { causal = true }), results(plain, inputs, { causal = true })
      assert.equal("bfloat16", actual[1]:dtype())
      for i = 1, 4 do
        assert.close(actual[i], expected[i], { atol = 0.06, rtol = 0.02 })
      end
    end)

    it("gives zeros, and zero gradients, for a query that may look nowhere", function()
      for _, keys in ipairs({ 127, 128, 5000 }) do
        local inputs, options = operands(1, 1, 2, keys, 2), { mask = tp.tensor({ { false }, { true } }) }
        for _, run in ipairs({ results, tp.compile(results) }) do
          local y, dq, dk = unpack(run(attention, inputs, options))
          assert.same({ 0, 0, 0, 0 }, tp.cat({ y[1][1][1], dq[1][1][1] }):abs():totable())
          assert.is_true(dk:isfinite():all():item() and y[1][1][2]:ne(0):all():item())
        end
      end
    end)

    it("gives the same where there are no keys", function()
      local q, none = tp.randn({ 1, 2, 1, 2 }, { requires_grad = true }), tp.zeros({ 1, 1, 0, 2 })
      local y, lse = attention(q, none, none, { return_lse = true })
      assert.same({ 0, 0, 0, 0 }, y:flatten():totable())
      assert.same({ -math.huge, -math.huge }, lse:flatten():totable())
      assert.same({ 0, 0, 0, 0 }, tp.grad(y:sum(), q)[1]:flatten():totable())
    end)

    it("never holds the whole score matrix", function()
      composed.most_scores = 2 ^ 15
      local inputs = operands(1, 1, 512, 512, 2)
      tp.scope(results, attention, inputs, { causal = true }) -- libraries take their workspaces
      tp.reset_peak_memory()
      local before = tp.memory().live
      tp.scope(results, attention, inputs, { causal = true })
      local used = tp.memory().peak - before
      assert.is_true(used < 2 * 512 * 512 * 4, used .. " bytes")
    end)

    it("refuses shapes that do not fit", function()
      assert.error_matches(function() results(attention, operands(3, 2, 2, 2, 2)) end, "key heads that divide")
      local options = { mask = tp.zeros({ 3, 2 }) }
      assert.error_matches(
        function() results(attention, operands(1, 1, 2, 2, 2), options) end,
        "mask %(3, 2%) does not fit"
      )
      assert.error_matches(function() nn.MultiheadAttention(10, 4) end, "4 heads do not divide the width 10")
    end)
  end)
end)
