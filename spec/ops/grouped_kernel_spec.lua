-- tp.grouped_matmul's routines at sizes that reach their edges. Small whole numbers make every sum exact.
local testing = require "taper.testing"
local tp = require "taper"

local function reference(x, weights, counts)
  local parts, start = {}, 1
  for group, count in ipairs(counts) do
    parts[group], start = x:narrow(1, start, count):matmul(weights[group]), start + count
  end
  parts[#parts + 1] = tp.zeros({ #x - start + 1, weights:size(3) }, { device = "cpu" })
  return tp.cat(parts)
end

local function with_gradients(multiply, x, weights, counts, grad)
  x, weights = x:detach():requires_grad_(), weights:detach():requires_grad_()
  local y = multiply(x, weights, counts)
  return y:detach(), unpack(tp.grad(y, { x, weights }, { grad_outputs = grad:type_as(y) }))
end

local function lowered(...) return tp.amp.autocast({}, tp.grouped_matmul, ...) end

---Mostly zeros, so that even a product of two sums is exact in bfloat16.
local function new(...) return (0.45 * tp.randn({ ... }, { device = "cpu" })):round():clamp(-1, 1) end

local function many()
  local counts = {}
  for group = 1, 40 do
    counts[group] = group * 37 % 301
  end
  return counts
end

local FUSED = { tile = { 128, 128, 64 }, cluster = { 2, 1, 1 }, schedule = "tma_pingpong", epilogue_schedule = "tma" }

-- rows, k, n, counts
local CASES = {
  { 700, 256, 256, { 0, 128, 1, 0, 257, 15, 64, 200, 0 } },
  { 333, 72, 40, { 100, 33, 200 } },
  { 90, 8, 136, { 0, 0 } },
  { 6400, 256, 512, many() },
  { 9000, 136, 264, { 3, 8000, 0, 0, 70, 900 } },
}

testing.each_device(function(device)
  before_each(function() tp.seed(1) end)

  for _, case in ipairs(CASES) do
    local rows, k, n, counts = unpack(case)
    it(("multiplies %d rows by %d matrices of %d x %d, with both gradients"):format(rows, #counts, k, n), function()
      local x, grad, sizes, used = new(rows, k), new(rows, n), tp.tensor(counts, { dtype = "int64" }), 0
      for _, count in ipairs(counts) do
        used = used + count
      end
      for _, weights in ipairs({ new(#counts, k, n), new(#counts, n, k):transpose(2, 3) }) do
        local expected = { with_gradients(reference, x, weights, counts, grad) }
        local spoilt = { x:clone(), grad:clone() } -- no group may see the rows past the last
        spoilt[1]:narrow(1, used + 1, rows - used):fill_(0 / 0)
        spoilt[2]:narrow(1, used + 1, rows - used):fill_(math.huge)
        local laid_out = tp.empty_like(weights:transpose(2, 3):contiguous(), { device = device }):transpose(2, 3)
        laid_out = weights:is_contiguous() and weights:to(device) or laid_out:copy_(weights)
        for _, run in ipairs({ with_gradients, tp.compile(with_gradients) }) do
          local found = { run(lowered, spoilt[1]:to(device), laid_out, sizes, spoilt[2]:to(device)) }
          assert.close(found[1], expected[1]:to("bfloat16"), { atol = 0 })
          assert.close(found[2], expected[2], { atol = 0 })
          assert.close(found[3], expected[3], { atol = 0 })
        end
      end
    end)

    it(("takes %d gathered rows of %d, and gives %d columns to an epilogue"):format(rows, k, n), function()
      local index = tp.randint(0, 50, { rows }, { device = "cpu" })
      local function step(multiply, x, grad, added, picks, weights, sizes)
        local y, of_x, of_weights = with_gradients(multiply, x[picks], weights, sizes, grad[picks])
        local _, _, alone = with_gradients(multiply, (x[picks] + 1):to(x:dtype()), weights, sizes, grad[picks])
        local z = y:relu() + added
        local sums = { z:float():sum(1), z:float():amin(), (of_weights:float() * 2):sum(3) }
        return z, of_x, alone, z:to("int8"):t():contiguous(), unpack(sums)
      end
      local function half(x) return x:to("bfloat16"):to(device) end
      local x, grad, added = new(50, k + 8), new(50, n), new(rows, n)
      for _, weights in ipairs({ new(#counts, k, n), new(#counts, n, k):transpose(2, 3) }) do
        local expected = { step(reference, x:narrow(2, 9, k), grad, added, index, weights, counts) }
        local laid_out = weights:is_contiguous() and weights:to(device)
          or weights:transpose(2, 3):to(device):transpose(2, 3)
        tp.gemm.set_epilogues(FUSED)
        finally(function() tp.gemm.set_epilogues(true) end)
        local found = { tp.compile(step)(lowered, half(x):narrow(2, 9, k), half(grad), half(added), index:to(device),
          laid_out, tp.tensor(counts, { dtype = "int64" })) }
        for i = 1, #expected do
          assert.close(found[i], expected[i]:to(found[i]:dtype()), { atol = 0 })
        end
      end
    end)
  end

  it("runs a gated activation inside its products, forward and backward, with a factor for each row", function()
    local counts, rows, k, hidden = { 0, 300, 1, 0, 129, 500 }, 1000, 136, 200
    local function step(multiply, x, up, down, factors, grad, picks, sizes)
      up, factors = up:detach():requires_grad_(), factors:detach():requires_grad_()
      local halves = multiply(x[picks], up:transpose(2, 3), sizes):chunk(2, 2)
      local gated = (halves[1]:clamp(-0.5, 1.5) * halves[2] * factors):to(x:dtype())
      local y = multiply(gated, down:transpose(2, 3), sizes)
      return y:detach(), unpack(tp.grad(y, { up, factors }, { grad_outputs = grad[picks] }))
    end
    local x, up, down = new(50, k), new(#counts, 2 * hidden, k), new(#counts, k, hidden)
    local factors, grad, picks = new(rows, 1), new(50, k), tp.randint(0, 50, { rows }, { device = "cpu" })
    local expected = { step(reference, x, up, down, factors, grad, picks, counts) }
    tp.gemm.set_epilogues(FUSED)
    finally(function() tp.gemm.set_epilogues(true) end)
    local function half(values) return values:to("bfloat16"):to(device) end
    local given = { lowered, half(x), up:to(device), down:to(device), factors:to(device), half(grad), picks:to(device),
      tp.tensor(counts, { dtype = "int64" }) }
    for i, found in ipairs({ tp.compile(step)(unpack(given)) }) do
      assert.close(found, expected[i]:to(found:dtype()), { atol = 0 })
    end
  end)

  it("stores its result's transpose in bytes, wherever the groups start and end", function()
    local counts = { 128, 208, 5, 0, 299, 300 }
    local x, weights = new(1024, 72), new(#counts, 72, 136)
    tp.gemm.set_epilogues(FUSED)
    finally(function() tp.gemm.set_epilogues(true) end)
    local flipped, sums = tp.compile(function(...)
      local y, bytes = lowered(...), tp.empty({ 136, 1024 }, { dtype = "int8" })
      bytes:t():copy_(y:to("int8"))
      return bytes, y:float():sum(1)
    end)(x:to(device), weights:to(device), tp.tensor(counts, { dtype = "int64" }))
    local expected = reference(x, weights, counts)
    assert.close(flipped:float(), expected:t(), { atol = 0 })
    assert.close(sums, expected:sum(1), { atol = 0 })
  end)

  it("keeps a NaN in one matrix from the other groups", function()
    local weights = tp.ones({ 3, 72, 64 })
    weights[2]:fill_(0 / 0)
    local y = lowered(tp.ones({ 30, 72 }), weights, tp.tensor({ 10, 10, 10 }, { dtype = "int64" }))
    assert.same({ 72, 72 }, { y:narrow(1, 1, 10):mean():item(), y:narrow(1, 21, 10):mean():item() })
  end)
end)
