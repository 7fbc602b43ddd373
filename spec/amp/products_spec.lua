local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local amp, nn, quantize = tp.amp, tp.nn, tp.quantize

local SIGNS = { 1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1 }
local SUMS = { rtol = 1e-4, atol = 1e-4 } -- their order is free

local function eager(fn) return fn end
local function under(recipe, fn, ...) return amp.autocast({ dtype = "float32", recipe = recipe }, fn, ...) end

local function operands()
  tp.seed(1)
  return tp.randn({ 40, 64 }), tp.randn({ 48, 64 }), tp.randn({ 40, 48 })
end

-- The three products under a recipe.
local function products(options, wrap, x, w, grad)
  local recipe = amp.recipe(options)
  return wrap(function(a, b)
    local y = under(recipe, tp.linear, a, b)
    return y:detach(), unpack(tp.grad((y * grad):sum(), { a, b }))
  end)(x:clone():requires_grad_(), w:clone():requires_grad_())
end

-- Checks them against pairs of rounded matrices, each with its sum along its rows.
local function check(options, wrap, rounded)
  local x, w, grad = operands()
  local results, pairs_of = { products(options, wrap, x, w, grad) }, rounded(x, w, grad)
  for i, pair in ipairs(pairs_of) do
    assert.close(results[i], pair[1]:double():matmul(pair[2]:double():t()), SUMS)
  end
end

-- What a script prints after this prelude.
local function output_of(source)
  local prelude = 'local tp = require "taper"\nlocal amp, nn = tp.amp, tp.nn\n'
  local output, status = support.taper(support.file("script.lua", prelude .. source))
  assert.equal(0, status, output)
  return output
end

-- The format of each cast in a step, by "LAYER PRODUCT OPERAND".
local function casts(recipe, model, x)
  local monitor, found = tp.precision.monitor(), {}
  monitor:watch(function() under(amp.recipe(recipe), model, x:clone():requires_grad_()):sum():backward() end)
  for _, row in ipairs(monitor:rows()) do
    for _, product in ipairs(row.products) do
      found[("%s %s %s"):format(row.layer, product, row.operand)] = row
    end
  end
  return found
end

testing.each_device(function()
  for how, wrap in pairs({ eager = eager, compiled = tp.compile }) do
    it("gives each product its own formats, rounding and transform, or leaves it out: " .. how, function()
      local options = {
        input = "nvfp4",
        weight = { format = "nvfp4", block = { 16, 16 } },
        grad = "mxfp4",
        products = {
          input_grad = false,
          weight_grad = { hadamard = 16, grad = { format = "mxfp8", rounding = "zero" } },
        },
      }
      check(options, wrap, function(x, w, grad)
        local function turned(t) return tp.hadamard(t:t(), { signs = SIGNS }) end
        return {
          { quantize(x, "nvfp4"), quantize(w, "nvfp4", { block = { 16, 16 } }) },
          { grad, w:t() },
          { quantize(turned(grad), "mxfp8", { rounding = "zero" }), quantize(turned(x), "nvfp4") },
        }
      end)
    end)
  end

  for word, cast in pairs({
    ["mxfp8-rceil"] = { "mxfp8", { scale_rule = "power_of_two" } },
    int8 = { "int8", { block = "row" } },
  }) do
    it(word .. " rounds each operand along each sum, also when it saves codes", function()
      local function q(t) return quantize(t, unpack(cast)) end
      for _, save_codes in ipairs({ false, true }) do
        check({ base = word, save_codes = save_codes }, tp.compile, function(x, w, grad)
          return { { q(x), q(w) }, { q(grad), q(w:t()) }, { q(grad:t()), q(x:t()) } }
        end)
      end
    end)
  end

  for _, word in ipairs({ "nvfp4", "mxfp4-hadamard", "hif4" }) do
    it(word .. " has 4 bits' error in each product, and draws only for gradients", function()
      local x, w, grad = operands()
      local first, second = { products(word, eager, x, w, grad) }, { products(word, eager, x, w, grad) }
      for i, exact in ipairs({ x:matmul(w:t()), grad:matmul(w), grad:t():matmul(x) }) do
        local relative = ((first[i] - exact):square():sum() / exact:square():sum()):sqrt():item()
        assert.is_true(relative > 0.05 and relative < 0.3, relative)
        assert.equal(i == 1 or word == "hif4", tp.equal(first[i], second[i]))
      end
    end)
  end

  it("takes a batch of no rows with one scale a row", function()
    local _, _, grad = products("int8", eager, tp.zeros({ 0, 4 }), tp.ones({ 2, 4 }), tp.zeros({ 0, 2 }))
    assert.identical(grad, tp.zeros({ 2, 4 }))
  end)

  it("rounds a weight once for both its products if told to", function()
    check({ weight = { format = "nf4", reuse = true } }, tp.compile, function(x, w, grad)
      return { { x, quantize(w, "nf4") }, { grad, quantize(w, "nf4"):t() }, { grad:t(), x:t() } }
    end)
  end)

  it("calls an operand's function for each product, and tells it the summed dimension", function()
    local function by_site(t, site) return quantize(t, "mxfp4", { dim = site.dim }) end
    local function q(t) return quantize(t, "mxfp4") end
    check({ input = by_site, weight = by_site, grad = by_site }, tp.compile, function(x, w, grad)
      return { { q(x), q(w) }, { q(grad), q(w:t()) }, { q(grad:t()), q(x:t()) } }
    end)
  end)

  it("covers batched products if told to", function()
    tp.seed(1)
    local x, stack = tp.randn({ 2, 8, 32 }):requires_grad_(), nn.Parameter(tp.randn({ 2, 32, 32 }))
    local y, grad = under(amp.recipe({ base = "mxfp4", batched = true }), tp.matmul, x, stack), tp.randn({ 2, 8, 32 })
    local function q(t, dim) return quantize(t:detach(), "mxfp4", { dim = dim }) end
    y:backward(grad)
    assert.close(y, q(x, 3):matmul(q(stack, 2)), SUMS)
    assert.close(x.grad, q(grad, 3):matmul(q(stack, 3):transpose(2, 3)), SUMS)
    assert.close(stack.grad, q(x, 2):transpose(2, 3):matmul(q(grad, 2)), SUMS)
  end)

  describe("the monitor", function()
    it("reports each product's own cast", function()
      local layer, grad = nn.Sequential(nn.Linear(32, 32)), tp.full({ 32, 32 }, 2 ^ -10)
      grad[1]:fill_(1) -- along the tokens, one large row flushes the other 31
      local found = casts("mxfp4", function(x) return layer(x) * grad end, tp.ones({ 32, 32 }))
      assert.same({ 0, 31 / 32 }, { found["1 input_grad grad"].flushed, found["1 weight_grad grad"].flushed })
    end)

    it("counts what a format with uneven ends clips, and sees functions", function()
      local x = tp.tensor({ { -8, 8, 1, 2 } })
      local uneven = { format = tp.format({ values = { -8, 0, 1, 2, 7 } }), scaling = "current" }
      local recipe = { input = uneven, weight = function(w) return w * 0 end }
      local found = casts(recipe, nn.Sequential(nn.Linear(4, 4)), x)
      assert.equal(0.25, found["1 forward input"].clipped)
      for _, product in ipairs({ "forward", "input_grad" }) do
        local row = found["1 " .. product .. " weight"]
        assert.same({ "function", 1 }, { row.format, row.flushed })
      end
    end)
  end)
end)

describe("a recipe's layers", function()
  local function weights_of(layers, model, x)
    local formats = {}
    for name, row in pairs(casts({ weight = "e4m3", layers = layers }, model, x)) do
      formats[name:match("^(.*) forward weight$") or false] = row.format
    end
    formats[false] = nil
    return formats
  end

  it("are counted from either end", function()
    local model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    local rules = { { "", false, last = 0.5 }, { "", { weight = "e5m2" }, first = 1 } }
    local formats = weights_of(rules, model, tp.ones({ 4 }))
    assert.same({ ["1"] = "e5m2", ["2"] = "e4m3", ["3"] = "float32", ["4"] = "float32" }, formats)
  end)

  it("name the parts of fused weights", function()
    local block = nn.Sequential(nn.TransformerLayer(8, 2, { activation = "swiglu" }))
    local rules = { { "qkv", false, part = "value" }, { "", { weight = "e5m2" }, part = "gate" } }
    local formats = weights_of(rules, block, tp.ones({ 1, 2, 8 }))
    assert.same({ "e4m3", "float32" }, { formats["1.attention.qkv:key"], formats["1.attention.qkv:value"] })
    assert.same({ "e5m2", "e4m3" }, { formats["1.mlp.up:gate"], formats["1.mlp.up:up"] })
  end)

  it("give one warning for a pattern that matches nothing, and one for a stacked weight", function()
    local output = output_of([[
      local model, stack = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Parameter(tp.ones({ 3, 2, 2 }))
      local recipe = amp.recipe({ base = "hif8", layers = { { "mlp", false } } })
      for _ = 1, 2 do
        amp.autocast({ recipe = recipe }, function() return model(tp.ones({ 3, 1, 2 })):matmul(stack) end)
      end
    ]])
    assert.matches('the pattern "mlp" matches no layer. The paths are: 1, 2\n', output)
    assert.matches("stacked weight %(3, 2, 2%).*batched = true", output)
    assert.equal(2, select(2, output:gsub("warning", "")))
  end)

  it("warn of a view of a stacked weight on either side, and of an end that no list has", function()
    local output = output_of([[
      local function under(options, fn, ...) amp.autocast({ recipe = amp.recipe(options) }, fn, ...) end
      local function stack(size) return nn.Parameter(tp.ones({ size, 2, 2 })) end
      under("hif8", tp.matmul, tp.ones({ 3, 1, 2 }), stack(3):transpose(2, 3))
      under("hif8", tp.matmul, stack(4):transpose(2, 3), tp.ones({ 4, 2, 1 }))
      under("hif8", tp.einsum, "bik,bjk->bij", tp.ones({ 5, 1, 2 }), stack(5))
      under("hif8", tp.matmul, tp.ones({ 6, 2, 2 }, { requires_grad = true }), tp.ones({ 6, 2, 2 }))
      under({ base = "hif8", layers = { { "", false, last = 1 } } }, nn.Linear(2, 2), tp.ones({ 2 }))
    ]])
    assert.matches("%(3, 2, 2%).*%(4, 2, 2%).*%(5, 2, 2%).*matches no layer at that end of a list", output)
    assert.equal(4, select(2, output:gsub("warning", "")))
  end)
end)

it("a recipe refuses products that make no sense", function()
  local function refuses(message, options)
    local x = tp.ones({ 2, 2 })
    assert.error_matches(function() under(amp.recipe(options), tp.linear, x, x) end, message)
  end
  refuses('unknown option "backward"', { base = "mxfp4", products = { backward = false } })
  refuses('unknown option "grad"', { base = "mxfp4", products = { forward = { grad = "e4m3" } } })
  refuses("its blocks have 64 elements", { base = "hif4", block = 32 })
  refuses("power of two", { base = "mxfp4", products = { forward = { hadamard = 12 } } })
  refuses("rounded once", { weight = { format = "nf4", reuse = true }, products = { input_grad = { hadamard = 16 } } })
  refuses("must return a tensor of shape", { weight = function(w) return w:sum() end })
  refuses("takes no block", { weight = { format = tp.round, block = 2 } })
end)
