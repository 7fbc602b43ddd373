local launch = require "spec.mpi.launch"
local testing = require "taper.testing"

local function follow(ranks, ...)
  local output, status = launch.taper(ranks, "spec/mpi/fixtures/follow.lua", ...)
  assert.equal(0, status, output)
end

testing.each_device(function(device)
  local function run(source) return launch.check(2, device, source) end

  for _, case in ipairs({ "bf16", "fp8", "nvfp4" }) do
    it("sharded losses follow one rank's in " .. case, function()
      for ranks = 2, device == "cpu" and 4 or 2 do
        follow(ranks, device, case)
      end
    end)
  end

  it("sharding keeps recompute, Muon and a user's optimiser", function() follow(2, device, "fp32", "muon", "lars") end)

  it("sharding keeps values that the update precomputes", function() follow(2, device, "wide") end)

  it("sharded experts follow one rank's", function() follow(2, device, "experts") end)

  it("sharding keeps learned parameters, and can send bfloat16", function() follow(2, device, "learned", "narrow") end)

  it("a sharded overflow on one rank skips the step on all", function()
    run([[
      for _, shard in ipairs({ "optimizer", "weights" }) do
        local model, scaler = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), tp.amp.GradScaler({ init_scale = 16 })
        local opt, parallel = tp.optim.SGD(model:parameters(), { lr = 0.1 }), dist.parallel(model, { shard = shard })
        local step = tp.compile(function(factor)
          parallel:backward(scaler:scale(model[1](tp.ones({ 2 })):sum() * factor + model[2](tp.ones({ 2 })):sum()))
          scaler:step(opt)
          scaler:update()
          opt:zero_grad()
        end)
        local before = model[2].weight:clone()
        step(tp.tensor(rank == 1 and math.huge or 1))
        testing.identical(model[2].weight, before)
        assert(scaler:get_scale() == 8)
        step(tp.tensor(1))
        testing.close(model[2].weight, before - 0.1)
      end
    ]])
  end)
end)

describe("sharding", function()
  it("leaves each of four ranks at most 0.35 of the weights, gradients and state, from the start", function()
    launch.check(4, "cpu", [[
      local function bytes(shard)
        tp.empty_cache()
        tp.reset_peak_memory()
        local before, config = tp.memory().live, { vocab = 256, context = 8, layers = 4, width = 128, heads = 4 }
        local model = shard and dist.build(GPT, config) or GPT(config)
        local opt, parallel = tp.optim.AdamW(model:parameters()), dist.parallel(model, { shard = shard })
        local start, ids = tp.memory().peak - before, tp.zeros({ 1, 8 }, { dtype = "int64" })
        local step = tp.compile(function()
          parallel:backward(nn.cross_entropy(model(ids), ids))
          opt:step()
        end)
        step()
        local peak = tp.memory().peak - before
        step = nil
        tp.empty_cache()
        return { start = start, held = tp.memory().live - before, peak = peak, model = model, opt = opt }
      end
      local whole = bytes(nil)
      local split = bytes("weights")
      assert(split.held <= 0.35 * whole.held)
      assert(split.peak <= 0.4 * whole.peak and split.start <= 0.5 * whole.start) -- with the tensors on their way
    ]])
  end)

  it("splits the masters of narrower weights, and converts a split model without making it whole", function()
    launch.check(2, "cpu", [[
      local function trained(shard)
        tp.seed(1)
        tp.empty_cache()
        local before, config = tp.memory().live, { vocab = 256, context = 8, layers = 2, width = 64, heads = 4 }
        local model = (shard == "weights" and dist.build(GPT, config) or GPT(config)):to("bfloat16")
        tp.empty_cache()
        local run, ids = { model = model, built = tp.memory().live - before }, tp.zeros({ 1, 8 }, { dtype = "int64" })
        run.opt, run.parallel = tp.optim.AdamW(model:parameters()), dist.parallel(model, { shard = shard })
        for _ = 1, 2 do
          run.loss = nn.cross_entropy(model(ids), ids)
          run.parallel:backward(run.loss)
          run.opt:step()
          run.opt:zero_grad()
        end
        tp.empty_cache()
        run.held = tp.memory().live - before
        return run
      end
      local whole, stepped, split = trained(nil), trained("optimizer"), trained("weights")
      testing.close(stepped.loss, whole.loss)
      testing.close(split.loss, whole.loss)
      assert(stepped.held < 0.6 * whole.held) -- 2 + 12 / 2 of 14 bytes a weight; with whole masters, 10
      assert(split.built < 0.7 * whole.built)
    ]])
  end)

  it("refuses a plain backward, a second way of sharding, and a clone", function()
    launch.check(2, "cpu", [[
      local function refused(message, fn, ...) assert(select(2, pcall(fn, ...)):find(message, 1, true)) end
      local model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
      refused('unknown shard "all"', dist.parallel, model, { shard = "all" })
      local opt, parallel = tp.optim.SGD(model:parameters()), dist.parallel(model, { shard = "weights" })
      refused("sharded already", dist.parallel, model)
      refused("holds a weight of this model", model.clone, model)
      model(tp.ones({ 2 })):sum():backward()
      refused("use parallel:backward for every micro-batch", opt.step, opt)
      refused("use parallel:backward for every micro-batch", parallel.backward, parallel, tp.ones({}))
    ]])
  end)
end)
