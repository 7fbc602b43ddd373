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

local function many()
  local counts = {}
  for group = 1, 40 do
    counts[group] = group * 37 % 301
  end
  return counts
end

-- rows, k, n, counts
local CASES = {
  { 700, 256, 256, { 0, 128, 1, 0, 257, 15, 64, 200, 0 } },
  { 333, 72, 40, { 100, 33, 200 } },
  { 90, 8, 136, { 0, 0 } },
  { 6400, 256, 512, many() },
}

testing.each_device(function(device)
  for _, case in ipairs(CASES) do
    local rows, k, n, counts = unpack(case)
    it(("multiplies %d rows by %d matrices of %d x %d, with both gradients"):format(rows, #counts, k, n), function()
      local function new(...) return tp.randint(-1, 2, { ... }, { dtype = "float32", device = "cpu" }) end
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
  end
end)
