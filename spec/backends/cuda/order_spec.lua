local testing = require "taper.testing"
local tp = require "taper"

local SORTED = { { 3, 1 }, { 700, 3 }, { 5, 64 }, { 2, 1024 }, { 3, 1025 }, { 2, 3000 }, { 1, 5000 } }
local SUMMED = { { 1, 1, 1 }, { 600, 3, 1 }, { 2, 100, 5 }, { 2, 700, 40 }, { 1, 20001, 1 }, { 3, 9000, 1 } }

---Whole numbers below `limit` in magnitude, on the CPU.
local function random(shape, limit, dtype)
  return ((tp.rand(shape, { device = "cpu" }) * 2 - 1) * limit):floor():to(dtype)
end

describe("sorting and running sums on a GPU", function()
  testing.on_device("cuda", function()
    for _, dtype in ipairs({ "int32", "int64", "float32", "float64" }) do
      it("sorts " .. dtype .. " stably at any length", function()
        for _, shape in ipairs(SORTED) do
          local x = random(shape, 40, dtype)
          for _, order in ipairs({ { descending = false }, { descending = true } }) do
            assert.identical(x:cuda():argsort(2, order):cpu(), x:argsort(2, order))
          end
        end
      end)

      it("adds up " .. dtype .. " along any dimension", function()
        for _, shape in ipairs(SUMMED) do
          local x = random(shape, 100, dtype)
          assert.identical(x:cuda():cumsum(2):cpu(), x:cumsum(2))
        end
      end)
    end

    it("sorts NaN last, and the two zeros as equal", function()
      local x = tp.tensor({ 0 / 0, 0, -1 / math.huge, math.huge, -math.huge, -(0 / 0), 0, -1e-40 })
      assert.same({ 4, 7, 1, 2, 6, 3, 0, 5 }, x:argsort(1):totable())
      assert.same({ 0, 5, 3, 1, 2, 6, 7, 4 }, x:argsort(1, { descending = true }):totable())
    end)

    it("keeps an infinity out of the sums before it", function()
      assert.same({ 1, 3, math.huge, math.huge }, tp.tensor({ 1, 2, math.huge, 4 }):cumsum(1):totable())
    end)
  end)
end)
