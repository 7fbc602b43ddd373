local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local function one_by_one(x, weights, counts)
  local parts, done = {}, 0
  for group, count in ipairs(counts) do
    parts[group], done = x:narrow(1, done + 1, count):matmul(weights[group]), done + count
  end
  parts[#parts + 1] = tp.zeros({ x:size(1) - done, weights:size(3) })
  return tp.cat(parts, 1)
end

local function long(list) return tp.tensor(list, { dtype = "int64" }) end

testing.each_device(function()
  describe("grouped_matmul", function()
    it("equals a product for each group, with empty groups and rows to spare", function()
      tp.seed(1)
      for _, counts in ipairs({ { 3, 3, 3, 2 }, { 0, 10, 0, 0 }, { 1, 4, 1, 4 }, { 0, 0 }, { 7 }, { 0, 1, 2 } }) do
        local x, weights = tp.randn({ 12, 3 }), tp.randn({ #counts, 3, 5 })
        assert.close(tp.grouped_matmul(x, weights, long(counts)), one_by_one(x, weights, counts))
      end
      local x, weights = tp.randn({ 2, 3 }), tp.randn({ 5, 4, 3 }):transpose(2, 3)
      assert.close(tp.grouped_matmul(x, weights, long({ 0, 1, 0, 0, 1 })), one_by_one(x, weights, { 0, 1, 0, 0, 1 }))
      assert.same({ 0, 4 }, tp.grouped_matmul(tp.zeros({ 0, 3 }), weights, long({ 0, 0, 0, 0, 0 })):shape())
    end)

    it("has both gradients, and one trace for any counts", function()
      local x, weights = tp.randn({ 7, 3 }, { requires_grad = true }), tp.randn({ 3, 3, 2 }, { requires_grad = true })
      assert.gradients_match(tp.grouped_matmul, { x, weights, long({ 4, 0, 2 }) })
      local compiled = tp.compile(function(...) return tp.no_grad(tp.grouped_matmul, ...) end)
      for _, counts in ipairs({ { 4, 0, 2 }, { 0, 7, 0 } }) do
        assert.close(compiled(x, weights, long(counts)), one_by_one(x, weights, counts))
      end
      assert.equal(1, compiled.traces)
    end)

    it("composes what no routine takes, such as integers", function()
      local x, weights = tp.randint(-3, 4, { 12, 3 }), tp.randint(-3, 4, { 4, 3, 5 })
      for _, counts in ipairs({ { 3, 3, 3, 2 }, { 0, 10, 0, 0 } }) do
        assert.close(tp.grouped_matmul(x, weights, long(counts)), one_by_one(x:float(), weights:float(), counts))
      end
      assert.error_matches(function() tp.grouped_matmul(x, weights, long({ 13, 0, 0, 0 })):totable() end, "counts sum")
    end)

    it("has second derivatives", function()
      local x, weights = tp.randn({ 5, 3 }, { requires_grad = true }), tp.randn({ 3, 3, 2 }, { requires_grad = true })
      local function of_penalty(y)
        local grads = tp.grad(y:sin():sum(), { x, weights }, { create_graph = true })
        return tp.grad(grads[1]:square():sum() + grads[2]:square():sum(), { x, weights })
      end
      local found = of_penalty(tp.grouped_matmul(x, weights, long({ 2, 0, 2 })))
      for i, expected in ipairs(of_penalty(one_by_one(x, weights, { 2, 0, 2 }))) do
        assert.close(found[i], expected, { rtol = 1e-4, atol = 1e-4 })
      end
    end)

    it("keeps a NaN within its row", function()
      local x = tp.tensor({ { 0 / 0 }, { 1 }, { 0 / 0 } })
      local weights = tp.ones({ 2, 1, 1 }, { requires_grad = true })
      local y = tp.grouped_matmul(x, weights, long({ 1, 1 }))
      assert.same({ { 1 }, { 0 } }, y:narrow(1, 2, 2):totable())
      assert.equal(1, tp.grad(y:sum(), { weights })[1][2]:item())
    end)

    it("refuses counts that cannot be, and shapes that do not fit", function()
      local x, weights = tp.ones({ 4, 3 }), tp.ones({ 2, 3, 2 })
      for _, counts in ipairs({ { 3, 2 }, { -1, 2 } }) do
        assert.error_matches(function() tp.grouped_matmul(x, weights, long(counts)):totable() end, "counts sum")
      end
      assert.error_matches(function() tp.grouped_matmul(x, weights, long({ 4 })) end, "expected %(rows, k%)")
      assert.error_matches(function() tp.grouped_matmul(x, weights, tp.ones({ 2 })) end, "must be integers")
    end)
  end)
end)

local compiles = tp.cuda.version("nvrtc") and it or pending

compiles("on Hopper, tp.grouped_matmul warns of sizes that its kernel cannot take", function()
  local function printed(n)
    return support.succeed({ support.command, "-e", ([[
      local x, weights = tp.ones({ 4, 8 }):bfloat16(), tp.ones({ 2, 8, %d }):bfloat16()
      tp.explain(tp.grouped_matmul, x, weights, tp.tensor({ 1, 3 }):long(), { target = "sm_90" })]]):format(n) })
  end
  assert.equal("", printed(16))
  assert.matches("composed of ordinary ops.*multiples of 8", printed(12))
end)
