local testing = require "taper.testing"
local tp = require "taper"

local nn, optim = tp.nn, tp.optim

local Sign = optim.Optimizer:extend("Sign", { lr = 1e-4 })

function Sign.update(_, p, grad, _, hyper) p:sub_(hyper.lr * grad:sign()) end

local function parameter(values, dtype) return nn.Parameter(tp.tensor(values, { dtype = dtype })) end

testing.each_device(function(device)
  for mode, wrap in pairs({ eager = function(fn) return fn end, compiled = tp.compile }) do
    ---Steps down the sum of the parameters times `slope`, or without one their sum of squares.
    local function stepper(opt, slope)
      return wrap(function()
        for _, p in ipairs(opt:parameters()) do
          (slope and p * slope or p:square()):sum():backward()
        end
        opt:step()
        opt:zero_grad()
      end)
    end

    local function run(opt, steps, slope)
      local step = stepper(opt, slope)
      for _ = 1, steps do
        step()
      end
      return opt:parameters()[1]
    end

    describe(mode, function()
      it("SGD follows its formulas", function()
        assert.close(run(optim.SGD({ parameter({ 1 }) }, { lr = 0.1, weight_decay = 1 }), 2), { 0.49 })
        assert.close(run(optim.SGD({ parameter({ 0 }) }, { lr = 1, momentum = 0.5 }), 3, 1), { -4.25 })
        assert.close(run(optim.SGD({ parameter({ 0 }) }, { lr = 1, momentum = 0.5, nesterov = true }), 2, 1), { -3.25 })
      end)

      it("AdamW follows its formulas", function()
        local p, m, v = 2, 0, 0
        for step = 1, 5 do
          m, v = 0.8 * m + 0.2 * 2 * p, 0.9 * v + 0.1 * 4 * p * p
          p = p * (1 - 0.1 * 0.5) - 0.1 * m / (1 - 0.8 ^ step) / (math.sqrt(v / (1 - 0.9 ^ step)) + 0.01)
        end
        local options = { lr = 0.1, betas = { 0.8, 0.9 }, eps = 0.01, weight_decay = 0.5 }
        assert.close(run(optim.AdamW({ parameter({ 2 }) }, options), 5), { p })
      end)

      it("Muon evens out singular values, and gives other groups AdamW's step", function()
        local matrix, vector = parameter({ { 0, 0 }, { 0, 0 } }), parameter({ 0, 0 })
        local opt = optim.Muon({ { params = { matrix } }, { params = { vector }, adamw = true } }, { lr = 1 })
        matrix.grad, vector.grad = tp.tensor({ { 0, 10 }, { -1, 0 } }), tp.tensor({ 5, -7 })
        wrap(function() opt:step() end)()
        assert.close(matrix, { { 0, -1 }, { 1, 0 } }, { rtol = 0.35 })
        assert.close(vector, { -1, 1 })
        assert.error_matches(function() run(optim.Muon({ vector }), 1) end, "adamw = true")
      end)

      it("takes a new rate at every step without a new trace, by group", function()
        local a, b = parameter({ 0 }), parameter({ 0 })
        local opt = Sign({ { params = { a } }, { params = { b }, lr = 100 } })
        local step = stepper(opt, 1)
        for lr = 1, 4 do
          opt:set_lr(lr % 2 == 0 and lr or tp.tensor(lr), 1)
          step()
          opt.param_groups[2].lr = lr * 10
        end
        assert.same({ -10, -160, 4 }, { a:item(), b:item(), opt:get_lr() })
        assert.equal(1, mode == "compiled" and step.traces or 1)
      end)

      it("leaves weights, state, count and schedule alone in a skipped step", function()
        local p = parameter({ 1 })
        local opt = optim.AdamW(
          { p },
          { lr = 0.5, weight_decay = 0, schedule = optim.schedules.constant({ warmup = 4 }) }
        )
        local step = wrap(function(apply)
          p.grad = tp.where(apply, tp.ones({ 1 }), math.huge)
          tp.when(apply, opt.step, opt)
          opt:zero_grad()
        end)
        for _, apply in ipairs({ false, true, false, true }) do
          step(tp.tensor(apply))
        end
        assert.close(p, { 1 - 0.125 - 0.25 })
        assert.same({ 2, 0.375 }, { opt:applied_steps():item(), opt:get_lr() })
      end)

      it("corrects Adam's bias by the steps in which each parameter had a gradient", function()
        local early, late, added = parameter({ 0 }), parameter({ 0 }), parameter({ 0 })
        local function new(params) return optim.AdamW(params, { lr = 0.01, weight_decay = 0 }) end
        local opt = new({ early, late })
        local step = wrap(function(apply, ...)
          for _, p in ipairs({ ... }) do
            p:sum():backward()
          end
          tp.when(apply, opt.step, opt)
          opt:zero_grad()
        end)
        for i = 1, 30 do
          step(tp.tensor(i % 3 > 0), early)
        end
        opt:add_param_group({ params = { added } })
        step(tp.tensor(true), early, late, added)
        step(tp.tensor(true), early)
        local dict = opt:state_dict()
        opt = new({ { params = { early, late } }, { params = { added } } })
        opt:load_state_dict(dict)
        run(opt, 2, 1)
        assert.close(tp.cat({ early, late, added }), { -0.24, -0.03, -0.03 })
        assert.same({ 0, 21, 21 }, opt:state_dict().missed:totable())
      end)

      it("counts each parameter's steps under any pattern of gradients, also with two steps in one call", function()
        local Count = optim.Optimizer:extend("Count")
        function Count.update(_, p, _, _, hyper) p:copy_(hyper.step) end
        local params, counts = {}, { 0, 0, 0, 0 }
        for i = 1, 4 do
          params[i] = parameter({ 0 })
        end
        local opt = Count(params)
        local step = wrap(function(patterns)
          for pattern in patterns:gmatch("%d+") do
            for i in pattern:gmatch("%d") do
              params[tonumber(i)].grad = tp.ones({ 1 })
            end
            opt:step()
            opt:zero_grad()
          end
        end)
        for _, patterns in ipairs({ "12 134", "12 134", "12 134", "134 3", "134 3" }) do
          step(patterns)
          for i in patterns:gmatch("%d") do
            counts[tonumber(i)] = counts[tonumber(i)] + 1
          end
          assert.same(counts, tp.cat(params):totable())
        end
      end)

      it("takes a state dict with one count for all, where a parameter without moments has had no step", function()
        local early, late = parameter({ 0 }), parameter({ 0 })
        local opt = optim.Adam({ early, late }, { lr = 0.01 })
        for _ = 1, 20 do
          early.grad = tp.ones({ 1 })
          opt:step()
        end
        local dict = opt:state_dict()
        opt, dict.missed, early.grad = optim.Adam({ early, late }), nil, nil
        opt:load_state_dict(dict)
        run(opt, 2, 1)
        assert.close(tp.cat({ early, late }), { -0.22, -0.02 })
      end)

      it("sees a list setting that is edited in place, without a new trace, and in that group alone", function()
        local Beta = optim.Adam:extend("Beta")
        function Beta.update(_, p, _, _, hyper) p:copy_(hyper.betas[1]) end
        local a, b = parameter({ 0 }), parameter({ 0 })
        local opt = Beta({ { params = { a } }, { params = { b } } })
        local step = stepper(opt, 1)
        for _, beta in ipairs({ 0.5, 0.25 }) do
          opt.param_groups[1].betas[1] = beta
          step()
          assert.close(tp.cat({ a, b }), { beta, 0.9 })
        end
        assert.equal(1, mode == "compiled" and step.traces or 1)
        Beta.defaults.betas[2] = 0.5
        assert.same({ 0.9, 0.999 }, optim.Adam({ a }).param_groups[1].betas)
        opt.param_groups[1].betas[1] = 1
        assert.error_matches(step, "betas.1 must be at least 0 and below 1")
      end)

      it("sees a field of its own, a redefined update and a new group", function()
        local Own = optim.Optimizer:extend("Own")
        function Own:update(p) p:copy_(self.config.value) end
        local p, q = parameter({ 0 }), parameter({ 0 })
        local opt = Own({ p })
        local step = stepper(opt, 1)
        opt.config = { value = 1 }
        step()
        opt.config.value = 2
        step()
        assert.equal(2, p:item())
        function Own.update(_, x) x:copy_(3) end
        step()
        assert.equal(3, p:item())
        opt:add_param_group({ params = { q } })
        step()
        assert.equal(3, q:item())
      end)

      it("skips the update after a bad index", function()
        local layer = nn.Embedding(3, 2)
        local opt, before = optim.AdamW(layer:parameters()), layer.weight:clone()
        local step = wrap(function(ids)
          layer(ids):sum():backward()
          opt:step()
          opt:zero_grad()
        end)
        assert.error_matches(function()
          step(tp.arange(2, 4))
          tp.synchronize()
        end, "index 3")
        assert.identical(layer.weight, before)
      end)

      it("keeps float32 master weights, which follow a parameter that is written", function()
        local p = parameter({ 1, 1 }, "bfloat16")
        local opt = optim.SGD({ p }, { lr = 2 ^ -11 })
        assert.same({ 1 - 2 ^ -7, 1 - 2 ^ -7 }, run(opt, 16, 1):totable())
        p.data[1] = 5
        run(opt, 1, 1)
        assert.same({ 5 - 2 ^ -11, 1 - 17 * 2 ^ -11 }, opt.state[p].master:totable())
      end)

      it("resumes from a state dict to the same bits, before its first step or after", function()
        local function new() return optim.AdamW({ parameter({ 1, -2 }, "float16") }, { lr = 0.1 }) end
        local first, fresh, used = new(), new(), new()
        first:set_lr(0.25)
        run(first, 2)
        run(used, 1)
        for _, opt in ipairs({ fresh, used }) do
          opt:parameters()[1].data:copy_(first:parameters()[1].data)
          opt:load_state_dict(first:state_dict())
          assert.same({ 0.25, 1e-8 }, { opt.param_groups[1].lr, opt.param_groups[1].eps })
          run(opt, 2)
        end
        run(first, 2)
        for name, expected in pairs(first:state_dict()) do
          assert.identical(fresh:state_dict()[name], expected)
          assert.identical(used:state_dict()[name], expected)
        end
      end)

      it("follows a model that moves", function()
        local model = nn.Linear(2, 2):to("cpu")
        local opt = optim.AdamW(model:parameters())
        run(opt, 1)
        model:to(device)
        assert.matches(device, opt.state[run(opt, 1)].exp_avg:device())
      end)
    end)
  end

  it("schedules give their factors", function()
    local function factors(schedule) return schedule(tp.arange(0, 7):float()) end
    local schedules = optim.schedules
    assert.close(factors(schedules.cosine({ warmup = 2, steps = 5, floor = 0.2 })), { 0.5, 1, 1, 0.8, 0.4, 0.2, 0.2 })
    assert.close(factors(schedules.linear({ hold = 2, steps = 6 })), { 1, 1, 1, 0.75, 0.5, 0.25, 0 })
    assert.close(factors(schedules.step({ every = 3, gamma = 0.5 })), { 1, 1, 1, 0.5, 0.5, 0.5, 0.25 })
  end)
end)

describe("an optimiser", function()
  it("refuses bad parameters and settings", function()
    local p = parameter({ 1 })
    assert.error_matches(function() optim.SGD(nn.Linear(1, 1)) end, "model:parameters")
    assert.error_matches(function() optim.SGD({ p * 2 }) end, "result of an op")
    assert.error_matches(function() optim.SGD({ { params = { p } }, { params = { p } } }) end, "already in another")
    assert.error_matches(function() optim.SGD({ { params = { p }, rate = 1 } }) end, 'unknown option "rate"')
    assert.error_matches(
      function() optim.AdamW({ p }, { betas = { 0.9, 1 } }) end,
      "betas.2 must be at least 0 and below 1"
    )
    assert.error_matches(function() optim.AdamW({ p }):set_lr(-1) end, "lr must be at least 0")
    assert.error_matches(function() optim.SGD({ p }).lr = 5 end, "param_groups%[i%].lr, or call set_lr")
    assert.error_matches(function() optim.SGD({ p }, {}, 0.1) end, "got 0.1 as well")
    assert.error_matches(function() optim.SGD({ p, lr = 0.1 }) end, 'has the key "lr"')
    assert.error_matches(function() optim.SGD({ { params = { p, nil, p } } }) end, "element 2 of params is nil")
    assert.error_matches(function() optim.SGD({ p }):step(print) end, "takes no arguments")
  end)

  it("refuses the state of other parameters or another algorithm", function()
    local p = parameter({ 1, 2 })
    local opt = optim.AdamW({ p })
    p.grad = tp.ones({ 2 })
    opt:step()
    local dict = opt:state_dict()
    assert.error_matches(function() optim.SGD({ p }):load_state_dict(dict) end, "groups.1.momentum is missing")
    assert.error_matches(function() optim.AdamW({ parameter({ 1, 2, 3 }) }):load_state_dict(dict) end, "parameter 1")
  end)

  it("is one list kernel on a GPU, with no further launch for frozen or late parameters", function()
    if not tp.cuda.version("nvrtc") then return pending("NVRTC is missing") end
    local params = {}
    for i = 1, 120 do
      params[i] = nn.Parameter(tp.zeros({ 64 }))
    end
    local function launches(opt, with_gradient)
      for i, p in ipairs(params) do
        p.grad = i <= with_gradient and tp.ones({ 64 }) or nil
      end
      opt:step()
      return #tp.explain(function() opt:step() end, { target = "sm_90" }).kernels
    end
    local opt = optim.AdamW(params)
    assert.same({ 2, 2, 2 }, { launches(optim.AdamW(params), 120), launches(opt, 10), launches(opt, 120) })
  end)

  it("does not let state freeze in a trace", function()
    local Leaky = optim.Optimizer:extend("Leaky")
    function Leaky.update(_, _, grad, state) state.sum = (state.sum or 0) + grad end
    local p = parameter({ 1 })
    local opt = Leaky({ p })
    p.grad = tp.ones({ 1 })
    assert.error_matches(function()
      tp.compile(function() opt:step() end)()
    end, "make state.sum with tp.state")
  end)
end)
