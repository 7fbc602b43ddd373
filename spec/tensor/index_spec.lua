local testing = require "taper.testing"
local tp = require "taper"

describe("indexing", function()
  testing.each_device(function()
    local x
    before_each(function() x = tp.arange(0, 6):view({ 2, 3 }) end)

    it("writes through views, and not through picked copies", function()
      x[1][{ { 2, 3 } }] = { 7, 8 }
      x[tp.tensor({ 1 }, { dtype = "int32" })]:zero_()
      assert.same({ { 0, 7, 8 }, { 3, 4, 5 } }, x:totable())
    end)

    it("takes values in index tensors from 0", function()
      local row = x[2]
      assert.equal(5, row[row:argmax()]:item())
      assert.equal(5, row[row:argmax():item() + 1]:item())
    end)

    it("allows an empty range at either end", function()
      assert.same({ 0, 3 }, x[{ { 1, 0 } }]:shape())
      assert.same({ 2, 0 }, x[{ {}, { 4, 3 } }]:shape())
    end)

    it("takes an index or a value from the CPU", function()
      x[tp.tensor({ 1 }, { dtype = "int64", device = "cpu" })] = tp.ones({ 3 }, { device = "cpu" })
      assert.same({ { 0, 1, 2 }, { 1, 1, 1 } }, x:totable())
    end)

    it("masks leading or trailing dimensions", function()
      assert.same({ { 3, 4, 5 } }, x[tp.tensor({ false, true })]:totable())
      x[{ {}, tp.tensor({ true, false, true }) }] = -1
      assert.same({ { -1, 1, -1 }, { -1, 4, -1 } }, x:totable())
      assert.same({ { 0, 1 }, { 1, 1 } }, x:gt(0):nonzero():totable())
    end)

    it("computes the right side first when it overlaps the left", function()
      local function shift(v)
        v[{ { 2, -1 } }] = v[{ { 1, -2 } }]
        return v:add_(v:flip(1))
      end
      for _, run in ipairs({ shift, tp.compile(shift) }) do
        local wanted = tp.full({ 9001 }, 8998, { dtype = "int64" })
        wanted[1], wanted[-1] = 8999, 8999
        assert.identical(run(tp.arange(0, 9001)), wanted)
      end
    end)

    it("assigns by position inside a compiled function, and obeys tp.when", function()
      local write = tp.compile(function(at, flag)
        tp.when(flag, function() x[{ {}, at }] = 9 end)
      end)
      write(tp.tensor(0, { dtype = "int64" }), tp.tensor(false))
      write(tp.tensor(2, { dtype = "int64" }), tp.tensor(true))
      assert.same({ { 0, 1, 9 }, { 3, 4, 9 } }, x:totable())
    end)
  end)
end)
