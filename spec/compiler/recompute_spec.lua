local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

describe("tp.compile's recompute", function()
  testing.each_device(function()
    local ROWS, WIDTH, LAYERS = 96, 16, 4

    ---Two steps of descent on a stack of MLPs: the weights after them, and the program's figures.
    local function train(options, recipe)
      tp.seed(1)
      local model, x = nn.Sequential(), tp.randn({ ROWS, WIDTH })
      for _ = 1, LAYERS do
        model:append(nn.LayerNormMLP(WIDTH, 4 * WIDTH))
      end
      local step = tp.compile(function()
        local y = recipe and tp.amp.autocast({ recipe = recipe }, model, x):float() or model(x)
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

    it("rounds the operands of backward again, through blocks, a transform and a tensor scale", function()
      local function recipe() return tp.amp.recipe({ base = "nvfp4", layers = {}, carrier = "float32" }) end
      local kept, before = train({ exact = true, recompute = 0 }, recipe())
      local remade, after = train({ exact = true, recompute = math.huge }, recipe())
      for i, weight in ipairs(kept) do
        testing.identical(remade[i], weight)
      end
      assert.is_true(before.arena_bytes - after.arena_bytes >= (LAYERS - 2) * ROWS * 4 * WIDTH * 4)
    end)

    it("raises no flag again once that has been read", function()
      local function run(reads_between)
        local a, b, found = tp.full({ 8, 8 }, math.huge), tp.randn({ 8, 300 }), { tp.zeros({ 1 }), tp.zeros({ 1 }) }
        local function read(i)
          tp.amp.unscale_({ tp.ones({ 1 }) }, found[i], tp.ones({ 1 }), { mode = "saturating" })
        end
        local fn = tp.compile(function()
          local wide = tp.quantize(a:tile({ 1, 4 }), "e4m3", { saturate = true })
          local early = wide:matmul(wide:t())
          if reads_between then read(1) end
          local y = early:matmul(b):t():matmul(b):matmul(b:t()):matmul(wide)
          read(2)
          return y
        end, { recompute = math.huge })
        fn()
        return { found[1]:item(), found[2]:item() }
      end
      assert.same({ 0, 1 }, run(false))
      assert.same({ 1, 0 }, run(true))
    end)

    it("keeps to its share", function()
      local _, none = train({ recompute = 0 })
      local _, default = train({})
      local _, some = train({ recompute = 15 })
      local _, all = train({ recompute = math.huge })
      assert.equal(none.kernels, default.kernels) -- one launch costs more than a hundredth of so small a step
      assert.is_true(none.ops < some.ops and some.ops < all.ops)
    end)

    it("pays for each row that it gathers again, however few the source has", function()
      local count = 2 ^ 16
      local source, weight = tp.randn({ 4, 128 }), tp.randn({ 128, 4 })
      local rows = tp.randint(0, 4, { count })
      local function gathers(share)
        local step = tp.compile(function()
          local taken = source:index_select(1, rows) * 2
          local y = taken:matmul(weight)
          return taken:t():matmul(y:matmul(weight:t()):matmul(weight))
        end, { recompute = share })
        local found = 0
        for _, launch in ipairs(tp.explain(step).steps) do
          found = found + (launch.name:find("gather") and 1 or 0)
        end
        return found
      end
      -- The products move about four times the 32 MiB of the rows. Writing those again costs 40, and loading them 32.
      assert.equal(1, gathers(0.45))
      assert.equal(2, gathers(0.6))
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

    it("changes no value or gradient in random mixes of products, pointwise ops and writes", function()
      local function tame(x) return (x * 0.3):tanh() end
      local MOVES = {
        function(a, b) return tame(a:matmul(b)) end,
        function(a, b) return a:t():matmul(b:sin()) * 0.2 end,
        function(a, b, c) return tp.linear(a, b, c[1]) * 0.2 end,
        function(a, b) return tame(a * b[2] + 1) end,
        function(a) return a:t():cos() end,
        function(a) return nn.dropout(a, 0.3) end,
        function(a) return a:softmax(-1) end,
        function(a, b) return tp.cat({ a[{ { 1, 2 } }], b[{ { 3, -1 } }] }, 1) end,
        function(a, _, _, state) return a * state:mul_(0.5):clone() end,
      }
      local remade = 0
      for seed = 1, 6 do
        local function fn(x, y, state)
          math.randomseed(seed)
          local pool = { x, y }
          local function any() return pool[math.random(math.max(1, #pool - 4), #pool)] end
          for i = 3, 16 do
            pool[i] = MOVES[math.random(#MOVES)](any(), any(), any(), state)
          end
          local loss = (pool[16] * pool[15] * pool[14]):sum()
          return loss:detach(), unpack(tp.grad(loss + (x * y):sum(), { x, y }))
        end
        local function run(each)
          tp.seed(seed)
          local leaf = { dtype = "float64", requires_grad = true }
          return { each(tp.randn({ 6, 6 }, leaf), tp.randn({ 6, 6 }, leaf), tp.randn({ 6, 6 }, { dtype = "float64" })) }
        end
        local all, none = tp.compile(fn, { recompute = math.huge }), tp.compile(fn, { fuse = false })
        local expected, actual = run(none), run(all)
        for i, y in ipairs(expected) do
          testing.close(actual[i], y, { rtol = 1e-10, atol = 1e-10 })
        end
        remade = remade + (all:stats().ops > none:stats().ops and 1 or 0)
      end
      assert.is_true(remade > 0)
    end)
  end)

  it("must be a share", function()
    for _, bad in ipairs({ -1, 0 / 0, true }) do
      assert.error_matches(function() tp.compile(print, { recompute = bad }) end, "recompute must be a number")
    end
  end)
end)

it("a compiled tp.recompute holds the partial column sums of one layer at a time", function()
  local x = tp.randn({ 2048, 512 })
  local function layer(h, gain) return h * gain / h:detach():abs():max() end
  local function arena_bytes(layers)
    local gains = {}
    for i = 1, layers do
      gains[i] = tp.ones({ 512 }, { requires_grad = true })
    end
    return tp.explain(function()
      local h = x
      for _, gain in ipairs(gains) do
        h = tp.recompute(layer, h, gain)
      end
      return tp.grad(h:square():sum(), gains)
    end).arena_bytes
  end
  assert.is_true(arena_bytes(4) < 1.5 * arena_bytes(1))
end)
