local fs = require "taper.io.fs"
local launch = require "spec.mpi.launch"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local losses = launch.losses

testing.each_device(function(device)
  local function train(ranks, ...)
    local output, status = launch.taper(ranks, "train", "--batch", 6 / ranks, "--device", device, "--precision", "fp32",
      ...)
    assert.equal(0, status, output)
    return output
  end

  local function start(ranks, out, ...)
    return train(ranks, "--data", "docs/layers.md", "--layers", 1, "--width", 16, "--length", 8, "--steps", 12,
      "--eval-batches", 1, "--accumulate", 2, "--out", out, "--log", out .. ".log", ...)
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

  it("a sharded run saved on three ranks resumes on two, samples, and exports an ordinary folder", function()
    local out = folder .. "/weights"
    start(3, out, "--shard", "weights", "--stop-at", 5)
    assert.equal("file", fs.kind(out .. "/checkpoint-5-rank-2-of-3.safetensors"))
    local _, warnings = train(2, "--resume", out, "--sample", 4):gsub("of 3 ranks, not 2", "")
    assert.equal(1, warnings)
    assert.is_nil(fs.kind(out .. "/checkpoint-5-rank-2-of-3.safetensors"))
    assert_follows(out)

    fs.remove(out .. "/checkpoint-12-rank-1-of-2.safetensors")
    assert.matches("missing: checkpoint%-12%-rank%-1%-of%-2", (support.taper("train", "--resume", out)))
  end)

  it("a sharded run fine-tunes a folder with adapters, and merges them into the split weights", function()
    local logits = {}
    for ranks = 1, 2 do
      local out = folder .. "/tuned" .. ranks
      train(ranks, "--init", folder .. "/one", "--data", "docs/layers.md", "--steps", 3, "--lr", 0.1, "--warmup", 0,
        "--lora", 2, "--shard", ranks == 1 and "none" or "weights", "--out", out)
      logits[ranks] = tp.models.load(out)(tp.arange(0, 8):view({ 1, 8 }))
    end
    assert.close(logits[2], logits[1], { atol = 1e-3 })
  end)

  it("a run goes from a whole checkpoint to a sharded one, and on to a single process", function()
    local out = folder .. "/mixed"
    start(2, out, "--stop-at", 4)
    train(3, "--resume", out, "--shard", "optimizer", "--stop-at", 8)
    assert.equal(2, tp.train.checkpoint_header(out).version)
    support.succeed({ support.command, "train", "--resume", out, "--batch", 6, "--device", device })
    assert.equal(1, tp.train.checkpoint_header(out).version)
    assert_follows(out)
  end)
end)
