local launch = require "spec.mpi.launch"
local testing = require "taper.testing"

local JOB = [[
local tp, testing = require "taper", require "taper.testing"
tp.set_default_device(...)
local dist, close = tp.dist, testing.close
local rank, size = dist.rank(), dist.size()

local function values(of, dtype)
  return (tp.arange(0, 2 * size):view({ 2, size }):t() * (1 - 2 * (of % 2)) + of):to(dtype)
end

local function all(x)
  dist.barrier()
  return {
    sum = dist.all_reduce(x),
    mean = dist.all_reduce(x, { op = "mean" }),
    max = dist.all_reduce(x, { op = "max" }),
    min = dist.all_reduce(x, { op = "min" }),
    last = dist.broadcast(x, { root = size - 1 }),
    gathered = dist.all_gather(x),
    share = dist.reduce_scatter(x),
    input = x + 0,
  }
end

for _, dtype in ipairs({ "float32", "bfloat16", "float64", "int32" }) do
  local each = {}
  for of = 0, size - 1 do
    each[of + 1] = values(of, dtype)
  end
  each = tp.stack(each)
  local compiled = tp.compile(all)
  for _, run in ipairs({ all, compiled, compiled }) do
    local x = values(rank, dtype)
    local got = run(x)
    testing.identical(got.sum, each:sum(1))
    close(got.mean, each:sum(1) / size)
    testing.identical(got.max, each:amax(1))
    testing.identical(got.min, each:amin(1))
    testing.identical(got.last, each[size])
    testing.identical(got.gathered, each)
    close(got.share, each:sum(1):narrow(1, rank + 1, 1))
    close(got.input, each[rank + 1])
    close(x, each[rank + 1])
  end
end

local x, total = tp.ones({ size }, { requires_grad = true }), size * (size + 1) / 2
local function gradient(y) return tp.grad((y * (rank + 1)):sum(), x)[1] end
close(gradient(dist.all_reduce(x)), tp.full({ size }, total))
close(gradient(dist.all_gather(x)), tp.full({ size }, total))
close(gradient(dist.broadcast(x)), tp.full({ size }, rank == 0 and total or 0))
close(gradient(dist.reduce_scatter(x, { op = "mean" })), tp.arange(1, size + 1) / size)
print(("rank %d of %d agrees"):format(rank, size))
]]

testing.each_device(function(device)
  it("collectives give their values and gradients, eager and compiled", function()
    local ranks = device == "cpu" and 3 or 2
    local output = launch.succeed(ranks, JOB, device)
    for rank = 0, ranks - 1 do
      assert.matches(("rank %d of %d agrees"):format(rank, ranks), output)
    end
  end)
end)
