local composed = require "taper.nn.composed_attention"
local testing = require "taper.testing"
local tp = require "taper"

local amp, nn = tp.amp, tp.nn
local attention = nn.scaled_dot_product_attention

local function under(options, fn, ...)
  return amp.autocast({ dtype = "float32", recipe = amp.recipe(options) }, fn, ...)
end

local LENGTH, WINDOW = 300, { causal = true, window = 150 }
local SHAPE = { 1, 2, LENGTH, 32 }

local function operands()
  local leaf = { requires_grad = true }
  return { tp.randn(SHAPE, leaf), tp.randn(SHAPE, leaf), tp.randn(SHAPE, leaf) }
end

local function exponentials(q, k)
  local behind = tp.arange(0, LENGTH):unsqueeze(2) - tp.arange(0, LENGTH)
  return tp.where(behind:ge(0) * behind:lt(WINDOW.window), (q:matmul(k:transpose(3, 4)) * 32 ^ -0.5):exp(), 0)
end

---Rounds each tile of 128 keys, scaled by the power of two that the row's largest so far does not exceed.
local function rounded_weights(e, format)
  local tiles, seen = e:detach():split(128, 4), 0
  for i, tile in ipairs(tiles) do
    seen = seen + tile:size(4)
    local power = e:detach():narrow(4, 1, seen):amax(4, { keepdim = true }):clamp_min(1e-30):log2():ceil():exp2()
    tiles[i] = tp.quantize(tile / power, format) * power
  end
  return tp.cat(tiles, 4)
end

describe("a recipe's attention", function()
  local most_scores = composed.most_scores
  before_each(function() tp.seed(4) end)
  after_each(function() composed.most_scores = most_scores end)

  for _, format in ipairs({ "hif8", "mxfp4" }) do
    it("rounds what the manual says to " .. format .. ", whole and in chunks", function()
      local x, grad = operands(), tp.randn(SHAPE)
      local function rounded(y, dim) return tp.quantize(y, format, { dim = dim }) end
      local e, v = exponentials(rounded(x[1]), rounded(x[2])), rounded(x[3], 3)
      local product = e:matmul(v)
      product = product + (rounded_weights(e, format):matmul(v) - product):detach()
      local result = product / e:sum(4, { keepdim = true })
      local wanted = tp.grad(result, x, { grad_outputs = rounded(grad) })
      local all = { query = format, key = format, value = format, probabilities = format, grad = format }
      for _, scores in ipairs({ most_scores, 2 * LENGTH * 32 }) do
        composed.most_scores = scores
        local y = under({ attention = all }, attention, x[1], x[2], x[3], WINDOW)
        assert.close(y, result, { atol = 1e-5 })
        for i, got in ipairs(tp.grad(y, x, { grad_outputs = grad })) do
          assert.close(got, wanted[i], { atol = 1e-5 })
        end
      end
    end)
  end

  it("rounds one probability as it rounds them all", function()
    local p = (exponentials(unpack(operands())) / 64):detach():clamp_max(1):narrow(4, 1, 64):contiguous()
    local scaled, whole = { format = "e4m3", scale = 448 }, { format = "int8", block = 64 }
    for _, given in ipairs({ "hif8", "mxfp4", "nvfp4", scaled, whole }) do
      local site = amp.recipe({ attention = { probabilities = given } }):attention_site()
      local rounding = require("taper.amp.attention").probabilities(site, "float32")
      local runs = p:view({ -1, rounding.run })
      assert.is_true(rounding.one(runs, runs:amax(2, { keepdim = true })):view_as(p):eq(rounding.all(p)):all():item())
    end
  end)

  it("follows the layer rules, and shows the monitor each rounding", function()
    local model = nn.Sequential(nn.MultiheadAttention(32, 1), nn.MultiheadAttention(32, 1))
    local options = { attention = { key = "e4m3", probabilities = "mxfp4", grad = "e5m2" } }
    options.layers = { { "1$", false } }
    local monitor, seen = tp.precision.monitor(), {}
    monitor:watch(function() under(options, model, tp.randn({ 1, 9, 32 })):sum():backward() end)
    for _, row in ipairs(monitor:rows()) do
      seen[#seen + 1] = row.product == "attention" and row.operand .. " " .. row.format or nil
    end
    assert.same({ "key e4m3", "probabilities mxfp4", "grad e5m2" }, seen)
  end)

  it("refuses what it cannot do", function()
    for why, options in pairs({
      ["no delayed scaling"] = { attention = { key = { format = "e4m3", scaling = "delayed" } } },
      ["no scale from several rows"] = { attention = { probabilities = { format = "e4m3", scaling = "current" } } },
      ["stochastically"] = { attention = { probabilities = { format = "e4m3", rounding = "stochastic" } } },
      ["no tensor scale"] = { cache = "nvfp4" },
      ['unknown option "keys"'] = { attention = { keys = "e4m3" } },
    }) do
      assert.error_matches(function() amp.recipe(options) end, why)
    end
  end)
end)

testing.each_device(function()
  for format, bytes in pairs({ e4m3 = 32, mxfp4 = 17 }) do
    it("a recipe's cache holds keys and values as codes of " .. format, function()
      tp.seed(1)
      local layer, x, cache = nn.MultiheadAttention(32, 1, { causal = true }), tp.randn({ 2, 5, 32 }), nn.KVCache(64)
      local function continue(part)
        local y = under({ cache = format }, tp.no_grad, layer, part, { cache = cache })
        cache:advance(part:size(2))
        return y
      end
      local got = tp.cat({ continue(x:narrow(2, 1, 4)), tp.compile(continue)(x:narrow(2, 5, 1)) }, 2)
      layer.attend = function(q, k, v, options)
        return attention(q, tp.quantize(k, format), tp.quantize(v, format), options)
      end
      assert.close(got, layer(x), { atol = 1e-5 })
      local held = 0
      for _, part in pairs(cache.layers[layer][1]) do
        held = held + #part:tobytes()
      end
      assert.equal(2 * 64 * bytes, held)
    end)
  end

  it("a cache refuses rows that it would read wrongly", function()
    local function update(cache, format, heads)
      local rows = tp.randn({ 1, heads, 1, 32 })
      under({ cache = format }, cache.update, cache, "layer", rows, rows)
    end
    local layer, cache = nn.MultiheadAttention(2, 1), nn.KVCache(4)
    assert.error_matches(function() cache:advance(1) end, "before a layer has stored")
    assert.error_matches(function() layer(tp.ones({ 1, 1, 2 }), { cache = {} }) end, "must be an nn.KVCache")
    update(cache, "mxfp8", 2)
    for _, other in ipairs({ "e4m3", "mxfp4", { format = "mxfp8", block = 16 }, false }) do
      assert.error_matches(function() update(cache, other or nil, 2) end, "format cannot change")
    end
    assert.error_matches(function() update(cache, "mxfp8", 1) end, "heads and their size cannot change")
  end)
end)
