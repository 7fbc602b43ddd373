local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local cuda = tp.cuda

describe("the CUDA runtime", function()
  it("refuses the CPU and unknown libraries", function()
    assert.error_matches(function() cuda.properties("cpu") end, "cpu is not a GPU")
    assert.error_matches(function() cuda.version("cufft") end, "unknown library 'cufft'")
    assert.error_matches(function() cuda.set_stream({}) end, "expected a stream")
  end)

  testing.on_device("cuda", function()
    it("describes the device", function()
      local properties = cuda.properties()
      assert.matches("%a", properties.name)
      assert.is_true(properties.arch >= 80 and properties.sm_count > 0 and properties.shared_per_block > 48 * 1024)
      assert.is_true(properties.free_bytes > 0 and properties.free_bytes < properties.total_bytes)
    end)

    it("copies more than its staging ring holds, in pieces of any size", function()
      local sizes, sent, arrived = { 1, 255, 2 ^ 21 - 300, 700, 17 * 2 ^ 20 + 3, 5 }, {}, {}
      for i, size in ipairs(sizes) do
        sent[i] = (("piece %d;"):format(i) .. ("."):rep(243)):rep(math.ceil(size / 251)):sub(1, size)
        arrived[i] = tp.frombytes(sent[i], "uint8", { size }):to("cuda")
      end
      for i in ipairs(sizes) do
        assert.is_true(arrived[i]:tobytes() == sent[i])
      end
    end)

    it("keeps many reads pending at once", function()
      local reads = {}
      for i = 1, 300 do
        reads[i] = tp.tensor({ i }):item_async()
      end
      for i = 300, 1, -1 do
        assert.equal(i, reads[i]:get())
      end
    end)

    it("survives running out of memory #nosanitize", function()
      local too_much = { 2 * cuda.properties().total_bytes }
      assert.error_matches(function() tp.empty(too_much, { dtype = "uint8" }) end, "out of memory on cuda:0")
      assert.equal(3, tp.tensor({ 3 }):item())
    end)

    it("orders work across a change of stream, and changes back after an error", function()
      local first, other = cuda.current_stream(), cuda.Stream()
      local x = tp.ones({ 256, 256 })
      local y = x:matmul(x)
      local z = cuda.stream(other, function()
        assert.is_true(cuda.current_stream() == other and other ~= first)
        return y:matmul(x) + 1
      end)
      assert.identical(z, tp.full({ 256, 256 }, 65537))
      assert.error_matches(function() cuda.stream(other, error, "stop") end, "stop")
      assert.is_true(cuda.current_stream() == first)
      assert.error_matches(function() cuda.set_stream(cuda.Stream({ handle = 0 })) end, "legacy stream")
    end)

    it("times work with events", function()
      local start, finish, x = cuda.Event(), cuda.Event(), tp.ones({ 64, 64 })
      assert.error_matches(function() start:elapsed_time(finish) end, "record both events")
      start:record()
      x:matmul(x)
      assert.is_true(start:elapsed_time(finish:record()) > 0)
      assert.is_true(finish:query())
      assert.error_matches(tp.compile(function() start:record() end), "cannot be part of a compiled function")
    end)

    it("replays a graph with new inputs, on any stream", function()
      local weight = tp.eye(16) * 2
      local step = tp.compile(function(x) return (x:matmul(weight) + 1):matmul(weight):cumsum(2) end)
      for i = 1, 8 do
        local result = cuda.stream(i % 2 == 0 and cuda.Stream() or cuda.current_stream(), step, tp.full({ 4, 16 }, i))
        assert.equal(16 * (4 * i + 2), result[{ 4, 16 }]:item())
      end
    end)

    it("says so when the GPUs are hidden #nosanitize", function()
      local script = 'print(require("taper").cuda.is_available())'
      local output = support.run({ "env", "CUDA_VISIBLE_DEVICES=", support.command, "-e", script })
      assert.matches("sees no GPU; check CUDA_VISIBLE_DEVICES", output)
    end)
  end)
end)
