local fs = require "taper.io.fs"
local json = require "taper.io.json"
local support = require "spec.support"
local tp = require "taper"

local succeed = support.succeed

local TEXT = ("the quick brown fox jumps over the lazy dog\n"):rep(40)

describe("taper train", function()
  local data
  lazy_setup(function() data = support.file("text.txt", TEXT) end)

  local function line(options)
    local model = "--device cpu --layers 1 --width 32 --heads 2 --length 16 --batch 8"
    return ("%s train --data %s %s %s"):format(support.command, data, model, options)
  end

  it("learns a text, logs each step, prints plain lines and a sample, and leaves a model to fine-tune", function()
    local out = support.folder()
    local options = "--steps 150 --lr 0.02 --sample 9 --prompt 'the quick' --log %s/log --out %s"
    local output = succeed(line(options:format(out, out)))
    assert.matches("step 150/150  loss 0%.%d+  [%d.]+k? tokens/s  [%d.]+ %a+  0:00 left\n", output)
    assert.matches("validation loss 0%.", output)
    assert.matches("the quick brown fo", output)
    assert.not_matches("[\r\27]", output)
    local count = 0
    for text in fs.read(out .. "/log"):gmatch("[^\n]+") do
      count = count + 1
      assert.equal(count, json.decode(text).step)
      assert.is_number(json.decode(text).loss)
    end
    assert.equal(150, count)
    local tuning = ("%s train --data %s --device cpu --init %s --batch 8 --steps 1"):format(support.command, data, out)
    assert.matches("step 1/1  loss 0%.", succeed(tuning))
    assert.matches("holds a model already", (support.run(tuning .. " --out " .. out)))
  end)

  it("draws a bar on a terminal", function()
    local output = succeed({ "env", "TERM=xterm", "script", "-qec", line("--steps 3"), "/dev/null" })
    assert.matches("\r\27%[K█[^\n]*step 3/3  loss", output)
  end)

  it("resumes from the folder alone to the same model, and keeps what defines the run", function()
    local whole, halves = support.folder(), support.folder()
    succeed(line("--steps 6 --dropout 0.1 --seed 3 --out " .. whole))
    succeed(line("--steps 6 --dropout 0.1 --seed 3 --stop-at 3 --out " .. halves))
    assert.matches("%-%-lr is 0.002 in the checkpoint", (support.taper("train", "--resume", halves, "--lr", "1")))
    succeed({ support.command, "train", "--resume", halves, "--device", "cpu" })
    assert.is_true(fs.read(whole .. "/checkpoint.safetensors") == fs.read(halves .. "/checkpoint.safetensors"))
  end)

  it("never runs a recipe's file because a checkpoint names it", function()
    local out, recipe = support.folder(), support.file("mine.lua", 'print("ran") return { input = "hif8" }')
    succeed(line(("--steps 1 --precision %s --out %s"):format(recipe, out)))
    local output = support.taper("train", "--resume", out)
    assert.matches("give %-%-precision .*mine.lua again", output)
    assert.not_matches("ran\n", output)
  end)

  it("does not let a checkpoint write to a file that is no log, or pass a bad option", function()
    local out = support.folder()
    succeed(line(("--steps 2 --stop-at 1 --log %s/log --out %s"):format(out, out)))
    fs.write(out .. "/log", "my notes\n")
    assert.matches("is not the log of a run", (support.taper("train", "--resume", out, "--device", "cpu")))
    assert.equal("my notes\n", fs.read(out .. "/log"))
    local path = out .. "/checkpoint.safetensors"
    local sound = fs.read(path)
    fs.write(path, (sound:gsub("cosine", "cosign")))
    assert.matches("the option %-%-schedule is damaged", (support.taper("train", "--resume", out)))
    fs.write(path, (sound:gsub('(\\"steps\\":)2', "%10")))
    assert.matches("the option %-%-steps is damaged", (support.taper("train", "--resume", out)))
  end)

  it("trains on token shards, with a vocabulary that holds them", function()
    local out, shard = support.folder(), support.file("train.bin", ("\1\0\80\196"):rep(200))
    succeed(line("--steps 1 --batch 1 --val-fraction 0 --out " .. out) .. " --data " .. shard)
    assert.equal(50304, tp.models.load(out).config.vocab)
  end)

  it("says what is wrong, without a traceback", function()
    for options, cause in pairs({
      ["--data /no/such/text"] = "cannot open /no/such/text",
      ["--steps 0"] = "a whole number of at least 1",
      ["--model huge"] = "tiny",
      ["--precision fp7"] = 'unknown precision "fp7"',
      ["--device tpu"] = "tpu",
      ["--length 5000"] = "too few for %-%-length 5000",
      ["--out /dev/null/run"] = "cannot make the folder",
    }) do
      local output, status = support.run(line(options))
      assert.equal(1, status)
      assert.matches(cause, output)
      assert.not_matches("traceback", output)
    end
    assert.matches("give %-%-data PATH", (support.taper("train")))
  end)
end)
