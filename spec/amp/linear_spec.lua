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
  before_each(function()
    tp.seed(1)
    reference.overflowed()
  end)

  describe("a linear map under a recipe", function()
    for name, casts in pairs(CASES) do
      it(name .. " multiplies rounded operands, forward and backward, at any size and alignment", function()
        -- FP8 tensor cores keep about 14 bits of a sum; leaving a cast out would be off by 2% or more.
        local tolerance = device ~= "cpu" and name:find("^fp8") and 2e-3 or 2e-6
        local shapes = { { 1, 16, 7 }, name == "fp8" and { 50, 767, 33 } or { 3, 135, 5 } }
        if device ~= "cpu" then shapes = { { 1, 16, 7 }, { 50, 767, 33 }, { 144, 32, 160 } } end
        for _, sizes in ipairs(shapes) do
          local m, k, n = unpack(sizes)
          local x, weight = tp.randn({ m * k + 1 })[{ { 2, -1 } }]:view({ m, k }), tp.randn({ n, k }) * 0.02
          local bias, grad = tp.randn({ n }):bfloat16():float() / 128, tp.randn({ m, n }):bfloat16():float() / 64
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
        if device ~= "cpu" or name:find("^fp8") then -- the others add no kind of kernel on the CPU
          assert.compiled_equals_eager(function(...) return through(name, ...) end, inputs)
        end
        local plain, coded =
          { through(name, unpack(inputs)) }, { through(amp.recipe({ base = name, save_codes = true }), unpack(inputs)) }
        for i = 1, 3 do
          assert.close(coded[i], plain[i], { atol = 0 })
        end
      end)
    end

    it("is right in FP8 when compiled for odd sizes, and for a view that starts at an odd byte", function()
      local casts, tolerance = CASES.fp8, device == "cpu" and 2e-6 or 2e-3
      local function results(codes, weight, grad)
        return under("fp8", tp.linear, codes, weight), through("fp8", codes:float(), weight, nil, grad)
      end
      for _, m in ipairs({ 50, 1 }) do
        local codes = tp.randn({ m * 767 + 1 }):to("e4m3")[{ { 2, -1 } }]:view({ m, 767 })
        local x, weight, grad = codes:float(), tp.randn({ 33, 767 }) * 0.02, tp.randn({ m, 33 }) / 64
        local y = casts[1](x):matmul(casts[2](weight):t())
        local expected = { y, y, casts[3](grad):matmul(casts[2](weight)), casts[3](grad):t():matmul(casts[1](x)) }
        for _, run in ipairs({ results, tp.compile(results, { exact = true }) }) do
          for i, result in ipairs({ run(codes, weight, grad) }) do
            assert.is_true(relative_error(result, expected[i]) <= tolerance, ("%d rows: result %d"):format(m, i))
          end
        end
      end
    end)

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
        local step = tp.compile(
          function(x) return tp.grad(amp.autocast(options, model, x):sum(), model:parameters()) end
        )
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
end)
