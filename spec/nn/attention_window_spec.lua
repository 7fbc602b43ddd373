local composed = require "taper.nn.composed_attention"
local testing = require "taper.testing"
local tp = require "taper"

local attention = tp.nn.scaled_dot_product_attention

local function results(inputs, options)
  local y = attention(inputs[1], inputs[2], inputs[3], options)
  return { y, unpack(tp.grad(y:sin():sum(), inputs)) }
end

testing.each_device(function()
  it("attention's window and documents equal their masks, whole and in chunks", function()
    tp.seed(1)
    local inputs, most = {}, composed.most_scores
    finally(function() composed.most_scores = most end)
    for i, heads in ipairs({ 4, 2, 2 }) do
      inputs[i] = tp.randn({ 2, heads, 11, 4 }, { requires_grad = true })
    end
    local documents, padding = tp.randint(0, 2, { 2, 11 }), tp.arange(0, 11):ne(4)
    local behind = tp.arange(0, 11):unsqueeze(2) - tp.arange(0, 11)
    local near = behind:ge(0) * behind:lt(4)
    local same = documents:unsqueeze(3):eq(documents:unsqueeze(2)):unsqueeze(2)
    for options, mask in pairs({
      [{ window = 3 }] = behind:lt(3),
      [{ documents = documents }] = same,
      [{ causal = true, window = 4, documents = documents, mask = padding }] = near * same * padding,
    }) do
      local wanted = results(inputs, { mask = mask })
      for _, scores in ipairs({ 2 * 4 * 11 * 4, most }) do
        composed.most_scores = scores
        for i, got in ipairs(results(inputs, options)) do
          assert.close(got, wanted[i])
        end
      end
    end
    assert.error_matches(function() results(inputs, { window = 0 }) end, "window must be positive")
    assert.error_matches(function() results(inputs, { documents = documents[1] }) end, "integers of shape %(2, 11%)")
  end)
end)
