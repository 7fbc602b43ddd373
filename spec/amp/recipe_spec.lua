local reference = require "spec.precision.reference"
local testing = require "taper.testing"
local tp = require "taper"

local amp, nn, inf, nan = tp.amp, tp.nn, math.huge, 0 / 0

local function under(recipe, fn, ...) return amp.autocast({ dtype = "float32", recipe = recipe }, fn, ...) end

local function through(recipe, x, weight, bias, grad, dtype)
  local inputs =
    { x:detach():requires_grad_(), weight:detach():requires_grad_(), bias and bias:detach():requires_grad_() }
  local y = amp.autocast({ dtype = dtype or "float32", recipe = recipe }, tp.linear, unpack(inputs))
  return y:detach(), unpack(tp.grad(y, inputs, { grad_outputs = grad:to(y:dtype()) }))
end

local function relative_error(actual, expected)
  return ((actual:double() - expected):norm() / expected:norm()):item()
end

local function cast(format, options)
  return function(x) return tp.quantize(x, format, options):double() end
end

---Recipes, each with what it does to a matrix of inputs, weights and gradients whose rows run along the sum.
local CASES = {
  fp8 = {
    cast("e4m3", { scale = "current" }),
    cast("e4m3", { scale = "current" }),
    cast("e5m2", { scale = "current" }),
  },
  ["fp8-block"] = {
    cast("e4m3", { block = 128 }),
    cast("e4m3", { block = { 128, 128 } }),
    cast("e4m3", { block = 128 }),
  },
  hif8 = { cast("hif8"), cast("hif8"), cast("hif8") },
  ["hif8-current"] = {
    cast("hif8", { scale = "current", target = 15 }),
    cast("hif8", { scale = "current", target = 15 }),
    cast("hif8", { scale = "current", target = 224 }),
  },
  mxfp4 = { cast("mxfp4"), cast("mxfp4"), cast("mxfp4") },
}

testing.each_device(function(device)
  before_each(reference.overflowed)

  describe("a linear map under a recipe", function()
    for name, casts in pairs(CASES) do
      it(name .. " multiplies rounded operands, forward and backward, at any size and alignment", function()
        -- FP8 tensor cores keep about 14 bits of a sum; leaving a cast out would be off by 2% or more.
        local tolerance = device ~= "cpu" and name:find("^fp8") and 2e-3 or 2e-6
        for _, sizes in ipairs({ { 50, 767, 33 }, { 1, 16, 1 }, { 144, 32, 160 } }) do
          local m, k, n = unpack(sizes)
          local x, weight = tp.randn({ m * k + 1 })[{ { 2, -1 } }]:view({ m, k }), tp.randn({ n, k }) * 0.02
          local bias, grad = tp.randn({ n }) * 0.01, tp.randn({ m, n }):bfloat16():float() / 64
          local expected = {
            casts[1](x):matmul(casts[2](weight):t()) + bias,
            casts[3](grad):matmul(casts[2](weight:t()):t()),
            casts[3](grad:t()):matmul(casts[1](x:t()):t()),
            grad:double():sum(1),
          }
          for dtype, allowed in pairs({ float32 = tolerance, bfloat16 = tolerance + 2 ^ -8 }) do
            for i, result in ipairs({ through(name, x, weight, bias, grad, dtype) }) do
              local off = relative_error(result, expected[i])
              assert(off <= allowed, ("%d x %d x %d in %s: result %d is off by %g"):format(m, k, n, dtype, i, off))
            end
          end
        end
      end)

      it(name .. " gives the same when compiled, and when it keeps codes", function()
        local inputs = { tp.randn({ 2, 5, 40 }), tp.randn({ 7, 40 }), tp.randn({ 7 }), tp.randn({ 2, 5, 7 }) }
        assert.compiled_equals_eager(function(...) return through(name, ...) end, inputs)
        local plain, coded =
          { through(name, unpack(inputs)) }, { through(amp.recipe({ base = name, save_codes = true }), unpack(inputs)) }
        for i = 1, 3 do
          assert.close(coded[i], plain[i], { atol = 0 })
        end
      end)
    end

    it("holds one byte an element for backward when it keeps codes", function()
      local function held(save_codes)
        local recipe = amp.recipe({ base = "hif8", save_codes = save_codes })
        local x, weight = tp.randn({ 256, 64 }), tp.randn({ 8, 64 }, { requires_grad = true })
        tp.empty_cache()
        local before = tp.memory().live
        local y = under(recipe, tp.linear, x, weight)
        tp.empty_cache()
        return (tp.memory().live - before - y:numel() * 4) / x:numel()
      end
      assert.same({ 2, 1 }, { held(false), held(true) })
    end)

    it("needs a smaller arena when it keeps codes", function()
      local layers = {}
      for i = 1, 8 do
        layers[i] = nn.Linear(16, 16, { bias = false })
      end
      local model = nn.Sequential(unpack(layers))
      local function arena(save_codes)
        local options = { recipe = amp.recipe({ base = "hif8", save_codes = save_codes }) }
        local step = tp.compile(function(x) return tp.grad(amp.autocast(options, model, x):sum(), model:parameters()) end)
        step(tp.randn({ 4096, 16 }))
        return step:stats().arena_bytes
      end
      assert.is_true(arena(false) - arena(true) >= 4 * 4096 * 16)
    end)

    it("takes empty inputs, and leaves errors to the plain product", function()
      for name in pairs(CASES) do
        local y, _, weight_grad = through(name, tp.zeros({ 0, 4 }), tp.ones({ 3, 4 }), nil, tp.zeros({ 0, 3 }))
        assert.same({ { 0, 3 }, 0 }, { y:shape(), weight_grad:abs():sum():item() })
      end
      assert.error_matches(
        function() under("fp8", tp.linear, tp.ones({ 2, 3 }), tp.ones({ 2, 4 })) end,
        "inner sizes differ"
      )
    end)

    it("raises the overflow flag for a gradient that is not finite, or is clipped with no scale of its own", function()
      local function flags(name, value)
        through(amp.recipe(name), tp.ones({ 1, 2 }), tp.ones({ 2, 2 }), nil, tp.tensor({ { 1, value } }))
        return reference.overflowed()
      end
      for _, name in ipairs({ "fp8", "fp8-delayed", "fp8-block", "hif8", "hif8-pow2" }) do
        assert.same(
          { true, true, name == "hif8", false },
          { flags(name, inf), flags(name, nan), flags(name, 1e6), flags(name, 9) }
        )
      end
    end)
  end)

  it("a compiled step with an infinity in an 8-bit linear's output gradient is skipped", function()
    local precision, layer = tp.precision.setup("hif8"), nn.Linear(2, 2, { bias = false })
    local scaler, optimizer = assert(precision.scaler), tp.optim.SGD(layer:parameters())
    local step = tp.compile(function(grad)
      amp.autocast(precision.autocast, layer, tp.ones({ 1, 2 })):backward(grad:bfloat16())
      scaler:step(optimizer)
      scaler:update()
      optimizer:zero_grad()
    end)
    for _, case in ipairs({ { 1, 1, 0 }, { inf, 1, 1 }, { 1, 2, 1 } }) do
      step(tp.tensor({ { 1, case[1] } }))
      assert.same({ case[2], case[3] }, { optimizer:applied_steps():item(), scaler:skipped_steps() })
    end
  end)

  describe("a recipe", function()
    local Own = nn.Module:extend("Own")
    function Own:init()
      self.right, self.left = nn.Parameter(tp.full({ 1, 1 }, 1.06)), nn.Parameter(tp.full({ 1, 1 }, 2.1))
    end
    function Own:forward(x) return self.left:matmul(x:matmul(self.right)) end

    local function line(head)
      local model = nn.Sequential(nn.Linear(1, 1, { bias = false }), nn.Linear(1, 1, { bias = false, head = head }))
      for _, p in ipairs(model:parameters()) do
        p:detach():fill_(1.3)
      end
      return function(options) return under(amp.recipe(options), model, tp.ones({ 1, 1 })):item() end
    end

    it("reaches a layer written by a user, but not a product of batches", function()
      local x = tp.full({ 1, 1, 1 }, 1.06)
      assert.equal(2, under("hif8", Own(), x[1]):item())
      assert.equal(2, under("hif8", Own(), x):item())
      assert.close(under("hif8", x.matmul, x, x):item(), 1.06 ^ 2, { rtol = 1e-6 })
    end)

    it("treats each operand and layer as told, and the head only if told", function()
      local coarse = tp.format({ values = { 0, 1, 2 } })
      local function gives(expected, run, options) assert.close(run(options), expected, { rtol = 1e-6 }) end
      gives(1.25 * 1.25, line(), { weight = "hif8" })
      gives(1 * 1.3, line(), { input = coarse })
      gives(1.3 * 1.25, line(), { weight = "hif8", layers = { { "^1", false }, { ".", true } } })
      gives(1.25 * 1, line(), { weight = "hif8", layers = { { "2", { weight = coarse } }, { "2", false } } })
      gives(1.25 * 1.3, line(true), { weight = "hif8" })
      gives(1.25 * 1.25, line(true), { weight = "hif8", head = true })
    end)

    it("says what is wrong with its options", function()
      for message, options in pairs({
        ["unknown recipe"] = "fp9",
        ["unknown option"] = { inputs = "hif8" },
        ["grad: e5m2 has no rounding"] = { grad = { format = "e5m2", rounding = "hybrid" } },
        ["unknown scaling"] = { input = "e4m3", scaling = "late" },
        ["cannot go with current"] = { base = "fp8", scale = 2 },
        ["a block needs"] = { base = "fp8", block = 128 },
        ["entry 1 of layers"] = { layers = { "head" } },
      }) do
        assert.error_matches(function() amp.recipe(options) end, message)
      end
    end)
  end)

  describe("delayed scaling", function()
    ---The scale of each step's input.
    local function scales_for(options, values)
      local recipe, weight, scales = amp.recipe(options), tp.ones({ 1, 1 }, { requires_grad = true }), {}
      local step = tp.compile(function(x) return under(recipe, tp.linear, x, weight):detach() end, { exact = true })
      local monitor = tp.precision.monitor()
      for i, value in ipairs(values) do
        monitor:watch(step, tp.full({ 1, 1 }, value))
        scales[i] = monitor:rows()[1].scale
      end
      assert.equal(1, step:stats().traces)
      return scales
    end

    it("follows the largest amax of its history, and ignores 0, infinity and NaN", function()
      local scales = scales_for({ base = "fp8-delayed", history = 2 }, { 0, 2, 8, 1, 0, inf, nan, 1, 1 })
      assert.same({ 1, 1, 224, 56, 56, 56, 56, 56, 448 }, scales)
      assert.same({ 1, 112 }, scales_for({ base = "fp8-delayed", history = 2, margin = 1 }, { 2, 2 }))
      assert.same({ 1, 2 ^ 126 }, scales_for({ base = "fp8-delayed", history = 2 }, { 1e-37, 1e-37 }))
    end)

    it(
      "refreshes a power of two at its interval",
      function()
        assert.same({ 1, 8, 8, 8, 0.125 }, scales_for({ base = "hif8-pow2", interval = 3 }, { 1, 100, 100, 100, 1 }))
      end
    )

    it("does not clip weights that were loaded since the last step", function()
      local recipe, x = amp.recipe("fp8-delayed"), tp.ones({ 1, 16 })
      local layer = nn.Linear(16, 16, { std = 0.02, bias = false })
      under(recipe, layer, x):sum():backward()
      layer:load_state_dict({ weight = tp.full({ 16, 16 }, 5) })
      assert.close(under(recipe, layer, x), tp.full({ 1, 16 }, 80), { rtol = 1e-3 })
    end)

    local function train(recompute, compiled, steps, saved)
      tp.seed(3)
      local precision = tp.precision.setup("fp8-delayed")
      local block = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.25), nn.Linear(16, 16))
      local function twice(x) return block(block(x)) end
      local function step(x)
        local y = amp.autocast(
          precision.autocast,
          function() return recompute and tp.recompute(twice, x) or twice(x) end
        )
        y:float():square():sum():backward()
        return y:detach()
      end
      step = compiled and tp.compile(step, { exact = true }) or step
      if saved then precision:load_state_dict(saved) end
      local results = {}
      for i = 1, steps do
        results["y" .. i] = step(tp.randn({ 4, 16 }) * i)
      end
      for _, named in ipairs(block:named_parameters()) do
        results[named[1]] = named[2].grad
      end
      return results, precision
    end

    it("gives the same bits with and without recompute", function()
      for _, compiled in ipairs({ false, true }) do
        local results, precision = train(false, compiled, 2)
        local again, recomputed = train(true, compiled, 2)
        for name, x in pairs(results) do
          assert.identical(again[name], x)
        end
        for name, x in pairs(precision:state_dict()) do
          assert.identical(recomputed:state_dict()[name], x)
        end
      end
    end)

    it("loads its state before the first step, and is left alone by evaluation", function()
      local fresh, precision = train(false, false, 1)
      local saved = precision:state_dict()
      local resumed, other = train(false, true, 1, saved)
      assert.is_not.identical(resumed.y1, fresh.y1)
      assert.equal(3, other:state_dict()["recipe.1.input.history"]:ne(0):sum():item())
      tp.no_grad(amp.autocast, precision.autocast, nn.Sequential(nn.Linear(16, 16)), tp.ones({ 1, 16 }))
      assert.equal(1, saved["recipe.1.input.history"]:ne(0):sum():item())
      assert.error_matches(function() tp.precision.setup("fp8"):load_state_dict(saved) end, "has no state")
    end)
  end)
end)
