local launch = require "spec.mpi.launch"
local testing = require "taper.testing"

local PRELUDE = [[
local tp, testing, GPT = require "taper", require "taper.testing", require "taper.models.gpt"
tp.set_default_device(...)
local dist, nn = tp.dist, tp.nn
local rank, size = dist.rank(), dist.size()
]]

local function follow(ranks, ...)
  local output, status = launch.taper(ranks, "spec/mpi/fixtures/follow.lua", ...)
  assert.equal(0, status, output)
end

testing.each_device(function(device)
  local function run(source) return launch.succeed(2, PRELUDE .. source, device) end

  for _, case in ipairs({ "bf16", "fp8", "nvfp4" }) do
    it("sharded losses follow one rank's in " .. case, function()
      for ranks = 2, device == "cpu" and 4 or 2 do
        follow(ranks, device, case)
      end
    end)
  end

  it("sharding keeps recompute, Muon and a user's optimiser", function() follow(2, device, "fp32", "muon", "lars") end)

  it("sharding keeps learned parameters, and can send bfloat16", function() follow(2, device, "learned", "narrow") end)

  it("a split weight travels packed, and gives the bits of a whole one", function()
    run([[
      tp.seed(1)
      local x = tp.randn({ 32, 64 }, { requires_grad = true })
      for _, case in ipairs({ { "fp8-delayed", 8 }, { "nvfp4", 4 }, { "mxfp4", 4 } }) do
        local name, bits = unpack(case)
        local options = { base = name, layers = {}, grad = { rounding = "even" } }
        local function results(layer)
          local recipe = tp.amp.recipe(options)
          local y = tp.amp.autocast({ recipe = recipe }, layer, x)
          return { y, tp.grad(y:float():square():sum(), x)[1], recipe:state_dict() }
        end
        local split = nn.Linear(64, 48)
        dist.parallel(split)
        local whole = split:clone()
        dist.parallel(split, { shard = "weights" })
        local collectives, sent = require "taper.dist.collectives", 0
        local start = collectives.start
        function collectives.start(kind, buffer, root)
          sent = sent + buffer:numel() * buffer:element_size()
          return start(kind, buffer, root)
        end
        local got, expected = results(split), results(whole)
        collectives.start = start
        testing.identical(got[1], expected[1])
        testing.identical(got[2], expected[2])
        for key, state in pairs(expected[3]) do
          testing.identical(got[3][key], state)
        end
        assert(sent <= 2 * 64 * 48 * (bits + 0.5) / 8, name .. " sent " .. sent)
      end
    ]])
  end)

  it("fetches each weight beside the product before it, and sends gradients after the next weight", function()
    run([[
      local model = nn.Sequential()
      for _ = 1, 4 do
        model:append(nn.Linear(96, 96, { bias = false }))
      end
      local parallel, x = dist.parallel(model, { shard = "weights" }), tp.randn({ 128, 96 })
      local step = tp.compile(function()
        parallel:backward(model(x):square():mean())
        model:zero_grad()
      end)
      local calls = {}
      for _, launch in ipairs(tp.explain(step).steps) do
        if launch.kind == "call" then calls[#calls + 1] = launch.name:sub(1, 1) end
      end
      calls = table.concat(calls) -- broadcast, wait, matmul and reduce
      assert(calls == "bwbmwbmwbmwbm" .. "wbmm" .. "wrbmm" .. "wwrmm" .. "mwrrww", calls)
    ]])
  end)

  it("splits experts, a layer that is recomputed twice, and one that is compiled on its own", function()
    run([[
      local function gradients(shard)
        tp.seed(1)
        local model = nn.ModuleList(nn.Linear(8, 8), nn.Experts(8, 8, { experts = 2, active = 1 }), nn.Linear(8, 8),
          nn.Linear(8, 8), nn.Linear(8, 8))
        local x, first = tp.randn({ size, 4, 8 })[rank + 1], tp.compile(function(x) return model[3](model[1](x)) end)
        local parallel = dist.parallel(model, { shard = shard })
        for _ = 1, 2 do
          model:zero_grad()
          parallel:backward(model[5](tp.recompute(model[4], tp.recompute(model[4], (model[2](first(x)))))):sum())
        end
        return model:parameters()
      end
      local whole = gradients(nil)
      for i, p in ipairs(gradients("weights")) do
        assert(dist.all_reduce(tp.tensor(p.grad and 1 or 0)):item() == 1)
        if p.grad then testing.close(p.grad, whole[i].grad) end
      end
    ]])
  end)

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
    launch.succeed(4, PRELUDE .. [[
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
    ]], "cpu")
  end)

  it("refuses a plain backward, a second way of sharding, and a clone", function()
    launch.succeed(2, PRELUDE .. [[
      local function refused(message, fn, ...) assert(select(2, pcall(fn, ...)):find(message, 1, true)) end
      local model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
      refused('unknown shard "all"', dist.parallel, model, { shard = "all" })
      local opt, parallel = tp.optim.SGD(model:parameters()), dist.parallel(model, { shard = "weights" })
      refused("sharded already", dist.parallel, model)
      refused("holds a weight of this model", model.clone, model)
      model(tp.ones({ 2 })):sum():backward()
      refused("use parallel:backward for every micro-batch", opt.step, opt)
      refused("use parallel:backward for every micro-batch", parallel.backward, parallel, tp.ones({}))
    ]], "cpu")
  end)
end)
