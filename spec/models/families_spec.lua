local testing = require "taper.testing"
local tp = require "taper"

local models, nn = tp.models, tp.nn

local SIZES = { vocab = 11, context = 8, layers = 2, width = 8, heads = 2, hidden = 12, std = 0.3 }

local FAMILIES = {
  GPT = {},
  Qwen2 = { window = 3, windowed = { false, true }, kv_heads = 1 },
  Olmo2 = {},
  Gemma3 = { window = 2, windowed = { true, false }, softcap = 2 },
  Qwen3Moe = { experts = 3, sparse = { false, true } },
}

local function long(rows) return tp.tensor(rows, { dtype = "int64" }) end

testing.each_device(function()
  for name, settings in pairs(FAMILIES) do
    describe(name, function()
      local model, ids

      before_each(function()
        tp.seed(1)
        model, ids = models[name](SIZES, settings), tp.randint(0, 11, { 1, 8 })
      end)

      it("gives each packed document its own logits, also through a cache", function()
        local documents, positions = long({ { 0, 0, 0, 1, 1, 1, 1, 1 } }), long({ { 0, 1, 2, 0, 1, 2, 3, 4 } })
        local apart = tp.cat({ model(ids:narrow(2, 1, 3)), model(ids:narrow(2, 4, 5)) }, 2)
        assert.close(model(ids, { documents = documents, positions = positions }), apart, { atol = 1e-5 })
        local cache = nn.KVCache(8)
        for first = 1, 5, 4 do
          local inputs = { cache = cache, documents = documents, positions = positions:narrow(2, first, 4) }
          assert.close(tp.no_grad(model, ids:narrow(2, first, 4), inputs), apart:narrow(2, first, 4), { atol = 1e-5 })
        end
      end)

      it("gives every parameter a gradient", function()
        nn.cross_entropy(model(ids), ids:roll(-1, 2)):backward()
        for _, named in ipairs(model:named_parameters()) do
          assert(named[2].grad:abs():sum():item() > 0, named[1])
        end
      end)
    end)
  end

  it("a window hides the tokens that are further back", function()
    local model = models.Mistral(SIZES, { layers = 1, window = 3 })
    local a, b = model(long({ { 1, 2, 3, 4 } }))[1], model(long({ { 7, 2, 3, 4 } }))[1]
    assert.is_not.close(a[3], b[3])
    assert.close(a[4], b[4])
  end)
end)

it("a decoder refuses settings and inputs that it cannot use", function()
  assert.error_matches(function() models.Llama(SIZES, { active = 2 }) end, "active needs experts")
  assert.error_matches(function() models.Llama(SIZES, { window = 2, windowed = { true } }) end, "each of the 2 layers")
  local ids = long({ { 1, 2 } })
  assert.error_matches(function() models.Llama(SIZES)(ids, { positions = long({ 0 }) }) end, "the positions must be")
  assert.error_matches(function() models.Llama(SIZES)(ids, { documents = ids[1] }) end, "the documents must be")
end)
