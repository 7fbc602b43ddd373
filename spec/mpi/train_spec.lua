local launch = require "spec.mpi.launch"
local support = require "spec.support"
require "taper.testing"

-- usage: LOG BATCH DROPOUT [STOP_AT [FAULT]]; the checkpoint goes beside the log.
local JOB = [[
local tp = require "taper"
require("ffi").cdef "int raise(int signal);"
local log, batch, dropout, stop_at, fault = ...
local out = log .. ".out"
tp.seed(1)
local model = require("taper.models.gpt")("tiny", { layers = 1, width = 16, context = 8, dropout = tonumber(dropout) })
local function misbehave(record)
  if record.step ~= 7 or tp.dist.rank() ~= 1 then return end
  if fault == "kill" then require("ffi").C.raise(9) end
  if fault == "raise" then error("rank one gave up") end
end
tp.train.fit({
  model = model,
  data = tp.data.windows(tp.data.open("docs/layers.md"), { batch = tonumber(batch), length = 8 }),
  optimizer = tp.optim.AdamW(model:parameters(), { lr = 1e-2 }),
  steps = 20,
  clip = 1,
  log = log,
  out = out,
  save_every = 5,
  resume = require("taper.io.fs").stat(out .. "/checkpoint.safetensors") and out,
  stop_at = tonumber(stop_at or ""),
  on_record = misbehave,
})
]]

local function losses(log)
  local list = launch.losses(log)
  assert.equal(20, #list)
  return list
end

describe("tp.train.fit on two ranks", function()
  local job, folder
  before_each(function()
    job, folder = support.file("job.lua", JOB), support.folder()
  end)

  it("gives the losses of one process with the doubled batch, and rank 0 alone reports", function()
    local alone, status = support.taper(job, folder .. "/one", 8, 0)
    assert.equal(0, status, alone)
    local output = launch.succeed(2, JOB, folder .. "/two", 4, 0)
    assert.close(losses(folder .. "/two"), losses(folder .. "/one"), { atol = 1e-4 })
    local function reports(text) return select(2, text:gsub("saved step 20", "")) end
    assert.same({ 1, 1 }, { reports(alone), reports(output) }, output)
  end)

  it("counts every target the same when the ranks ignore different numbers of them", function()
    launch.succeed(2, [[
      local tp = require "taper"
      tp.seed(1)
      local x, y = tp.randn({ 8, 2 }), tp.tensor({ -100, -100, 2, 1, 1, -100, 0, 0 }, { dtype = "int64" })
      for _, parts in ipairs({ 1, 2 }) do
        local model = tp.nn.Linear(2, 3)
        tp.dist.parallel(model)
        local loss = tp.nn.cross_entropy(model(x), y)
        local stepped = model.weight - tp.grad(loss, model.weight)[1]
        local result = tp.train.fit({
          model = model, optimizer = tp.optim.SGD(model:parameters(), { lr = 1 }), accumulate = parts, steps = 1,
          data = tp.data.batches({ x, y }, { batch = 4 / parts, shuffle = false }),
        })
        assert(math.abs(result.history[1].loss - loss:item()) < 1e-6)
        assert((model.weight - stepped):abs():amax():item() < 1e-6)
      end
    ]])
  end)

  it("ends promptly when a rank raises or is killed, and resumes as if unbroken", function()
    launch.succeed(2, JOB, folder .. "/whole", 4, 0.1)
    for fault, message in pairs({ raise = "rank one gave up", kill = "signal 9" }) do
      local log = folder .. "/" .. fault
      launch.succeed(2, JOB, log, 4, 0.1, 3)
      local start = os.time()
      local output, status = launch.taper(2, job, log, 4, 0.1, 20, fault)
      assert.is_true(status ~= 0 and os.time() - start < 30, output)
      assert.matches(message, output)
      launch.succeed(2, JOB, log, 4, 0.1)
      assert.identical(losses(log), losses(folder .. "/whole"))
    end
  end)
end)
