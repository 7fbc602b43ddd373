local guards = require "taper.internal.guards"
local testing = require "taper.testing"
local tp = require "taper"

local function field(list, name)
  local values = {}
  for i, item in ipairs(list) do
    values[i] = item[name]
  end
  return values
end

local function mlp(x, up, down) return ((x:matmul(up) + 1):relu():matmul(down) * 2):tanh() end
local function mlp_inputs() return tp.randn({ 64, 32 }), tp.randn({ 32, 128 }), tp.randn({ 128, 32 }) end

describe("tp.explain", function()
  testing.each_device(function(device)
    it("says which ops fused into which kernel, in order, and why a group ended", function()
      local found = tp.explain(mlp, mlp_inputs())
      assert.same({ "call", "kernel", "call", "kernel" }, field(found.steps, "kind"))
      assert.same({ { "add", "relu" }, { "mul", "tanh" } }, field(found.kernels, "ops"))
      assert.is_string(found.kernels[1].ended)
      assert.is_nil(found.kernels[2].ended)
      assert.equal(2 * 64 * 32 * 128, found.steps[1].flops)
      assert.equal(2 * 64 * 128 * 4, found.kernels[1].bytes)
      assert.matches(found.kernels[2].name, found:source(4), 1, true)
      assert.matches("^6 ops in 2 kernels and 2 other steps, for " .. device .. ".*ops: add relu\n", tostring(found))
    end)

    it("gives a memory plan whose live buffers do not overlap", function()
      local found = tp.explain(mlp, mlp_inputs())
      assert.same({ 0, 64 * 128 * 4, 1, 2 }, { found.buffers[1].offset, found.buffers[1].bytes, found.buffers[1].first,
        found.buffers[1].last })
      for i, a in ipairs(found.buffers) do
        assert.is_true(a.offset + a.bytes <= found.arena_bytes)
        for _, b in ipairs({ unpack(found.buffers, i + 1) }) do
          assert.is_true(b.first >= a.last or a.offset + a.bytes <= b.offset or b.offset + b.bytes <= a.offset)
        end
      end
      assert.matches("32.0 KiB +1%-2 +matmul", found:memory())
    end)

    it("runs nothing, and leaves a compiled function its trace", function()
      local x, state = tp.zeros({ 4 }), { calls = 0 }
      local step = tp.compile(function()
        guards.set(state, "calls", 1)
        x:add_(1)
      end)
      tp.explain(step)
      assert.same({ 0, 0 }, { x:sum():item(), state.calls })
      step()
      assert.same({ 4, 1, 1 }, { x:sum():item(), state.calls, step:stats().traces })
    end)

    it("explains eager code launch by launch", function()
      local found = tp.explain(function(x) return (x + 1):exp() + 1 end, tp.ones({ 1e5 }), { eager = true })
      assert.same({ { "add" }, { "exp" }, { "add" } }, field(found.kernels, "ops"))
      assert.equal(found:source(1), found:source(3))
      assert.error_matches(function() found:memory() end, "no memory plan")
    end)

    it("names layers and ranges", function()
      local model = tp.nn.Sequential(tp.nn.Linear(4, 4), tp.nn.ReLU())
      local function loss(x) return tp.probe.range("loss\n", tp.matmul, model(x), x) end
      local found = tp.explain(loss, tp.ones({ 4, 4 }))
      assert.same({ "1", "loss\n" }, { found.steps[1].place, found.steps[#found.steps].place })
      assert.matches("in loss\\010\n", tostring(found), 1, true)
    end)

    if not tp.cuda.version("nvrtc") then return pending("for a target: NVRTC is missing") end

    it("compiles for a target", function()
      for _, target in ipairs({ "sm_80", "sm_90" }) do
        local found = tp.explain(function(x) return x:softmax(-1) end, tp.ones({ 512, 1000 }), { target = target })
        local kernel = found.kernels[1]
        assert.same({ 1, "row", 0 }, { #found.steps, kernel.schedule, kernel.spill_bytes })
        assert.matches("%.target " .. target, found:ptx())
        assert.matches(("Used %d registers"):format(kernel.registers), kernel.log)
        assert.is_true(kernel.blocks > 1 and kernel.threads >= 32 and kernel.occupancy > 0 and kernel.occupancy <= 1)
      end
    end)

    it("shows a user's kernel among the steps", function()
      local touch = tp.kernel({ name = "touch", source = "__global__ void touch(float *x) { *x = 1; }" })
      local found = tp.explain(function(x) return touch({ grid = { 2, 3 }, block = 64 }, x * 2) + 1 end, tp.ones({ 8 }),
        { target = "sm_90" })
      assert.same({ "touch", 6, 64 }, { found.steps[2].name, found.steps[2].blocks, found.steps[2].threads })
      assert.matches("touch", found:ptx(2))
    end)
  end)

  it("tells its options from the function's arguments", function()
    local x = tp.ones({ 4 })
    assert.equal(1, #tp.explain(function(batch) return batch.x + batch.target end, { x = x, target = x }).kernels)
    assert.error_matches(function() tp.explain(function() end, { traget = "sm_90" }) end, 'unknown option "traget"')
    assert.error_matches(function() tp.explain(x) end, "expected a function")
    assert.error_matches(function() tp.explain(tp.exp, x):ptx() end, 'pass {target = "sm_90"}')
    assert.matches("^Nothing is launched", tostring(tp.explain(function() end)))
  end)
end)
