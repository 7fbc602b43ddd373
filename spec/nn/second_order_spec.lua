-- The second derivative of each function with a gradient formula of its own, against finite differences.
local composed = require "taper.nn.composed_attention"
local harness = require "spec.ops.harness"
local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

local function labels() return tp.tensor({ 2, -100, 0 }, { dtype = "int64" }) end

local function attention(...) return nn.sdpa_kernel("composed", nn.scaled_dot_product_attention, ...) end

local function in_chunks(q, k, v)
  local most = composed.most_scores
  composed.most_scores = 16
  local y = attention(q, k, v, { causal = true, softcap = 2 })
  composed.most_scores = most
  return y
end

-- Each line: a function, and the shapes of its arguments.
local CASES = {
  layer_norm = { nn.layer_norm, { 3, 5 }, { 5 }, { 5 } },
  rms_norm = { nn.rms_norm, { 3, 5 }, { 5 } },
  BatchNorm = { function(x) return nn.BatchNorm(3, { dtype = "float64" })(x) end, { 4, 3, 2 } },
  rotary = { nn.rotary, { 3, 4 } },
  cross_entropy = { function(x) return nn.cross_entropy(x, labels()) end, { 3, 5 } },
  ["cross_entropy with options"] = {
    function(x) return nn.cross_entropy(x, labels(), { label_smoothing = 0.1, softcap = 2, reduction = "none" }) end,
    { 3, 5 },
  },
  ["linear_cross_entropy with a tied weight"] = {
    function(w, b) return nn.linear_cross_entropy(w[{ { 1, 3 } }]:sin(), w, labels(), { bias = b, chunks = 2 }) end,
    { 5, 4 }, { 5 },
  },
  attention = {
    function(q, k, v) return attention(q, k, v, { causal = true, scale = 0.5, dropout = 0.2 }) end,
    { 1, 2, 3, 4 }, { 1, 1, 3, 4 }, { 1, 1, 3, 4 },
  },
  ["attention in chunks"] = { in_chunks, { 1, 2, 4, 2 }, { 1, 2, 4, 2 }, { 1, 2, 4, 2 } },
  max_pool2d = { function(x) return nn.max_pool2d(x, 2, { stride = 1, padding = 1 }) end, { 1, 2, 3, 3 } },
}

describe("the second derivative", function()
  testing.each_device(function()
    for name, case in pairs(CASES) do
      it("of " .. name, function()
        tp.seed(1)
        local inputs = {}
        for i = 2, #case do
          inputs[i - 1] = tp.randn(case[i])
        end
        assert.gradients_match(harness.recorded_gradients(case[1]), inputs, { samples = 8 })
      end)
    end

    it("of a product under a recipe is an error", function()
      local x, w = tp.randn({ 4, 8 }, { requires_grad = true }), tp.randn({ 3, 8 }, { requires_grad = true })
      local y = tp.amp.autocast({ dtype = "bfloat16", recipe = "hif8" }, tp.linear, x, w)
      local slope = tp.grad(y:sum(), x, { create_graph = true })[1]
      assert.error_matches(function() slope:square():sum():backward() end, "no second derivative through")
    end)
  end)
end)
