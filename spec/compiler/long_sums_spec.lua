-- A sum's error must not grow with its length. Equal terms are the hard case: each addition rounds the same way.
local testing = require "taper.testing"
local tp = require "taper"

local LONG = 2 ^ 23

local function assert_all_near(result, want, bound)
  local off = (result:to("float64") / want - 1):abs():max():item()
  assert(off < bound, ("off by %.1e"):format(off))
end

testing.each_device(function()
  describe("a long float32 reduction", function()
    local tenth = tp.tensor(0.1):item()
    -- A GPU thread adds up to 256 terms in a plain chain.
    local function near(result, want) assert_all_near(result, want, result:device() == "cpu" and 1e-6 or 3e-6) end

    for _, shape in ipairs({ { 2, LONG }, { LONG, 2 }, { LONG / 64, 128 }, { 4, LONG / 8, 3 } }) do
      it(("is accurate along each axis of (%s), eager and compiled"):format(table.concat(shape, ", ")), function()
        local x = tp.full(shape, 0.1)
        local function sums()
          local all = { x:sum() }
          for dim = 1, #shape do
            all[dim + 1] = x:sum(dim)
          end
          return unpack(all)
        end
        for _, fn in ipairs({ sums, tp.compile(sums) }) do
          for _, sum in ipairs({ fn() }) do
            near(sum, x:numel() / sum:numel() * tenth)
          end
        end
      end)
    end

    it("is accurate as a side output that each GPU thread adds many terms to", function()
      local x = tp.full({ 1, 256 }, 0.1):expand({ 2 ^ 20, 256 })
      local rows, columns, total = tp.compile(function() return x:sum(2), x:sum(1), x:sum() end)()
      near(rows, 256 * tenth)
      near(columns, 2 ^ 20 * tenth)
      near(total, 2 ^ 28 * tenth)
      near(x:sum(1), 2 ^ 20 * tenth)
    end)

    it("is accurate in what is made of sums", function()
      local x = tp.full({ LONG }, 0.1)
      near(x:mean(), tenth)
      near(x:norm(), math.sqrt(LONG) * tenth)
      near(x:cumsum(1)[-1], LONG * tenth)
      near(x:softmax(1), 1 / LONG)
      x:view({ -1, 2 }):select(2, 1):neg_()
      near(x:var(), tenth ^ 2 * LONG / (LONG - 1))
    end)

    it("keeps infinities and NaN", function()
      for dim, shape in ipairs({ { 2 ^ 18, 2 }, { 2, 2 ^ 18 } }) do
        local x = tp.ones(shape)
        x:select(dim, 7):fill_(math.huge)
        assert.same({ math.huge, math.huge }, x:sum(dim):totable())
        assert.equal(math.huge, x:sum():item())
        x:select(dim, -1):fill_(-math.huge)
        assert.is_true(x:sum(dim):isnan():all():item())
      end
    end)
  end)

  it("a long float64 sum is accurate too", function()
    for _, length in ipairs({ 2 ^ 12, 2 ^ 21 }) do
      local x = tp.full({ length, 2 }, 0.1, { dtype = "float64" })
      assert_all_near(x:sum(1), length * 0.1, 1e-14)
      assert_all_near(x:view({ 2, length }):sum(2), length * 0.1, 1e-14)
    end
  end)
end)

local compiles = tp.cuda.version("nvrtc") and it or pending
compiles("totals that nothing needs until the end are finished in one launch", function()
  local function layers(x)
    local sums = {}
    for i = 1, 4 do
      x = (x / x:abs():max()):sin()
      sums[i] = x:sum()
    end
    return x, unpack(sums)
  end
  local finishers = {}
  for _, step in ipairs(tp.explain(layers, tp.empty({ 2 ^ 20 }), { target = "sm_90" }).steps) do
    if step.name:find("pointwise_sum$") then finishers[#finishers + 1] = step.shape end
  end
  assert.same({ "list of 4" }, finishers)
end)
