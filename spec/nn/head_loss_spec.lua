local head_loss = require "taper.nn.head_loss"
local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

local function operands(rows, width, classes, spread)
  tp.seed(3)
  local targets = tp.randint(0, classes, { rows })
  targets[2] = -100
  return tp.randn({ rows, width }):bfloat16(), (tp.randn({ classes, width }) * spread):bfloat16():float(), targets
end

local function with_gradients(loss_of, x, weight, ...)
  x, weight = x:detach():requires_grad_(), weight:detach():requires_grad_()
  local loss = loss_of(x, weight, ...)
  return loss:detach(), unpack(tp.grad(3 * loss, { x, weight }))
end

local function distance(a, b) return ((a:double() - b):norm() / b:norm()):item() end

---The loss and both gradients must be about as near to float64's as those of the plain form in bfloat16.
local function check(loss_of, softcap, x, weight, targets)
  local options = { reduction = "sum", ignore_index = -100, label_smoothing = 0, softcap = softcap }
  local function plain(a, w) return nn.cross_entropy(tp.linear(a, w), targets, options) end
  local function in_bfloat16(fn) return function(...) return tp.amp.autocast({}, with_gradients, fn, ...) end end
  local exact, rounded = { with_gradients(plain, x:double(), weight:double()) }, { in_bfloat16(plain)(x, weight) }
  local step = tp.compile(in_bfloat16(function(a, w) return loss_of(a, w, targets, options) end))
  for _ = 1, 3 do
    for i, actual in ipairs({ step(x, weight) }) do
      assert.is_true(distance(actual, exact[i]) < 2 * math.max(distance(rounded[i], exact[i]), 2 ^ -10), "result " .. i)
    end
  end
  return step
end

describe("the loss inside the head's product", function()
  testing.each_device(function()
    it("follows float64", function() check(head_loss.in_product, nil, operands(70, 32, 45, 0.3)) end)
    it("takes a soft cap", function() check(head_loss.in_product, 4, operands(70, 32, 45, 1)) end)

    it("runs again when a logit is hundreds above its target's", function()
      check(head_loss.in_product, nil, operands(70, 32, 45, 20))
      check(head_loss.in_product, 60, operands(70, 32, 45, 20))
    end)

    it("keeps the small gradients of targets that are nearly certain", function()
      local _, weight, targets = operands(70, 32, 45, 1)
      local x = weight[targets:clamp_min(0)]:bfloat16()
      local options = { ignore_index = -100 }
      local loss, dx = with_gradients(head_loss.in_product, x, weight, targets, options)
      local function plain(a, w) return nn.cross_entropy(tp.linear(a, w), targets, { reduction = "sum" }) end
      local exact_loss, exact_dx = with_gradients(plain, x:double(), weight:double())
      assert.is_true(exact_loss:item() < 0.7)
      assert.is_true(distance(loss, exact_loss) < 0.05 and distance(dx, exact_dx) < 0.05)
    end)

    it("has second derivatives", function()
      local x, weight, targets = operands(12, 8, 9, 0.5)
      local options = { reduction = "sum", ignore_index = -100 }
      local function penalty(loss_of)
        return select(3, with_gradients(function(a, w)
          return tp.grad(loss_of(a, w, targets, options), { a }, { create_graph = true })[1]:float():square():sum()
        end, x, weight))
      end
      local function plain(a, w, ...) return nn.cross_entropy(tp.amp.autocast({}, tp.linear, a, w), ...) end
      assert.close(penalty(head_loss.in_product), penalty(plain))
    end)

    it("reports a target that is no class", function()
      local x, weight, targets = operands(12, 8, 9, 0.5)
      targets[1] = 9
      local function loss() return head_loss.in_product(x, weight, targets, { ignore_index = -100 }):item() end
      assert.error_matches(loss, "index")
    end)
  end)

  describe("planned for sm_90 with no GPU", function()
    local compiles = tp.cuda.version("nvrtc") and it or pending
    local function rides(change, options)
      local model = tp.models.GPT({ vocab = 2 ^ 14, context = 2 ^ 12, layers = 1, width = 64, heads = 1 })
      local ids = tp.zeros({ 1, 2 ^ 12 }, { dtype = "int32" })
      local recipe = change and change(model)
      local function loss() return tp.amp.autocast({ recipe = recipe }, tp.models.cross_entropy, model, ids, ids) end
      for _, step in ipairs(tp.explain(tp.compile(loss, options), { target = "sm_90" }).steps) do
        if step.name == "when" then return true end
      end
      return false
    end

    compiles("is a decoder's default, unless eager's bits are asked for", function()
      assert.is_true(rides())
      assert.is_false(rides(nil, { exact = true }))
    end)

    compiles("leaves the logits to a hook or a recipe that would see them", function()
      assert.is_false(rides(function(model) model.head:register_forward_hook(function() end) end))
      assert.is_false(rides(function() return tp.amp.recipe({ base = "hif8", head = true }) end))
    end)
  end)

  testing.on_device("cuda", function()
    local hopper = tp.cuda.properties().arch == 90 and it or pending
    local function whole(x, weight, targets, options)
      return nn.linear_cross_entropy(x, weight, targets, { chunks = 1, reduction = "sum", softcap = options.softcap })
    end

    for name, case in pairs({ plain = { 0.1 }, capped = { 0.5, 15 }, ["out of range"] = { 5 } }) do
      hopper(("takes a large odd vocabulary, and holds the logits once (%s) #nosanitize"):format(name), function()
        local x, weight, targets = operands(4100, 128, 16411, case[1])
        local step = check(whole, case[2], x, weight, targets)
        assert.matches("gemm_[%w_]*exp", tostring(tp.explain(step, x, weight)))
        assert.is_true(step:stats().arena_bytes < 1.5 * 2 * 4100 * 16411)
      end)
    end
  end)
end)
