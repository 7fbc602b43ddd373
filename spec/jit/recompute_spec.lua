local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

describe("tp.compile's recompute", function()
  testing.each_device(function()
    local ROWS, WIDTH, LAYERS = 96, 16, 4

    ---Two steps of descent on a stack of MLPs: the weights after them, and the program's figures.
    local function train(options)
      tp.seed(1)
      local model, x = nn.Sequential(), tp.randn({ ROWS, WIDTH })
      for _ = 1, LAYERS do
        model:append(nn.LayerNormMLP(WIDTH, 4 * WIDTH))
      end
      local step = tp.compile(function()
        local y = model(x)
        y:square():mean():backward()
        for _, p in ipairs(model:parameters()) do
          p:detach():sub_(0.5 * p.grad)
          p.grad = nil
        end
      end, options)
      step()
      step()
      return model:parameters(), step:stats()
    end

    it("holds less, runs no product twice, and with exact gives the same bits", function()
      local kept, before = train({ exact = true, recompute = 0 })
      local remade, after = train({ exact = true, recompute = math.huge })
      for i, weight in ipairs(kept) do
        testing.identical(remade[i], weight)
      end
      assert.equal(before.calls, after.calls)
      assert.is_true(before.arena_bytes - after.arena_bytes >= (LAYERS - 2) * ROWS * 4 * WIDTH * 4)
    end)

    it("keeps to its share", function()
      local _, none = train({ recompute = 0 })
      local _, default = train({})
      local _, some = train({ recompute = 15 })
      local _, all = train({ recompute = math.huge })
      assert.equal(none.kernels, default.kernels) -- one launch costs more than a hundredth of so small a step
      assert.is_true(none.kernels < some.kernels and some.kernels < all.kernels)
    end)

    it("makes a value again from what its sources held at first", function()
      local function run(share)
        tp.seed(2)
        local a, b = tp.randn({ 8, 8 }), tp.randn({ 8, 300 })
        local fn = tp.compile(function()
          local wide = a:tile({ 1, 4 }):sin()
          local early = wide:matmul(wide:t())
          a:add_(1)
          return early:matmul(b):t():matmul(b):matmul(b:t()):matmul(wide)
        end, { exact = true, recompute = share })
        return fn(), fn:stats().kernels
      end
      local expected, kernels = run(0)
      local actual, more_kernels = run(math.huge)
      testing.identical(actual, expected)
      assert.equal(kernels + 1, more_kernels)
    end)
  end)

  it("must be a share", function()
    for _, bad in ipairs({ -1, 0 / 0, true }) do
      assert.error_matches(function() tp.compile(print, { recompute = bad }) end, "recompute must be a number")
    end
  end)
end)
