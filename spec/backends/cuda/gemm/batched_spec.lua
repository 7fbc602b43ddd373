-- Batches of products, and products of a matrix with its transpose, on our kernel.
local exact = require "spec.backends.cuda.gemm.exact"
local testing = require "taper.testing"
local tp = require "taper"

local function stack(count, rows, columns, layout)
  if layout == "column" then return stack(count, columns, rows):transpose(2, 3) end
  return exact.matrix(count * rows, columns, "bfloat16"):view({ count, rows, columns })
end

local function names(steps)
  local list = {}
  for i, step in ipairs(steps) do
    list[i] = step.source and step.source:match("TP_GEMM_NAME (%S+)") or step.name
  end
  return table.concat(list, " ")
end

---The compiled function gives the bits of eager code, and runs the kernel of this name.
local function check(kernel, fn, ...)
  local compiled = tp.compile(fn)
  assert.matches(kernel, names(tp.explain(compiled, ...).steps))
  local expected = { fn(...) }
  for i, actual in ipairs({ compiled(...) }) do
    assert.close(actual, expected[i], { rtol = 0, atol = 0 })
  end
end

local function added(a, b, c) return 0.5 * c + a:matmul(b) end

local function folded(a, b)
  local y = a:matmul(b):float()
  return y:amax(3), y:sum({ 1, 2 }), y:amin()
end

local function gram(x) return x:matmul(x:transpose(-2, -1)) end

describe("a batch of products", function()
  local compiles = tp.cuda.version("nvrtc") and it or pending

  compiles("takes an epilogue, unless its matrices are small", function()
    for side, expected in pairs({ [256] = "^batched_gemm_%S+$", [64] = "^matmul pointwise" }) do
      local a = stack(34, side, side)
      assert.matches(expected, names(tp.explain(added, a, a:clone(), a:clone(), { target = "sm_90" }).steps))
    end
  end)

  testing.on_device("cuda", function()
    local hopper = tp.cuda.properties().arch == 90 and it or pending

    for _, a_layout in ipairs({ "row", "column" }) do
      for _, b_layout in ipairs({ "row", "column" }) do
        hopper(("keeps its matrices apart, as %s times %s"):format(a_layout, b_layout), function()
          local a, b = stack(27, 264, 200, a_layout), stack(27, 200, 328, b_layout)
          a[4]:fill_(0 / 0)
          b[6]:fill_(0 / 0)
          check("^batched_gemm", added, a, b, stack(27, 264, 328))
        end)
      end
    end

    hopper("shares an operand, skips rows between matrices, and folds", function()
      local a, b = stack(23, 300, 64):narrow(2, 1, 260), stack(1, 64, 384)
      check("^batched_gemm", folded, a, b)
    end)

    hopper("runs on our kernel when it fills the device #nosanitize", function()
      check("^batched_gemm", tp.matmul, stack(12, 1024, 72), stack(12, 72, 768))
    end)

    hopper("computes half of a symmetric result #nosanitize", function()
      check("^symmetric_gemm_bf16_192", gram, stack(12, 768, 200))
      check("^symmetric_gemm", gram, stack(12, 712, 200, "column"))
      check("^symmetric_gemm_bf16_128", gram, stack(1, 1912, 64)[1])
    end)

    hopper("keeps to half where its epilogue is symmetric too #nosanitize", function()
      local function polynomial(x, other)
        local square = gram(x)
        return (gram(square) + 2 * (other or square)) * x[{ 1, 1, 1 }]
      end
      local x = stack(12, 712, 8)
      check("^symmetric_gemm%S+ symmetric_gemm%S+$", polynomial, x)
      check("^symmetric_gemm%S+ batched_gemm%S+$", polynomial, x, stack(12, 712, 712))
    end)

    hopper("takes no other product for a symmetric one #nosanitize", function()
      local x = stack(17, 768, 768)
      check("^batched_gemm", function(y) return y:matmul(y) end, x)
      check("^batched_gemm", function(y) return y:narrow(1, 1, 16):matmul(y:narrow(1, 2, 16):transpose(2, 3)) end, x)
    end)

    hopper("gives Muon the step of one matrix at a time #nosanitize", function()
      local function step(compile)
        tp.seed(1)
        local parameters = {}
        for i = 1, 24 do
          parameters[i] = tp.nn.Parameter(tp.zeros(i % 2 == 0 and { 768, 1024 } or { 1280, 768 }))
          parameters[i].grad = tp.randn(parameters[i]:shape())
        end
        local optimizer = tp.optim.Muon(parameters, { lr = 1 })
        compile(function() optimizer:step() end)()
        return parameters
      end
      local eager = step(function(fn) return fn end)
      for i, p in ipairs(step(tp.compile)) do
        assert.is_true(((p - eager[i]):norm() / eager[i]:norm()):item() < 0.03)
      end
    end)
  end)
end)
