local testing = require "taper.testing"
local tp = require "taper"

local amp, nn = tp.amp, tp.nn

describe("a recipe's casts in a compiled step", function()
  ---The gradients of a gated MLP, as a function of its input.
  local function gated_gradients(word, width, hidden)
    tp.seed(0)
    local up, down, recipe = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width), amp.recipe(word)
    local function forward(x)
      local halves = up(x):chunk(2, -1)
      return down(halves[1]:relu() * halves[2])
    end
    return function(x)
      local y = amp.autocast({ dtype = "bfloat16", recipe = recipe }, forward, x)
      return tp.grad(y:float():square():sum(), { up.weight, down.weight, up.bias })
    end
  end

  testing.each_device(function()
    for word, hidden in pairs({ fp8 = 32, hif4 = 64, mxfp4 = 48 }) do
      it(("round the gradient of a split as eager code does, in %s with halves of %d"):format(word, hidden), function()
        local x = tp.randn({ 64, 16 })
        local expected = gated_gradients(word, 16, hidden)(x)
        local actual = tp.compile(gated_gradients(word, 16, hidden), { exact = true })(x)
        testing.identical(actual[1], expected[1])
        testing.identical(actual[2], expected[2])
        testing.close(actual[3], expected[3])
      end)
    end
  end)

  describe("for a GPU", function()
    local ROWS, WIDTH, HIDDEN = 32768, 128, 2048

    local function plan(fn, options)
      return tp.explain(tp.compile(fn, options), tp.empty({ ROWS, WIDTH }), { target = "sm_90" })
    end

    it("never store the gradient of a split before it is rounded in blocks", function()
      local widest = 0
      for _, buffer in ipairs(plan(gated_gradients("fp8-block", WIDTH, HIDDEN)).buffers) do
        widest = widest + (buffer.bytes == ROWS * 2 * HIDDEN * 2 and 1 or 0)
      end
      assert.equal(1, widest) -- the result of `up`
    end)

    for word, bytes in pairs({ fp8 = 1, mxfp8 = 2 }) do
      it("round an activation for backward in the kernel of its gradient, in " .. word, function()
        local head = nn.Linear(WIDTH, 8 * HIDDEN, { head = true })
        local model = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH), head)
        local function gradients(x)
          local y = amp.autocast({ dtype = "bfloat16", recipe = word }, model, x)
          return tp.grad(y:float():square():sum(), model:parameters())
        end
        local function moved(steps)
          local sum = 0
          for _, step in ipairs(steps) do
            sum = sum + step.bytes
          end
          return sum
        end
        local early, late = plan(gradients, { recompute = 0 }), plan(gradients, { recompute = 1e-9 })
        assert.is_true(early.arena_bytes - late.arena_bytes > 0.9 * ROWS * HIDDEN * bytes)
        assert.is_true(moved(late.steps) - moved(early.steps) < ROWS * HIDDEN)
      end)
    end
  end)
end)
