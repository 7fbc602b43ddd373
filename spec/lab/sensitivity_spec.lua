local Switches = require "taper.lab.switches"
local fs = require "taper.io.fs"
local samples = require "spec.lab.samples"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local amp, lab, nn = tp.amp, tp.lab, tp.nn

local function relative_error(found, wanted)
  return ((found - wanted):square():sum() / wanted:square():sum()):sqrt():item()
end

---The result and the gradients of a layer under a recipe, in float32.
local function pass(layer, x, recipe)
  x = x:detach():requires_grad_()
  local y = amp.autocast({ dtype = "float32", recipe = recipe }, layer, x)
  local grads = tp.grad((y * x:detach():flip(1)):sum(), { x, layer.weight })
  return { forward = y:detach(), input_grad = grads[1], weight_grad = grads[2] }
end

describe("a recipe with switches", function()
  testing.each_device(function(device)
    local HADAMARD = { base = "mxfp4", products = { weight_grad = { hadamard = 16 } } }
    for name, options in pairs({ fp8 = "fp8", ["fp8-block"] = "fp8-block", int8 = "int8", hadamard = HADAMARD }) do
      it("is full precision, one product's rounding or the whole recipe, in " .. name, function()
        tp.seed(1)
        local layer, x = nn.Linear(32, 32, { device = device }), tp.randn({ 32, 32 }, { device = device })
        local plain, rounded, recipe = pass(layer, x, false), pass(layer, x, amp.recipe(options)), amp.recipe(options)
        local switches = Switches.new(recipe)
        for _, chosen in ipairs({ "none", "forward", "input_grad", "weight_grad" }) do
          switches:set(function(switch) return switch.product == chosen end)
          for product, found in pairs(pass(layer, x, recipe)) do
            assert.is_true(relative_error(found, (product == chosen and rounded or plain)[product]) < 1e-3)
            assert.is_true(relative_error(rounded[product], plain[product]) > 3e-3)
          end
        end
        assert.equal(6, #switches.list)
      end)
    end
  end)
end)

describe("tp.lab.widen", function()
  local function formats(options)
    local model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    local monitor, found = require("taper.amp.monitor").new(), {}
    monitor:watch(function() amp.autocast({ recipe = amp.recipe(options) }, model,
      tp.ones({ 32, 32 })):sum():backward() end)
    for _, row in ipairs(monitor:rows()) do
      for _, product in ipairs(row.operand == "input" and row.products or {}) do
        found[row.layer .. " " .. product] = row.format
      end
    end
    return found
  end

  it("changes those products, and keeps the base's own rules", function()
    local base = { base = "fp8", layers = { { "^2", "mxfp8" }, { "", false, last = 1 } } }
    local expected = formats(base)
    assert.same({ "e4m3", "mxfp8", "bfloat16" },
      { expected["1 forward"], expected["2 forward"], expected["3 forward"] })
    expected["1 weight_grad"], expected["2 forward"] = "bfloat16", "bfloat16"
    assert.same(expected, formats(lab.widen(base,
      { ["1"] = { "weight_grad" }, ["2"] = { "forward" }, ["3"] = { "forward" } })))
    assert.error_matches(function() lab.widen("fp8", { a = { "backward" } }) end, 'unknown product "backward"')
  end)
end)

describe("taper sensitivity", function()
  -- Three like layers, and a recipe that is far coarser for the forward weight of the second.
  local MODEL = [[
    local nn = require("taper").nn
    return function(o)
      return nn.Sequential(nn.Embedding(o.vocab, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8),
        nn.Linear(8, o.vocab, { head = true }))
    end]]
  local RECIPE = [[
    local function halved(w) return w / 2 end
    return { base = "fp8", layers = { { "^3$", { products = { forward = { weight = halved } } } } } } -- no line end]]

  local folder, options, given
  lazy_setup(function()
    folder, options = samples.folder({ ["model.lua"] = MODEL, ["coarse.lua"] = RECIPE })
    tp.set_compile(false)
    lab.train(options({ out = folder .. "/run", steps = 1 }))
    tp.set_compile(true)
    given = { model = folder .. "/model.lua", data = folder .. "/text", precision = folder .. "/coarse.lua", batch = 2,
      budget = 0.12, out = folder .. "/found", device = "cpu", quiet = true }
  end)

  it("finds the rounding that hurts from one trace, and writes a recipe that spares it", function()
    local found = lab.sensitivity(folder .. "/run", given)
    local worst = found.operands[1]
    assert.same({ "3", "forward", "weight", true }, { worst.layer, worst.product, worst.operand, worst.kept })
    assert.same({ 18, 1, "3", { ["3"] = { "forward" } } },
      { #found.operands, found.traces, found.layers[1].layer, found.kept })
    assert.near(1 / 9, found.share, 1e-9)
    assert.is_true(worst.cosine < 1 and worst.loss ~= 0 and found.widened.error < found.all.error / 2)
    for _, row in ipairs(found.operands) do
      assert.equal(row.product == "forward", row.loss ~= 0)
    end
    assert.matches('"sensitivity":%[{', fs.read(found.page))

    tp.set_compile(false)
    finally(function() tp.set_compile(true) end)
    local again = lab.sensitivity(folder .. "/run", { model = given.model, data = given.data, precision = found.recipe,
      batch = 2, out = folder .. "/again", device = "cpu", quiet = true })
    assert.equal(16, #again.operands)
    assert.near(found.widened.error, again.all.error, 1e-3)
  end)

  it("refuses what it cannot rank, or would write over", function()
    for cause, words in pairs({
      ["bf16 has no recipe"] = { "--precision=bf16" },
      ["give %-%-precision"] = {},
      ["is not a recipe that this command wrote"] = { "--precision=fp8", "--recipe", given.precision },
      ["%-%-html would write over"] = { "--precision=fp8", "--html", given.data },
    }) do
      local output, status = support.taper("sensitivity", folder .. "/run", "--model", given.model, "--data",
        given.data,
        "--out", folder .. "/refused", unpack(words))
      assert.matches(cause, output)
      assert.equal(1, status)
    end
  end)
end)

describe("the ranking of a run whose recipe learns", function()
  samples.eagerly(before_each, after_each)

  it("takes what it learned, and not its first values", function()
    local folder, options = samples.folder({ ["gain.lua"] = [[
local function gained(w, site) return w * site:parameter("gain", function() return w:mean() * 0 + 1 end) end
return { weight = { format = gained } }
]] })
    local given = options({ precision = folder .. "/gain.lua", out = folder .. "/run", lr = 0.1 })
    lab.train(given)
    local found = lab.sensitivity(given.out, { model = given.model, data = given.data, precision = given.precision,
      batch = 2, out = folder .. "/ranked", device = "cpu", quiet = true })
    assert.is_true(found.all.error > 0.01) -- a gain of 1 changes nothing
  end)
end)
