local launch = require "spec.mpi.launch"
local testing = require "taper.testing"

testing.each_device(function(device)
  local function run(source) return launch.check(2, device, source) end

  it(
    "parallel gives all ranks rank 0's weights, and the losses of one process with all their batches",
    function()
      run([[
      local function losses(wrap, shared, seed, recompute)
        tp.seed(5)
        local data = tp.randint(0, 16, { 20, size, 2, 2, 9 })
        tp.seed(seed)
        local model = GPT({ vocab = 16, context = 8, layers = 2, width = 16, heads = 2, recompute = recompute })
        local opt = tp.optim.AdamW(model:parameters(), { lr = 1e-2 })
        local parallel = shared and dist.parallel(model, { bucket_bytes = 4096 })
        local function loss_of(ids) return nn.cross_entropy(model(ids:narrow(2, 1, 8)), ids:narrow(2, 2, 8)) end
        local step = wrap(function(batch)
          local loss
          if shared then
            local first = loss_of(batch[rank + 1][1]) / 2
            first:backward()
            local last = loss_of(batch[rank + 1][2]) / 2
            parallel:backward(last)
            loss = dist.all_reduce(first + last, { op = "mean" })
          else
            loss = loss_of(batch:flatten(1, 3))
            loss:backward()
          end
          local norm = nn.clip_grad_norm_(model:parameters(), 1)
          opt:step()
          opt:zero_grad()
          return tp.stack({ loss:detach(), norm })
        end)
        local list = {}
        for i = 1, 20 do
          list[i] = step(data[i])
        end
        return tp.stack(list)
      end
      local expected = losses(eager, false, 1, false)
      testing.close(losses(eager, true, 1 + rank, true), expected, { atol = 1e-4 })
      testing.close(losses(tp.compile, true, 1 + rank, false), expected, { atol = 1e-4 })
    ]])
    end
  )

  it(
    "parallel copes with frozen, unused and twice-recomputed parameters, and splits the random stream",
    function()
      run([[
      local model = nn.ModuleList(nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, 1, { bias = false }))
      model[1].bias.requires_grad = false
      local parallel, x = dist.parallel(model, { bucket_bytes = 4 }), tp.full({ 1 }, rank + 1)
      local loss = model[1](x) + tp.recompute(model[3], x) + tp.recompute(model[3], x)
      parallel:backward(rank == 0 and loss + model[2](x) or loss)
      testing.close(model[1].weight.grad, { { (size + 1) / 2 } })
      testing.close(model[2].bias.grad, { 1 / size })
      testing.close(model[3].weight.grad, { { size + 1 } })
      assert(not model[1].bias.grad)
      local draws = dist.all_gather(tp.rand({ 4 }))
      assert(draws:eq(draws[rank + 1]):sum():item() == 4)
    ]])
    end
  )

  it(
    "starts each bucket right after its last gradient, inside the compiled step",
    function()
      run([[
      local model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
      local opt, x = tp.optim.AdamW(model:parameters()), tp.randn({ 128, 64 })
      local parallel = dist.parallel(model, { bucket_bytes = 65 * 64 * 4 })
      local step = tp.compile(function()
        parallel:backward(model(x):square():mean())
        opt:step()
        opt:zero_grad()
      end)
      local calls = {}
      for _, launch in ipairs(tp.explain(step).steps) do
        if launch.kind == "call" and launch.name ~= "read_flag" then calls[#calls + 1] = launch.name .. launch.place end
      end
      calls = table.concat(calls, " ", 4)
      assert(calls == "matmul5 matmul5 all_reduce matmul3 matmul3 all_reduce matmul1 all_reduce wait wait wait", calls)
      for _ = 1, 5 do
        step()
      end
      assert(step:stats().captures == (x:device() == "cpu" and 0 or 1), "the step is not one device graph")
    ]])
    end
  )

  it(
    "an overflow on one rank skips the step on all",
    function()
      run([[
      for _, wrap in ipairs({ eager, tp.compile }) do
        local model, scaler = nn.Linear(2, 2), tp.amp.GradScaler({ init_scale = 16 })
        local opt, parallel = tp.optim.SGD(model:parameters(), { lr = 0.1 }), dist.parallel(model, { scaler = scaler })
        local step = wrap(function(factor, other)
          parallel:backward(scaler:scale(model(tp.ones({ 2 })):sum() * factor))
          local saturated = tp.quantize(other, "e4m3", { saturate = true }) -- raises this rank's flag alone
          scaler:step(opt)
          scaler:update()
          opt:zero_grad()
          return saturated
        end)
        local before, one, bad = model.weight:clone(), tp.tensor(1), tp.tensor(rank == size - 1 and math.huge or 1)
        step(bad, one)
        step(one, bad)
        testing.identical(model.weight, before)
        assert(scaler:get_scale() == 4)
        step(one, one)
        testing.close(model.weight, before - 0.1)
      end
    ]])
    end
  )

  it("parallel keeps learned parameters, and weights that are rounded stochastically, equal on all ranks", function()
    run([[
      for _, wrap in ipairs({ eager, tp.compile }) do
        local model = nn.Sequential(nn.Linear(8, 8)):to("bfloat16")
        local function gained(x, site) return x * site:parameter("gain", function() return x:abs():mean() end) end
        local recipe, parallel = tp.amp.recipe({ input = gained }), dist.parallel(model)
        local opt = tp.optim.AdamW(model:parameters(), { lr = 1e-2, master = false, state_format = "mxfp8" })
        local step = wrap(function(x)
          parallel:backward(tp.amp.autocast({ recipe = recipe }, model, x):square():mean())
          opt:step()
          opt:zero_grad()
        end)
        step(tp.randn({ 4, 8 }))
        local first = recipe:parameters()[1]:item()
        for _ = 1, 3 do
          step(tp.randn({ 4, 8 }))
        end
        assert(recipe:parameters()[1]:item() < first - 0.01)
        for _, p in ipairs(opt:parameters()) do
          testing.identical(p:detach(), dist.broadcast(p:detach()))
        end
      end
    ]])
  end)
end)
