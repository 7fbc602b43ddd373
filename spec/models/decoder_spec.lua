local GPT = require "taper.models.gpt"
local Llama = require "taper.models.llama"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

local function toy(Model, overrides)
  tp.seed(1)
  local config = { vocab = 11, context = 8, layers = 2, width = 8, heads = 2, hidden = 12, std = 0.3 }
  config.kv_heads = Model == Llama and 1 or nil
  return Model(config, overrides), tp.randint(0, 11, { 2, 8 })
end

local function trainer(model, opt)
  return function(ids)
    local loss = nn.cross_entropy(model(ids), ids:roll(-1, 2))
    loss:backward()
    opt:step()
    opt:zero_grad()
    return loss
  end
end

describe("a decoder's config", function()
  local warnings = require("spec.lab.samples").eagerly(before_each, after_each)

  it("warns of a change that comes too late for the layers", function()
    local model, ids = toy(Llama, { rope_scaling = { rope_type = "linear", factor = 2 } })
    model.config.context = 16
    model:clone()(ids)
    assert.equal("", warnings.text)
    model.config.window = 2
    model(ids)
    assert.matches("Llama: a change of config.window does not reach the layers", warnings.text)
  end)
end)

describe("GPT", function()
  it("has the published model's 124,439,808 parameters", function()
    assert.equal(
      124439808,
      tp.scope(function() return nn.init.skip(GPT, "gpt2", { vocab = 50257 }):num_parameters() end)
    )
  end)

  it("refuses unknown presets and settings, and a text that is too long", function()
    assert.error_matches(function() GPT("huge") end, 'unknown preset "huge" %(known: gpt2, small, tiny%)')
    assert.error_matches(function() GPT("tiny", { depth = 2 }) end, 'unknown option "depth"')
    assert.error_matches(function() toy(GPT)(tp.zeros({ 1, 9 }):long()) end, "9 tokens do not fit the context of 8")
  end)
end)

testing.each_device(function()
  for _, Model in ipairs({ GPT, Llama }) do
    for mode, wrap in pairs({ eager = function(fn) return fn end, compiled = tp.compile }) do
      describe(Model.class_name .. ", " .. mode, function()
        it("gives the same logits through a cache, and reports going past its end", function()
          local model, ids = toy(Model)
          local cache, expected = nn.KVCache(8), model(ids)
          local continue = wrap(function(tokens) return tp.no_grad(model, tokens, cache) end)
          for _ = 1, 2 do
            cache:reset()
            for _, part in ipairs({ { 1, 5 }, { 6, 6 }, { 7, 7 }, { 8, 8 } }) do
              assert.close(continue(ids[{ {}, part }]:clone()), expected[{ {}, part }], { atol = 1e-5 })
            end
          end
          assert.equal(2, mode == "compiled" and continue.traces or 2)
          assert.error_matches(function() continue(ids[{ {}, { 1, 1 } }]:clone()):totable() end, "index 8")
        end)

        it("hides the tokens that a mask marks, with a cache too", function()
          local model, ids = toy(Model)
          local mask, other = tp.arange(0, 8):ge(2):long():expand({ 2, 8 }), ids:clone()
          other[{ {}, { 1, 2 } }] = (ids[{ {}, { 1, 2 } }] + 1) % 11
          local run = wrap(function(...) return tp.no_grad(model, ...)[{ {}, { 3, 8 } }] end)
          assert.is_not.close(run(other), run(ids))
          assert.close(run(other, { mask = mask }), run(ids, { mask = mask }))
          assert.close(run(other, { mask = mask, cache = nn.KVCache(8) }), run(ids, { mask = mask }), { atol = 1e-5 })
          assert.error_matches(function() run(ids, nil, mask) end, "{mask =, cache =}")
          assert.error_matches(function() run(ids, mask) end, "such as {mask = padding}")
          assert.error_matches(function() run(ids, { mask = mask:float() }) end, "must be bool or integer")
        end)

        if Model ~= GPT then return end

        it("passes attention's options to every layer, and gradients to what they read", function()
          local model, ids = toy(Model, { recompute = true })
          local heads = model.config.heads
          local slopes, bias, sinks = tp.rand({ heads }), tp.randn({ heads, 8, 8 }), tp.randn({ heads })
          local leaves = { slopes:requires_grad_(), bias:requires_grad_(), sinks:requires_grad_() }
          local options = { causal = false, window = 5, softcap = 3, scale = 0.7, bias = bias, sinks = sinks }
          options.lengths = tp.tensor({ 8, 6 }):long()
          function options.mask(at) return at.key:le(at.query + 2) end
          function options.score(s, at) return s - slopes[at.head] * (at.query - at.key):abs() end
          local function results(inputs)
            local logits = model(ids, inputs)
            return { logits:detach(), unpack(tp.grad(logits:square():sum(), leaves)) }
          end
          local got = wrap(results)(options)
          for _, block in ipairs(model.blocks) do
            function block.attention.attend(q, k, v) return nn.scaled_dot_product_attention(q, k, v, options) end
          end
          for i, expected in ipairs(results()) do
            assert.close(got[i], expected, { atol = 1e-5 })
          end
        end)

        it("takes a mask of the scores' shape, and refuses to drop a second result", function()
          local model, ids = toy(Model)
          local run, band = wrap(function(inputs) return model(ids, inputs) end), tp.ones({ 8, 8 }):triu(-2):bool()
          assert.close(run({ mask = band:view({ 1, 1, 8, 8 }) }), run({ window = 3 }))
          assert.is_not.close(run({ window = 3 }), run())
          assert.error_matches(function() run({ return_lse = true }) end, 'unknown option "return_lse"')
          assert.error_matches(function() model.blocks[1](model.embed(ids), { return_lse = true }) end, "no return_lse")
        end)

        it("trains to the same bits with recompute, dropout included", function()
          local was = tp.deterministic()
          finally(function() tp.deterministic(was) end)
          tp.deterministic(true)
          local function trained(recompute)
            local model, ids = toy(Model, { layers = 1, dropout = 0.2, attention_dropout = 0.2, recompute = recompute })
            local step = wrap(trainer(model, tp.optim.SGD(model:parameters(), { lr = 0.1 })), { exact = true })
            local dict = model:state_dict()
            dict.losses = tp.stack({ step(ids), step(ids) })
            return dict
          end
          local recomputed = trained(true)
          for name, expected in pairs(trained(false)) do
            assert.identical(recomputed[name], expected)
          end
        end)
      end)
    end
  end

  it("a head stays tied through a file, and is updated once a step", function()
    local path = support.folder() .. "/model.safetensors"
    local source, ids = toy(GPT, { layers = 1 })
    assert.is_nil(source:state_dict()["head.weight"])
    tp.save(path, source:state_dict())
    local model = nn.init.skip(GPT, source.config)
    model:load_state_dict(tp.load(path))
    assert.is_true(rawequal(model.head.weight, model.embed.weight))
    local grad = tp.grad(nn.cross_entropy(source(ids), ids:roll(-1, 2)), source.embed.weight)[1]
    tp.compile(trainer(model, tp.optim.SGD({ model.head.weight, model.embed.weight }, { lr = 1 })))(ids)
    assert.close(model.head.weight, source.embed.weight - grad)
  end)

  it("a training step leaves no memory behind", function()
    local model, ids = toy(GPT, { layers = 1 })
    local step = trainer(model, tp.optim.AdamW(model:parameters()))
    assert.leaks_nothing(function() step(ids) end)
  end)
end)
