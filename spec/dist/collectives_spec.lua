local fs = require "taper.io.fs"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local dist = tp.dist

describe("tp.dist in a single process", function()
  testing.each_device(function()
    it("gives copies, eager and compiled", function()
      local x = tp.randn({ 2, 3 }):t()
      local function all()
        return dist.all_reduce(x), dist.broadcast(x), dist.all_gather(x)[1], dist.reduce_scatter(x)
      end
      for _, run in ipairs({ all, tp.compile(all) }) do
        for _, y in ipairs({ run() }) do
          assert.identical(y, x)
          assert.is_not.equal(x:storage_id(), y:storage_id())
        end
      end
    end)
  end)

  it("loads neither MPI nor NCCL", function()
    local model = tp.nn.Linear(2, 1)
    dist.parallel(model):backward(model(tp.ones({ 2 })))
    dist.barrier()
    assert.same({ 0, 1, 0, 1 }, { dist.rank(), dist.size(), dist.local_rank(), model.bias.grad:item() })
    local loaded = fs.read("/proc/self/maps")
    assert.matches("libtaper", loaded)
    assert.is_nil(loaded:find("libmpi") or loaded:find("libnccl"))
  end)

  it("refuses a bad op or root", function()
    assert.error_matches(function() dist.all_reduce(tp.ones({ 1 }), { op = "avg" }) end, 'unknown op "avg"')
    assert.error_matches(function() dist.broadcast(tp.ones({ 1 }), { root = 1 }) end, "no rank 1 among 1")
  end)
end)

describe("tp.dist under srun", function()
  it("reads its place from Slurm's variables", function()
    local code = "local dist = require 'taper.dist' print(dist.rank(), dist.size(), dist.local_rank())"
    local words =
      { "env", "SLURM_STEP_NUM_TASKS=16", "SLURM_PROCID=11", "SLURM_LOCALID=3", support.command, "-e", code }
    assert.equal("11\t16\t3\n", (support.run(words)))
  end)
end)
