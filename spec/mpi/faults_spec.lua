local launch = require "spec.mpi.launch"
local support = require "spec.support"
local testing = require "taper.testing"

-- The timeout is set once all have started, which can take longer.
local PRELUDE = [[
local ffi, tp = require "ffi", require "taper"
ffi.cdef "unsigned sleep(unsigned seconds); void _exit(int status);"
tp.set_default_device(...)
local dist, rank, x = tp.dist, tp.dist.rank(), tp.ones({ 4 })
local last = rank == dist.size() - 1
local step = tp.compile(function() return dist.all_reduce(x) end)
step():sum():item()
dist.barrier()
]]

testing.each_device(function(device)
  local ranks = device == "cpu" and 3 or 2

  local function assert_ends(source, ...)
    local output, status = launch.taper(ranks, support.file("job.lua", PRELUDE .. source), device)
    assert.is_true(status ~= 0 and status ~= 124, output)
    for _, message in ipairs({ ... }) do
      assert.matches(message, output)
    end
  end

  it("a rank that hangs is named, with the collective that it missed", function()
    assert_ends([[
      dist.set_timeout(1)
      if last then ffi.C.sleep(100) end
      step():sum():item()
    ]], ("rank %d has not come to .* in 1 seconds"):format(ranks - 1),
      device == "cpu" and "all_reduce %(sum%) of 4 float32" or "a compiled function with 1 collectives")
  end)

  it("a rank that vanishes is named, though the launcher lets the others live", function()
    assert_ends("dist.set_timeout(1) if last then ffi.C._exit(0) end step()",
      ("rank %d has not come"):format(ranks - 1))
  end)

  it("ranks that call different collectives fail at once, and say which", function()
    assert_ends("if last then dist.broadcast(x) else dist.all_reduce(x, { op = 'max' }) end",
      "different collectives", "broadcast from rank 0 of 4 float32", "all_reduce %(max%) of 4 float32")
  end)

  it("ranks whose tensors differ in size fail at once", function()
    assert_ends("dist.all_reduce(tp.ones({ last and 5 or 6 }))", "of 5 float32", "of 6 float32")
  end)

  it("a rank that ends early is named", function()
    assert_ends("if not last then step() end", ("rank %d at the end of its program"):format(ranks - 1))
  end)

  it("a rank may work on alone for longer than the timeout", function()
    assert.matches("done alone", launch.succeed(ranks, PRELUDE .. [[
      dist.set_timeout(0.5)
      if rank == 0 then ffi.C.sleep(1) print("done alone") end
    ]], device))
  end)
end)

testing.on_device("cuda", function(device)
  -- The last rank's host launches the step, but its GPU is busy for ten seconds first.
  local function output_when_busy(timeout, ending)
    local output, status = launch.taper(2, support.file("job.lua", PRELUDE .. ([[
      local spin = tp.kernel({ name = "spin", source = [=[
        __global__ void spin(float *x) { for (long long end = clock64() + *x * 2e10; clock64() < end;); }]=] })
      spin({ grid = 1, block = 1 }, x * 0)
      dist.barrier()
      dist.set_timeout(%d)
      if last then spin({ grid = 1, block = 1 }, x) end
      local sum = step()
      %s
      sum:totable()
    ]]):format(timeout, ending)), device)
    assert.is_true(status ~= 0 and status ~= 124, output)
    return output
  end

  it("a collective that a GPU never reaches ends the job", function()
    assert.matches("a compiled function with 1 collectives .* has not finished in 2 seconds", output_when_busy(2, ""))
  end)

  it("a peer that is lost inside a collective ends the job before the timeout", function()
    assert.matches("1 collectives .* has failed: NCCL", output_when_busy(100, "if last then ffi.C._exit(0) end"))
  end)

  it("ranks capture once, and again together when one has new addresses", function()
    launch.succeed(2, PRELUDE .. [[
      local sum, kept = tp.compile(function(big) return dist.all_reduce(big) end), {}
      for i = 1, 8 do
        kept[i] = sum(tp.full({ 2 ^ 19 }, i))
        assert(kept[i][7]:item() == 2 * i)
        if last then kept[-i] = tp.empty({ 2 ^ 19 }) end
      end
      assert(sum:stats().captures == 1)
      if last then x.data = tp.full({ 4 }, 2) end
      for _ = 1, 3 do
        assert(step()[1]:item() == 3)
      end
      assert(last or step:stats().captures == 2)
    ]], device)
  end)
end)

describe("TAPER_DIST_TIMEOUT", function()
  local function with(value)
    local job = support.file("job.lua", [[
      local ffi = require "ffi"
      ffi.cdef "unsigned sleep(unsigned); int setenv(const char *, const char *, int);"
      ffi.C.setenv("TAPER_DIST_TIMEOUT", ..., 1)
      local dist = require "taper.dist"
      if dist.rank() == 1 then ffi.C.sleep(100) end
      dist.barrier()
    ]])
    return (launch.taper(2, job, value))
  end

  it("limits the wait for a rank that never joins", function()
    assert.matches("the start of MPI has not finished in 0.5 seconds", with("0.5"))
  end)

  it("must be a number", function() assert.matches('seconds, not "10m"', with("10m")) end)
end)
