local reference = require "spec.precision.reference"
local testing = require "taper.testing"
local tp = require "taper"

local amp, nn, inf, nan = tp.amp, tp.nn, math.huge, 0 / 0

local function under(recipe, fn, ...) return amp.autocast({ dtype = "float32", recipe = recipe }, fn, ...) end

testing.each_device(function()
  before_each(function()
    tp.seed(1)
    reference.overflowed()
  end)

  describe("delayed scaling", function()
    ---The scale of each step's input.
    local function scales_for(options, values)
      local recipe, weight, scales = amp.recipe(options), tp.ones({ 1, 1 }, { requires_grad = true }), {}
      local step = tp.compile(function(x) return under(recipe, tp.linear, x, weight):detach() end, { fuse = false })
      local monitor = tp.precision.monitor()
      for i, value in ipairs(values) do
        monitor:watch(step, tp.full({ 1, 1 }, value))
        scales[i] = monitor:rows()[1].scale
      end
      assert.is_true(step:stats().traces <= 2) -- once more when the history has an amax
      return scales
    end

    it("follows the largest amax of its history, and ignores 0, infinity and NaN", function()
      local scales = scales_for({ base = "fp8-delayed", history = 2 }, { 0, 2, 8, 1, 0, inf, nan, 1, 1 })
      assert.same({ 1, 224, 224, 56, 56, 56, 56, 56, 448 }, scales)
      assert.same({ 112, 112 }, scales_for({ base = "fp8-delayed", history = 2, margin = 1 }, { 2, 2 }))
      assert.same({ 2 ^ 126, 2 ^ 126 }, scales_for({ base = "fp8-delayed", history = 2 }, { 1e-37, 1e-37 }))
    end)

    it(
      "refreshes a power of two at its interval",
      function()
        assert.same({ 8, 8, 8, 8, 0.125 }, scales_for({ base = "hif8-pow2", interval = 3 }, { 1, 100, 100, 100, 1 }))
      end
    )

    for how, wrap in pairs({ eager = function(fn) return fn end, compiled = tp.compile }) do
      it("rounds the first step's small gradients as current scaling does, " .. how, function()
        local x, upstream = tp.randn({ 32, 64 }), tp.randn({ 32, 48 }) * 1e-6
        local weight = (tp.randn({ 48, 64 }) / 8):requires_grad_(true)
        local function gradient(word)
          local recipe = amp.recipe(word)
          local function loss() return (under(recipe, tp.linear, x, weight) * upstream):sum() end
          return wrap(function() return tp.grad(loss(), weight)[1] end)()
        end
        local want = upstream:t():matmul(x)
        local function off(word) return ((gradient(word) - want):norm() / want:norm()):item() end
        assert.is_true(off("fp8-current") < 0.1)
        assert.close(off("fp8-delayed"), off("fp8-current"), { rtol = 0.05 })
      end)

      it("stays finite for a tiny amax, and as it was for 0, infinity and NaN, " .. how, function()
        local recipe = amp.recipe({ base = "fp8-delayed", history = 1 })
        local weight = tp.ones({ 1, 1 }, { requires_grad = true })
        local step = wrap(function(x) return under(recipe, tp.linear, x, weight):detach() end)
        local function after(value)
          step(tp.full({ 1, 1 }, value))
          return step(tp.full({ 1, 1 }, 8)):item() -- clipped to the amax that the scale is for
        end
        assert.close(after(1e-37), 0, { atol = 1e-35 })
        for _, ignored in ipairs({ 0, inf, nan }) do
          step(tp.full({ 1, 1 }, 2))
          assert.close(after(ignored), 2, { rtol = 1e-3 })
        end
      end)

      ---Loads a layer's weight with each of `values` in turn, and checks what that step multiplies by.
      local function check_weights(recipe, values, seen)
        local layer, x = nn.Linear(16, 16, { bias = false }), tp.ones({ 1, 16 })
        local step = wrap(function()
          local y = under(recipe, layer, x)
          tp.grad(y:sum(), layer.weight)
          return y:detach()
        end)
        for i, value in ipairs(values) do
          layer:load_state_dict({ weight = tp.full({ 16, 16 }, value) })
          assert.close(step(), tp.full({ 1, 16 }, 16 * seen[i]), { rtol = 1e-3 })
        end
      end

      it("does not clip weights that were loaded since the last step, " .. how, function()
        check_weights(amp.recipe("fp8-delayed"), { 0.02, 5 }, { 0.02, 5 })
      end)

      it("clips them for one step with delay_weights, also after resuming, " .. how, function()
        local options = { base = "fp8-delayed", delay_weights = true }
        local recipe, resumed = amp.recipe(options), amp.recipe(options)
        check_weights(recipe, { 0, 0.02, 5, 5 }, { 0, 0.02, 0.02, 5 })
        resumed:load_state_dict(recipe:state_dict())
        check_weights(resumed, { 7, 7 }, { 5, 7 })
      end)
    end

    it("refuses delay_weights where no weight would take a delayed scale", function()
      for _, options in ipairs({ { base = "fp8" }, { base = "mxfp8" }, { base = "fp8-delayed", weight = false } }) do
        options.delay_weights = true
        assert.error_matches(function() amp.recipe(options) end, "no operand has the scaling that delay_weights is for")
      end
      assert.has_no.errors(function() amp.recipe({ base = "fp8", delay_weights = false }) end)
      assert.error_matches(function() amp.recipe({ base = "fp8", history = false }) end, "that history is for")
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

    it("resumes on the program of later steps, whose kernels may sum in another order than the first's", function()
      local weight, x = tp.ones({ 1, 1 }, { requires_grad = true }), tp.ones({ 1, 1 })
      local function traces(recipe)
        local step = tp.compile(function() return under(recipe, tp.linear, x, weight):detach() end)
        for _ = 1, 2 do
          step()
        end
        return step:stats().traces
      end
      local first, resumed = amp.recipe("fp8-delayed"), amp.recipe("fp8-delayed")
      assert.equal(2, traces(first))
      resumed:load_state_dict(first:state_dict())
      assert.equal(1, traces(resumed))
    end)

    it("takes no launch for each layer to keep its amaxes", function()
      local recipe = amp.recipe({ base = "fp8-delayed", delay_weights = true })
      local model, x = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)), tp.randn({ 64, 256 })
      local opt = tp.optim.SGD(model:parameters())
      local function step()
        under(recipe, model, x):square():sum():backward()
        opt:step()
        opt:zero_grad()
      end
      step()
      assert.truthy(recipe.store:prime())
      local copies = 0
      for _, launch in ipairs(tp.explain(step).steps) do
        if launch.kind == "copy" then copies = copies + 1 end
      end
      assert.equal(0, copies)
    end)

    it("loads its state before the first step, and is left alone by evaluation", function()
      local fresh, precision = train(false, false, 1)
      local saved = precision:state_dict()
      saved["recipe.1.input.history"]:mul_(3) -- so that it gives another scale than the input's own amax
      local resumed, other = train(false, true, 1, saved)
      assert.is_not.identical(resumed.y1, fresh.y1)
      assert.equal(3, other:state_dict()["recipe.1.input.history"]:ne(0):sum():item())
      tp.no_grad(amp.autocast, precision.autocast, nn.Sequential(nn.Linear(16, 16)), tp.ones({ 1, 16 }))
      assert.equal(1, saved["recipe.1.input.history"]:ne(0):sum():item())
      assert.error_matches(function() tp.precision.setup("fp8"):load_state_dict(saved) end, "has no state")
    end)
  end)
end)
