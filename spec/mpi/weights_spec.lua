local launch = require "spec.mpi.launch"
local testing = require "taper.testing"

-- Stacks of layers that get their weights by reading a field: how to make one, its input's shape, and a recipe.
local STACKS = [[
local Residual = nn.Module:extend("Residual")
function Residual:init(layer) self.layer = layer end
function Residual:forward(x) return x + self.layer(x) end
local Own = nn.Module:extend("Own")
function Own:init(width) self.matrix = nn.Parameter(tp.randn({ width, width }) / width) end
function Own:forward(x) return self.matrix:matmul(x:t()):t() end
local function binary(w) return w + (w:sign() * w:abs():mean() - w):detach() end
local STACKS = {
  experts = { function() return nn.Experts(64, 64, { experts = 8, active = 2 }) end, { 8, 64 } },
  convolutions = { function() return nn.Conv2d(32, 32, 3, { padding = 1 }) end, { 1, 32, 2, 2 } },
  own = { function() return Own(96) end, { 8, 96 }, { weight = "e4m3" } },
  binary = { function() return nn.Linear(96, 96) end, { 8, 96 }, { weight = binary } },
}

---A stack, its count of weights, and its step.
local function stack(name, depth, shard)
  local make, shape, recipe = unpack(STACKS[name])
  tp.seed(1)
  local model, count = nn.Sequential(), 0
  for _ = 1, depth do
    model:append(Residual(make()))
  end
  for _, p in ipairs(model:parameters()) do
    count = count + p:numel()
  end
  local x = tp.randn({ size, unpack(shape) })[rank + 1]:clone():requires_grad_()
  local parallel, autocast = dist.parallel(model, { shard = shard }), { recipe = recipe and tp.amp.recipe(recipe) }
  return model, count, function() parallel:backward(tp.amp.autocast(autocast, model, x):float():square():mean()) end
end
]]

local COUNTER = [[
---The bytes that `fn` broadcasts, and its result.
local function bytes_sent(fn, ...)
  local collectives, sent = require "taper.dist.collectives", 0
  local C, start = require("taper.internal.core").C, collectives.start
  function collectives.start(kind, buffer, root)
    if kind == C.TP_BROADCAST then sent = sent + buffer:numel() * buffer:element_size() end
    return start(kind, buffer, root)
  end
  local result = fn(...)
  collectives.start = start
  return sent, result
end
]]

testing.each_device(function(device)
  local function run(source) return launch.check(2, device, COUNTER .. source) end

  it("a split weight travels packed, and gives the bits of a whole one", function()
    run([[
      local function compare(name, bits, split, shape, counts, delay_weights)
        local x = tp.randn(shape, { requires_grad = true })
        local function results(layer)
          local options = { base = name, layers = {}, grad = { rounding = "even" }, delay_weights = delay_weights }
          local recipe = tp.amp.recipe(options)
          local y = tp.amp.autocast({ recipe = recipe }, layer, x, counts)
          return { y, tp.grad(y:float():square():sum(), x)[1], recipe:state_dict() }
        end
        dist.parallel(split)
        local whole = split:clone()
        dist.parallel(split, { shard = "weights" })
        local sent, got = bytes_sent(results, split)
        local expected = results(whole)
        testing.identical(got[1], expected[1])
        testing.identical(got[2], expected[2])
        for key, state in pairs(expected[3]) do
          testing.identical(got[3][key], state)
        end
        assert(sent <= 2 * whole.weight:numel() * (bits + 0.5) / 8, name .. " sent " .. sent)
      end
      tp.deterministic(true)
      for _, case in ipairs({ { "fp8-delayed", 8 }, { "nvfp4", 4 }, { "mxfp4", 4 } }) do
        compare(case[1], case[2], nn.Linear(64, 48), { 32, 64 })
      end
      for _, case in ipairs({ { "fp8-delayed", 8 }, { "nvfp4", 4.1 } }) do -- and a scale for each group
        compare(case[1], case[2], nn.GroupedLinear(3, 64, 48), { 32, 64 }, tp.tensor({ 20, 0, 12 }):long())
      end
      -- With delayed weights, the owner's amaxes must travel too.
      compare("fp8-delayed", 8, nn.Linear(64, 48), { 32, 64 }, nil, true)
      compare("fp8-delayed", 8, nn.GroupedLinear(3, 64, 48), { 32, 64 }, tp.tensor({ 20, 0, 12 }):long(), true)
      compare("fp8", 8, nn.Conv1d(32, 32, 3), { 2, 32, 10 })
      compare("mxfp4", 4, nn.ConvTranspose1d(64, 64, 2, { groups = 2 }), { 2, 64, 16 })
    ]])
  end)

  it("fetches each weight four products ahead, and sends gradients as they come", function()
    run([[
      local model = nn.Sequential()
      for _ = 1, 8 do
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
      local forward = "bbbb" .. ("wbm"):rep(7) .. "wm"
      assert(calls == forward .. ("wmmrb"):rep(3) .. "wwmmrb" .. ("wwmmr"):rep(3) .. "mrwwww", calls)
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

  it("gathers any other weight again for backward, experts and convolutions as bfloat16", function()
    run(STACKS .. [[
      for _, case in ipairs({ { "experts", 2.1 }, { "convolutions", 2 }, { "own", 4 }, { "binary", 4 } }) do
        local name, bytes = unpack(case)
        local whole, _, whole_step = stack(name, 2)
        local model, count, step = stack(name, 2, "weights")
        tp.compile(whole_step)()
        local sent = bytes_sent(tp.compile(step))
        assert(sent > bytes * count and sent <= 2 * bytes * count, name .. " sent " .. sent / count)
        for i, p in ipairs(model:parameters()) do
          if p.grad then testing.close(p.grad, whole:parameters()[i].grad) end
        end
      end
    ]])
  end)
end)

describe("split weights", function()
  it("travel while the block before runs, also when the owner must round them again for a recompute", function()
    launch.check(2, "cpu", [[
      for _, recipe in ipairs({ "fp8", { base = "nvfp4", layers = {} } }) do
        local model = GPT({ vocab = 256, context = 64, layers = 3, width = 128, heads = 2, recompute = true })
        local parallel, ids = dist.parallel(model, { shard = "weights" }), tp.zeros({ 2, 64 }, { dtype = "int64" })
        local autocast = { recipe = tp.amp.recipe(recipe) }
        local step = tp.compile(function()
          parallel:backward(nn.cross_entropy(tp.amp.autocast(autocast, model, ids), ids))
          model:zero_grad()
        end)
        local products, travelling, arrived = 0, {}, 0
        for _, launch in ipairs(tp.explain(step, { target = "sm_90" }).steps) do
          if launch.flops > 0 then products = products + 1 end
          if launch.name == "broadcast" and launch.dtype ~= "float32" then table.insert(travelling, products) end
          if launch.name == "wait" and launch.dtype ~= "float32" then
            local beside = products - table.remove(travelling, 1)
            assert(beside >= math.min(products, 3), ("%s had %d products to hide behind"):format(launch.place, beside))
            arrived = arrived + 1
          end
        end
        assert(arrived > 3 * 12)
      end
    ]])
  end)

  it("are not held from forward to backward", function()
    launch.check(4, "cpu", STACKS .. [[
      ---What a step needs besides the gradients that it leaves, and the count of weights.
      local function passing_bytes(name, depth)
        local model, count, step = stack(name, depth, "weights")
        tp.empty_cache()
        tp.reset_peak_memory()
        tp.compile(step)()
        tp.empty_cache()
        return tp.memory().peak - tp.memory().live, count, model
      end
      for _, name in ipairs({ "experts", "convolutions", "own", "binary" }) do
        local few, count = passing_bytes(name, 8)
        local growth = (passing_bytes(name, 16) - few) / count
        assert(growth < 1.5, name .. " holds " .. growth) -- bytes a weight; a copy takes 2 or 4, the owner's a quarter
      end
    ]])
  end)

  it("serve a loop, a copy that is written to, a frozen layer and a second derivative, and can be printed", function()
    launch.check(2, "cpu", [[
      local function gradients(shard)
        tp.seed(1)
        local model = nn.ModuleList(nn.LSTM(4, 4), nn.Conv1d(3, 3, 1), nn.Linear(4, 4))
        model[2].weight.requires_grad = false
        local x, parallel = tp.randn({ size, 2, 3, 4 })[rank + 1], dist.parallel(model, { shard = shard })
        if rank == 0 then assert(tostring(model):find("Conv1d(3, 3", 1, true)) end
        local weight = model[3].weight
        if shard then tp.no_grad(weight.mul_, weight, 2) else weight = weight + weight:detach() end
        local hidden = model[2]((model[1](x))):matmul(weight)
        local slope = tp.grad(hidden:matmul(model[3].weight):tanh():sum(), hidden, { create_graph = true })[1]
        parallel:backward(slope:square():sum())
        return model:parameters()
      end
      local whole = gradients(nil)
      for i, p in ipairs(gradients("weights")) do
        if p.grad then testing.close(p.grad, whole[i].grad) end
      end
    ]])
  end)
end)
