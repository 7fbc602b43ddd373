local fs = require "taper.io.fs"
local json = require "taper.io.json"
local launch = require "spec.mpi.launch"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local function losses(log)
  local list = {}
  for line in fs.read(log):gmatch("[^\n]+") do
    list[#list + 1] = json.decode(line).loss
  end
  return tp.tensor(list)
end

describe("taper train --shard", function()
  local function train(ranks, ...)
    local output, status = launch.taper(ranks, "train", "--batch", 6 / ranks, ...)
    assert.equal(0, status, output)
    return output
  end

  local function start(ranks, out, ...)
    return train(ranks, "--data", "docs/layers.md", "--layers", 1, "--width", 16, "--length", 8, "--steps", 12,
      "--device", "cpu", "--eval-batches", 1, "--accumulate", 2, "--out", out, "--log", out .. ".log", ...)
  end

  local folder
  setup(function()
    folder = support.folder()
    start(1, folder .. "/one")
  end)

  local function assert_follows(out)
    assert.close(losses(out .. ".log"), losses(folder .. "/one.log"), { atol = 1e-4 })
    local ids = tp.arange(0, 8):view({ 1, 8 })
    assert.close(tp.models.load(out)(ids), tp.models.load(folder .. "/one")(ids), { atol = 1e-3 })
  end

  it("saved on three ranks resumes on two, samples, and exports an ordinary folder", function()
    local out = folder .. "/weights"
    start(3, out, "--shard", "weights", "--stop-at", 5)
    assert.equal("file", fs.kind(out .. "/checkpoint-5-rank-2-of-3.safetensors"))
    train(2, "--resume", out, "--sample", 4)
    assert.is_nil(fs.kind(out .. "/checkpoint-5-rank-2-of-3.safetensors"))
    assert_follows(out)

    fs.remove(out .. "/checkpoint-12-rank-1-of-2.safetensors")
    assert.matches("missing: checkpoint%-12%-rank%-1%-of%-2", (support.taper("train", "--resume", out)))
  end)

  it("fine-tunes a folder with adapters, and merges them into the split weights", function()
    local logits = {}
    for ranks = 1, 2 do
      local out = folder .. "/tuned" .. ranks
      train(ranks, "--init", folder .. "/one", "--data", "docs/layers.md", "--steps", 3, "--lr", 0.1, "--warmup", 0,
        "--lora", 2, "--device", "cpu", "--shard", ranks == 1 and "none" or "weights", "--out", out)
      logits[ranks] = tp.models.load(out)(tp.arange(0, 8):view({ 1, 8 }))
    end
    assert.close(logits[2], logits[1], { atol = 1e-3 })
  end)

  it("goes from a whole checkpoint to a sharded one, and on to a single process", function()
    local out = folder .. "/mixed"
    start(2, out, "--stop-at", 4)
    train(3, "--resume", out, "--shard", "optimizer", "--stop-at", 8)
    assert.equal(2, tp.train.checkpoint_header(out).version)
    support.succeed({ support.command, "train", "--resume", out, "--batch", 6 })
    assert.equal(1, tp.train.checkpoint_header(out).version)
    assert_follows(out)
  end)
end)

-- usage: DEVICE OUT [VICTIM FRACTION]   That rank is killed after its third step, by that fraction of the time from one
-- step to the next. Every step saves, which takes most of that time.
local JOB = [[
local ffi, tp = require "ffi", require "taper"
ffi.cdef "unsigned ualarm(unsigned microseconds, unsigned interval); int pause(void);"
local device, out, victim, fraction = ...
local times = {}
local function on_record()
  if tp.dist.rank() ~= tonumber(victim or "") then return end
  table.insert(times, require("taper.internal.core").C.tp_clock())
  if #times == 3 then ffi.C.ualarm(1 + math.min(times[3] - times[2], 0.9) * 1e6 * fraction, 0) end
  if #times == 5 then ffi.C.pause() end
end
tp.set_default_device(device)
tp.deterministic(true)
tp.seed(1)
local model = tp.dist.build(require "taper.models.gpt", "tiny", { layers = 1, width = 16, context = 8, dropout = 0.1 })
tp.train.fit({
  model = model,
  data = tp.data.windows(tp.data.open("docs/layers.md"), { batch = 2, length = 8 }),
  optimizer = tp.optim.AdamW(model:parameters(), { lr = 1e-2 }),
  shard = "weights",
  precision = "bf16",
  steps = 24,
  log = out .. ".log",
  out = out,
  save_every = 1,
  resume = require("taper.io.fs").stat(out .. "/checkpoint.safetensors") and out,
  on_record = on_record,
})
]]

testing.on_device("cpu", function(device)
  it("a sharded run whose ranks are killed at random moments loses nothing", function()
    local folder, job = support.folder(), support.file("job.lua", JOB)
    launch.succeed(2, JOB, device, folder .. "/whole")
    math.randomseed(1)
    local step = 0
    for round = 1, 4 do
      local output, status = launch.taper(2, job, device, folder .. "/killed", round % 2, math.random())
      assert.is_true(status ~= 0 and status ~= 124, output)
      local saved = tp.train.checkpoint_header(folder .. "/killed").step
      assert.is_true(saved >= step + 2, output)
      step = saved
    end
    launch.succeed(2, JOB, device, folder .. "/killed")
    assert.identical(losses(folder .. "/killed.log"), losses(folder .. "/whole.log"))
    for _, name in ipairs({ "/checkpoint-24-rank-0-of-2.safetensors", "/checkpoint-24-rank-1-of-2.safetensors" }) do
      assert.is_true(fs.read(folder .. "/killed" .. name) == fs.read(folder .. "/whole" .. name))
    end
    assert.same(fs.list(folder .. "/whole"), fs.list(folder .. "/killed"))
  end)
end)
