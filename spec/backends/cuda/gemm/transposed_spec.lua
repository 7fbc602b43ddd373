local exact = require "spec.backends.cuda.gemm.exact"
local operand = require "taper.amp.operand"
local testing = require "taper.testing"
local tp = require "taper"

local function config(n, down, across, out, epilogue)
  return {
    a = "e5m2", b = "e4m3", a_layout = "column", out = out, tile = { 128, n, 128 }, cluster = { down, across, 1 },
    schedule = "tma_cooperative", epilogue_schedule = epilogue, tile_scheduler = "stream_k",
    watchdog = not exact.RACECHECK,
  }
end

local function weight_gradient(x, weight, grad)
  local y = tp.amp.autocast({ dtype = "bfloat16", recipe = "fp8" }, tp.linear, x, weight)
  return tp.grad(y, { weight }, { grad_outputs = grad })[1]
end

-- The shapes that are transposed for a layer from 256 features to 1,024.
local function transposes(rows)
  local x, grad = tp.empty({ rows, 256 }, { dtype = "bfloat16" }), tp.empty({ rows, 1024 }, { dtype = "bfloat16" })
  local weight, shapes = tp.empty({ 1024, 256 }):requires_grad_(), {}
  for _, step in ipairs(tp.explain(weight_gradient, x, weight, grad, { target = "sm_90" }).steps) do
    if step.schedule == "tile" then shapes[#shapes + 1] = step.shape end
  end
  table.sort(shapes)
  return shapes
end

describe("an FP8 product whose a is column-major", function()
  after_each(function() tp.gemm.set_automatic(true) end)

  local compiles = tp.cuda.version("nvrtc") and it or pending
  compiles("spares a large gradient its transposed copy, unless cuBLASLt is asked for", function()
    assert.same({ "4096x256" }, transposes(4096))
    assert.same({ "512x1024", "512x256" }, transposes(512))
    tp.gemm.set_automatic(false)
    assert.same({ "4096x1024", "4096x256" }, transposes(4096))
  end)

  testing.on_device("cuda", function()
    local hopper = tp.cuda.properties().arch == 90 and it or pending

    hopper("is exact in each width of tile, at any size #noracecheck", function()
      for _, one in ipairs({
        config(256, 2, 1, "float32", "tma"), config(192, 1, 2, "bfloat16", "tma"),
        config(128, 2, 2, "float32", "direct"), config(64, 1, 1, "float16", "tma"),
      }) do
        for _, sizes in ipairs({ { 16, 8, 16 }, { 1008, 520, 4112 }, { 4208, 1544, 400 } }) do
          exact.check(one, sizes[1], sizes[2], sizes[3], true)
        end
      end
    end)

    hopper("gives a layer the weight's gradient that cuBLASLt does, eager and compiled #nosanitize", function()
      for _, sizes in ipairs({ { 4100, 200, 1030 }, { 4096, 1152, 1024 } }) do
        local rows, inputs, outputs = unpack(sizes)
        local x, grad = tp.randn({ rows, inputs }):bfloat16(), tp.randn({ rows, outputs }):bfloat16()
        local weight = tp.randn({ outputs, inputs }):requires_grad_()
        tp.gemm.set_automatic(false)
        local expected = weight_gradient(x, weight, grad)
        tp.gemm.set_automatic(true)
        for _, run in ipairs({ weight_gradient, tp.compile(weight_gradient) }) do
          assert.close(run(x, weight, grad), expected, { rtol = 0, atol = 1e-3 * rows ^ 0.5 })
        end
      end
    end)

    hopper("is exact with epilogues of every kind", function()
      local a, b = exact.matrix(2064, 1280, "e5m2", "column"), exact.matrix(1024, 1280, "e4m3")
      local x = exact.matrix(2064, 1024, "bfloat16")
      local function ending(product)
        local y = (product + x) * x:narrow(2, 3, 1)
        local flipped = tp.empty({ y:size(2), y:size(1) }, { dtype = "e5m2" })
        flipped:t():copy_(y:to("e5m2"))
        return y, flipped:float(), y:float():sum(1), y:float():amax(2), y:float():abs():max()
      end
      local fused = tp.compile(function() return ending(operand.multiply({ data = a }, { data = b }, "bfloat16")) end)
      tp.gemm.set_epilogues(config(128, 2, 1, "bfloat16", "tma"))
      finally(function() tp.gemm.set_epilogues(true) end)
      local expected = { ending(a:float():matmul(b:float():t()):bfloat16()) }
      for i, actual in ipairs({ fused() }) do
        assert.close(actual, expected[i], { rtol = 0, atol = 0 })
      end
      assert.equal(0, fused:stats().calls)
    end)
  end)
end)
