-- Recipes on tp.grouped_matmul: each group must come out as a linear map of its own does.
local testing = require "taper.testing"
local tp = require "taper"

local amp, nn = tp.amp, tp.nn

local COUNTS, ROWS, K, N = { 130, 0, 7, 15 }, 160, 32, 16

local function halved(x) return x + ((2 * x):round() / 2 - x):detach() end

local RECIPES = {
  fp8 = "fp8",
  ["fp8-delayed"] = "fp8-delayed",
  ["fp8-delayed with delay_weights"] = { base = "fp8-delayed", delay_weights = true },
  ["fp8-block"] = "fp8-block",
  ["hif8-pow2"] = "hif8-pow2",
  mxfp4 = "mxfp4",
  ["mxfp4 on FP8 tensor cores"] = { base = "mxfp4", fp8_products = true },
  ["packed nvfp4"] = { base = "nvfp4", grad = { rounding = "even" }, layers = {}, save_codes = true },
  int8 = "int8",
  ["int8 with tensor scales"] = { input = "int8", weight = "int8", grad = "int8", scaling = "current" },
  ["a function"] = { input = halved, weight = halved, grad = "e5m2" },
}

local function with_gradients(recipe, multiply, x, weight, grad, ...)
  x, weight = x:detach():requires_grad_(), weight:detach():requires_grad_()
  local y = amp.autocast({ recipe = recipe }, multiply, x, weight, ...)
  return y:detach(), unpack(tp.grad(y, { x, weight }, { grad_outputs = grad }))
end

local function by_groups(x, weight, ...) return tp.grouped_matmul(x, weight:transpose(2, 3), ...) end

---Groups of very different sizes, so that a scale that two of them shared would show.
local function operands()
  local sizes = tp.zeros({ ROWS, 1 }) + 0 / 0
  local first = 1
  for group, count in ipairs(COUNTS) do
    sizes:narrow(1, first, count):fill_(7 ^ (group - 2))
    first = first + count
  end
  local weight = tp.randn({ #COUNTS, N, K }) * tp.tensor({ 3, 1, 11, 0.7 }):view({ -1, 1, 1 })
  return (tp.randn({ ROWS, K }) * sizes):to("bfloat16"), weight, (tp.randn({ ROWS, N }) / sizes):to("bfloat16")
end

local function distance(found, expected) return ((found:float() - expected):norm() / expected:float():norm()):item() end

testing.each_device(function()
  before_each(function() tp.seed(1) end)

  for name, options in pairs(RECIPES) do
    it(("rounds each group by itself under %s"):format(name), function()
      local x, weight, grad = operands()
      local counts, first = tp.tensor(COUNTS, { dtype = "int64" }), 1
      local y, of_x, of_weight = with_gradients(amp.recipe(options), by_groups, x, weight, grad, counts)
      for group, count in ipairs(COUNTS) do
        local function own(rows) return rows:narrow(1, first, count) end
        local expected = { with_gradients(amp.recipe(options), tp.linear, own(x), weight[group], own(grad)) }
        for i, found in ipairs(count > 0 and { own(y), own(of_x), of_weight[group] } or {}) do
          assert.is_true(distance(found, expected[i]) < 2e-3, ("group %d, result %d"):format(group, i))
        end
        first = first + count
      end
      assert.equal(0, of_weight[2]:abs():sum():item())
      assert.equal(0, tp.cat({ y, of_x }, 2):narrow(1, first, ROWS - first + 1):abs():sum():item())
    end)
  end

  it("keeps a delayed history for each group, which loads into a new recipe", function()
    local x, weight, grad = operands()
    local counts = tp.tensor(COUNTS, { dtype = "int64" })
    local recipe, loaded = amp.recipe("fp8-delayed"), amp.recipe("fp8-delayed")
    with_gradients(recipe, by_groups, x, weight, grad, counts)
    loaded:load_state_dict(recipe:state_dict())
    local amaxes = loaded:state_dict()[".input.latest"]:flatten():totable()
    assert.same({ x:narrow(1, 1, 130):abs():max():item(), 0 }, { amaxes[1], amaxes[2] })
    local again = with_gradients(loaded, by_groups, 4 * x, weight, grad, counts)
    assert.close(again, (with_gradients(recipe, by_groups, 4 * x, weight, grad, counts)), { atol = 0 })
    local unclipped = with_gradients(amp.recipe("fp8"), by_groups, 4 * x, weight, grad, counts)
    assert.is_true(distance(again, unclipped) > 0.1)
  end)

  it("leaves groups alone with batched = false, and refuses counts that are not aligned as promised", function()
    local x, weight, grad = operands()
    local counts = tp.tensor(COUNTS, { dtype = "int64" })
    local plain = with_gradients(nil, by_groups, x, weight, grad, counts)
    local recipe = amp.recipe({ base = "mxfp4", batched = false })
    assert.close((with_gradients(recipe, by_groups, x, weight, grad, counts)), plain, { atol = 0 })
    local function promise(multiple) return by_groups(x:float(), weight, counts, { aligned = multiple }):totable() end
    assert.error_matches(function() promise(7) end, "160 rows are not aligned to 7")
    assert.error_matches(function() promise(8) end, "not aligned")
  end)

  for _, name in ipairs({ "fp8", "fp8-block", "nvfp4" }) do
    it(("trains nn.Experts under %s, compiled as in eager code, and shows it to the monitor"):format(name), function()
      local layer, x = nn.Experts(16, 16, { experts = 3, active = 2 }), tp.randn({ 20, 16 }):to("bfloat16")
      local function step(recipe)
        local y = amp.autocast({ recipe = recipe }, layer, x)
        return y:detach(), unpack(tp.grad(y:float():square():sum(), { layer.up.weight, layer.router.weight }))
      end
      local recipe = amp.recipe({ base = name, grad = { rounding = "even" }, layers = {} })
      local monitor = tp.precision.monitor()
      local plain, eager = { step() }, { monitor:watch(step, recipe) }
      local compiled = { tp.compile(step, { exact = true })(recipe) }
      for i = 1, 3 do
        local off = distance(eager[i], plain[i])
        assert.is_true(off > 0.01 and off < (name == "nvfp4" and 0.5 or 0.2), tostring(off))
        assert.is_true(distance(compiled[i], eager[i]) < 0.01)
      end
      local watched = {}
      for _, row in ipairs(monitor:rows()) do
        watched[row.layer .. " " .. row.operand] = row.snr < 40
      end
      assert.is_true(watched["up input"] and watched["down weight"] and watched["down grad"])
    end)
  end
end)
