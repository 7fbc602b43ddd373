local fs = require "taper.io.fs"
local launch = require "spec.mpi.launch"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local PRELUDE = [[
local Experiment, flags = require "taper.lab.experiment", require "taper.lab.flags"
local function options(more)
  local given = { data = "docs/layers.md", length = 4, batch = 1, steps = 1, precision = "fp32", shard = "weights" }
  given.device, given.quiet, given.val_fraction, given.warmup = tp.get_default_device(), true, 0, 0
  return require("taper.internal.arguments").merged(given, more)
end

---The bytes for each parameter that a rank holds when the run is ready to start.
local function held(more)
  local given = flags.check("lab.train", options(more))
  local model = Experiment.new(flags.resolve(given), given, {}).parts.model
  tp.empty_cache()
  return tp.memory().live / model:num_parameters()
end
]]

testing.each_device(function(device)
  local function check(source, ...) return launch.check(4, device, PRELUDE .. source:format(...)) end

  it("taper train keeps the weights split when it narrows them for --no-master", function()
    check([[assert(held({ layers = 8, width = 128, precision = "bf16", no_master = true }) < 2 * 0.35)]])
  end)

  describe("taper train keeps the weights split when it unpacks them", function()
    local folder
    setup(function()
      local model = tp.models.Llama("tiny", { layers = 12, width = 128, context = 8 })
      folder = support.folder()
      tp.models.save(folder .. "/packed", tp.models.pack(model, "nvfp4"))
    end)

    it("to train them all", function() check("assert(held({ init = %q }) < 4 * 0.35)", folder .. "/packed") end)

    it("to merge adapters", function()
      check([[
        local folder, ids = %q, tp.arange(0, 4):view({ 1, 4 })
        local function tuned(shard, out)
          return tp.lab.train(options({ init = folder .. "/packed", lora = 1, lr = 0.1, shard = shard, out = out }))
        end
        local model = tuned("weights", folder .. "/split").model
        tp.empty_cache()
        assert(tp.memory().live < 4 * 0.35 * model:num_parameters())
        dist.barrier()
        testing.close(model(ids), tp.models.load(folder .. "/split")(ids))
        tuned("none", folder .. "/whole")
      ]], folder)
      local split = tp.models.load(folder .. "/split"):state_dict()
      for name, x in pairs(tp.models.load(folder .. "/whole"):state_dict()) do
        assert.close(split[name], x)
      end
    end)
  end)

  it("taper train keeps the weights split if a model's file calls tp.dist.build, and else warns once", function()
    local source = "return function(options) return %s(dofile('examples/lab/model.lua'), options) end"
    local function output(caller, most)
      local path = support.file("model.lua", source:format(caller))
      return check("assert(held({ model = %q, layers = 8, width = 128 }) < %g)", path, most)
    end
    assert.equal("", output("require('taper').dist.build", 4 * 0.35))
    local _, warnings = output("(function(make, ...) return make(...) end)", 4.1):gsub("with tp.dist.build", "")
    assert.equal(1, warnings)
  end)
end)

describe("taper train --shard weights in a single process", function()
  it("writes the packed copy, since it has the whole model", function()
    local out = support.folder() .. "/run"
    tp.lab.train({ data = "docs/layers.md", model = "llama-tiny", layers = 1, width = 32, length = 4, batch = 1,
      steps = 1, device = "cpu", precision = "fp8", shard = "weights", val_fraction = 0, quiet = true, out = out })
    assert.equal("file", fs.kind(out .. "/quantized/config.json"))
  end)
end)

describe("tp.dist.build", function()
  it("explains why a rank cannot write a matrix", function()
    launch.check(2, "cpu", [[
      local built, why = pcall(dist.build, function() nn.Linear(2, 2).weight.data:normal_() end)
      assert(built == (rank == 0) and (built or why:find("only through nn.init", 1, true)), why)
    ]])
  end)
end)
