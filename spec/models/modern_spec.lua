local tp = require "taper"

local nn = tp.nn

describe("the modern decoder", function()
  it("is its formula", function()
    local model = tp.models.Modern({ vocab = 11, context = 5, layers = 1, width = 8, heads = 2, std = 2, softcap = 3 })
    local ids, block = tp.randint(0, 11, { 2, 5 }), model.blocks[1]
    local x = model.embed.weight[ids]
    local parts = tp.linear(nn.rms_norm(x), block.attention.qkv.weight):chunk(3, 3)
    for i, part in ipairs(parts) do
      part = part:reshape({ 2, 5, 2, 4 })
      parts[i] = (i < 3 and nn.rotary(nn.rms_norm(part), tp.arange(0, 5):unsqueeze(2)) or part):transpose(2, 3)
    end
    local attended = nn.scaled_dot_product_attention(parts[1], parts[2], parts[3], { causal = true })
    x = x + tp.linear(attended:transpose(2, 3):reshape(x:shape()), block.attention.out.weight)
    x = x + tp.linear(tp.linear(nn.rms_norm(x), block.mlp.up.weight):relu():square(), block.mlp.down.weight)
    local expected = 3 * (tp.linear(nn.rms_norm(x), model.head.weight) / 3):tanh()
    assert.is_true((model(ids) - expected):abs():max():item() < 1e-4)
    assert.equal(6, #model:parameters())
  end)
end)
