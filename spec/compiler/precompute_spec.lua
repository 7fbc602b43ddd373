-- A step leaves the next one's casts of its weights, which must never be stale.
local C = require("taper.internal.core").C
local arguments = require "taper.internal.arguments"
local handle = require "taper.tensor.handle"
local testing = require "taper.testing"
local tp = require "taper"

local amp, nn, optim = tp.amp, tp.nn, tp.optim

local function take_status()
  local device = arguments.device("status", tp.get_default_device())
  return handle.make(C.tp_flag_read, device, C.TP_FLAG_OVERFLOW, true)
end

local Sign = optim.Optimizer:extend("Sign", { lr = 2 ^ -8 })
function Sign.update(_, p, grad, _, hyper) p:sub_(hyper.lr * grad:sign()) end

local function setup(options)
  tp.seed(1)
  local model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 2048))
  local opt, apply = Sign(model:parameters()), tp.tensor(true)
  model[5].weight.requires_grad, model[5].bias.requires_grad = false, false
  local function forward(x) return amp.autocast(options or {}, model, x):float():square():mean() end
  local step = tp.compile(function(x)
    local loss = forward(x)
    loss:backward()
    tp.when(apply, opt.step, opt)
    opt:zero_grad()
    return loss
  end, { exact = true })
  local inputs = { tp.randn({ 128, 256 }), tp.randn({ 144, 256 }) }
  -- A function that writes no weight casts each anew, so its loss is the one that the step must give.
  local fresh = tp.compile(function(x) return tp.no_grad(forward, x) end, { exact = true })
  local function check(which)
    local x = inputs[which or 1]
    local expected = fresh(x)
    assert.close(step(x), expected, { rtol = 1e-6, atol = 0 })
  end
  local function launches() return #tp.profile(step, inputs[1], { warmup = 0, repeats = 1 }).calls[1] end
  return { model = model, weight = model[3].weight, apply = apply, check = check, launches = launches, step = step }
end

local function rounds_by(quantize) return { weight = tp.format({ name = "own", block = 32, quantize = quantize }) } end

local function ternary(blocks)
  local scale = (blocks:abs():amax(-1, { keepdim = true }) * 0.7):clamp_min(1e-30)
  return (blocks / scale):round():clamp(-1, 1) * scale
end

---Delayed scaling in plain ops: each weight takes its scale from the amaxes of the two steps before.
local function delayed_weights(histories)
  local function round(weight, site)
    histories[site.path] = histories[site.path] or tp.state(tp.full, { 2 }, 0.1)
    local history = histories[site.path]
    local scale = 448 / history:amax()
    history:copy_(tp.stack({ history[2], weight:detach():abs():amax() }))
    return tp.quantize(weight, "e4m3", { scale = scale })
  end
  return { weight = { format = round, reuse = true } }
end

---AdamW on three layers. A weight that another library can see is never rounded ahead, so `plain` is without the pass.
local function training(case, plain)
  tp.seed(2)
  local run = { histories = {}, apply = tp.tensor(true) }
  run.model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 384), nn.Tanh(), nn.Linear(384, 256))
  local opt = optim.AdamW(run.model:to(case.dtype or "float32"):parameters(), { lr = 1e-2 })
  local recipe = amp.recipe(arguments.merged(case.recipe(run.histories), { carrier = "float32" })) -- on any device
  for _, p in ipairs(plain and run.model:parameters() or {}) do
    tp.from_dlpack(tp.to_dlpack(p.data))
  end
  local head = tp.randn({ 256, 2048 }):bfloat16() -- its product is the peak of memory, as a model's logits are
  run.step = tp.compile(function(x)
    local loss = (amp.autocast({ recipe = recipe }, run.model, x):bfloat16():matmul(head)):float():square():mean()
    loss:backward()
    nn.clip_grad_norm_(run.model:parameters(), 1)
    tp.when(run.apply, opt.step, opt)
    opt:zero_grad()
    return loss
  end, { exact = case.exact })
  return run
end

local function scale_all(tensors, factor)
  for _, x in pairs(tensors) do
    x.data:mul_(factor)
  end
end

local function bytes_moved(plan)
  local bytes = 0
  for _, launch in ipairs(plan.steps) do
    bytes = bytes + launch.bytes
  end
  return bytes
end

local WEIGHT_BYTES = 4 * (256 * 256 + 2 * 256 * 384)

testing.each_device(function(device)
  for name, case in pairs({
    ["mxfp8 in an exact function"] = {
      spares = WEIGHT_BYTES, exact = true, recipe = function() return { base = "mxfp8" } end,
    },
    ["hif8 from their master copies"] = {
      spares = WEIGHT_BYTES / 2, dtype = "bfloat16", exact = true, recipe = function() return { base = "hif8" } end,
    },
    mxfp8 = { spares = WEIGHT_BYTES, recipe = function() return { base = "mxfp8" } end },
    mxfp4 = { spares = WEIGHT_BYTES, recipe = function() return { base = "mxfp4" } end },
    hif4 = { spares = WEIGHT_BYTES, recipe = function() return { base = "hif4" } end },
    ["a delayed FP8 scale"] = {
      -- Tensor cores also need the last two weights transposed, and those copies now read the codes.
      spares = WEIGHT_BYTES - (C.tp_has_fp8_products(arguments.device("spec", device), false) and 2 * 256 * 384 or 0),
      scalars = 24, -- its scales and amaxes, which each take the arena's least place
      recipe = function() return { base = "fp8-delayed", delay_weights = true, history = 2 } end,
    },
    ["a delayed power of two"] = {
      spares = WEIGHT_BYTES,
      recipe = function() return { base = "hif8-pow2", delay_weights = true, interval = 2 } end,
    },
    ["a block format in plain ops"] = { spares = WEIGHT_BYTES, recipe = function() return rounds_by(ternary) end },
    ["a delayed scale in plain ops"] = { spares = WEIGHT_BYTES, recipe = delayed_weights },
    ["blocks of 128 x 128"] = { recipe = function() return { base = "fp8-block" } end },
    ["stochastic rounding"] = {
      recipe = function() return { weight = { format = "mxfp4", rounding = "stochastic" } } end,
    },
    ["a sum that FMA would change"] = {
      recipe = function()
        return rounds_by(function(blocks) return blocks * 0.3 + blocks:amax(-1, { keepdim = true }) * 0.01 end)
      end,
    },
  }) do
    local title = case.spares and "the update rounds weights by %s to the same bits, and spares a read of them"
      or "the update leaves %s to the next step"
    it(title:format(name), function()
      local ahead, plain = training(case), training(case, true)
      local x = tp.randn({ 512, 256 })
      local function each_run(action)
        local results = {}
        for i, run in ipairs({ ahead, plain }) do
          tp.seed(3)
          results[i] = action(run)
        end
        return results
      end
      -- A GPU's compiler picks AdamW's fused multiply-adds anew for each kernel, so there the runs are made equal.
      local function match_weights()
        for key, p in pairs(plain.model:state_dict()) do
          local own = ahead.model:state_dict()[key]
          if device ~= "cpu" and case.spares and not case.exact then
            assert.close(own, p, { rtol = 1e-6, atol = 1e-7 })
            p.data:copy_(own)
          else
            assert.identical(own, p)
          end
        end
      end
      for _, change in ipairs({
        function() end,
        function() end,
        function() end,
        function(run) scale_all({ run.model[3].weight }, 1.7) end,
        function(run) scale_all(run.histories, 1.3) end,
        function(run) run.apply:copy_(false) end,
        function(run) run.apply:copy_(true) end,
        function(run) run.step(x[{ { 1, 384 } }]) end,
        function() end,
      }) do
        each_run(change)
        match_weights()
        local losses = each_run(function(run) return run.step(x) end)
        assert.identical(losses[1], losses[2])
        match_weights()
      end
      local with, without = tp.explain(ahead.step, x), tp.explain(plain.step, x)
      local spared = bytes_moved(without) - bytes_moved(with)
      assert.near(case.spares or 0, spared, WEIGHT_BYTES / 100)
      assert.is_true(with.arena_bytes < 1.002 * without.arena_bytes + 512 * (case.scalars or 0))
    end)
  end

  for name, options in pairs({ casts = {}, amaxes = { recipe = "fp8" }, roundings = { recipe = "hif8" } }) do
    it("a step makes its weights' " .. name .. " again only after a write from outside", function()
      local run = setup(options)
      run.check()
      local steady = run.launches()
      run.check(2)
      assert.equal(steady, run.launches())
      run.weight.data:mul_(3)
      assert.is_true(run.launches() > steady)
      assert.equal(steady, run.launches())
      run.weight.data:mul_(0.1)
      run.check()
    end)
  end

  for where, case in pairs({
    ["inside it"] = { inside = true, recipe = "hif8" },
    ["after it"] = { recipe = "hif8" },
    ["in a block"] = { inside = true, recipe = "mxfp8" },
  }) do
    it("a step that was left a weight's rounding reports that weight's overflow " .. where, function()
      local inside = case.inside
      local weight, x, gain = tp.randn({ 256, 256 }), tp.randn({ 512, 256 }), tp.tensor(1)
      local function product() return amp.autocast({ recipe = case.recipe }, tp.linear, x, weight) end
      local step = tp.compile(function()
        local y = product()
        local seen = inside and take_status() or nil
        weight:mul_(tp.where(y[1][1]:isnan(), 1, gain)) -- it waits for the product, as an update does
        return y, seen
      end)
      local function overflows()
        local expected = product()
        take_status()
        local y, seen = step()
        assert.close(y, expected)
        return (seen or take_status()):item()
      end
      assert.is_false(overflows())
      gain:fill_(2 ^ 127)
      assert.is_false(overflows())
      assert.is_true(overflows())
      local checked = {}
      for _, launch in ipairs(tp.explain(step).steps) do
        if launch.name:find("watch_overflow") then checked[launch.shape] = true end
      end
      assert.same({ ["1"] = true, ["131072"] = true }, checked)
    end)
  end

  it("a step leaves the next one the amaxes of a weight's rows", function()
    local weight = tp.randn({ 200, 384 })
    local step = tp.compile(function(x)
      local scaled = x * weight:abs():amax(2)
      weight:mul_(scaled:amin())
      return scaled
    end)
    local x = tp.full({ 200 }, 0.3)
    for _ = 1, 3 do
      local expected = x * weight:abs():amax(2)
      assert.identical(step(x), expected)
    end
    local steps = tp.explain(step, x).steps
    assert.equal("200", steps[1].shape)
    assert.equal("200x384", steps[#steps].shape)
  end)

  it("a step leaves the next one amaxes that it also returns", function()
    local weight = tp.randn({ 200, 384 })
    local step = tp.compile(function(x)
      local amaxes = weight:abs():amax(2)
      local scaled = x * amaxes
      weight:mul_(scaled:amin())
      return scaled, amaxes
    end)
    local x = tp.full({ 200 }, 0.3)
    for _ = 1, 3 do
      local expected = weight:abs():amax(2)
      local scaled, amaxes = step(x)
      assert.identical(scaled, x * expected)
      assert.identical(amaxes, expected)
    end
    local shapes = {}
    for _, launch in ipairs(tp.explain(step, x).steps) do
      if launch.kind == "kernel" then shapes[#shapes + 1] = launch.shape end
    end
    assert.equal("200", shapes[1])
    assert.equal("200x384", shapes[#shapes])
  end)

  it("a step follows every way of changing its weights", function()
    local run = setup()
    local saved, halve = {}, function(w) w:mul_(0.5) end
    for name, x in pairs(run.model:state_dict()) do
      saved[name] = x:clone()
    end
    for _, change in ipairs({
      function() end,
      function() run.model:load_state_dict(saved) end,
      function() run.weight.data[{ { 1, 100 } }]:zero_() end,
      function() tp.compile(halve)(run.weight.data) end,
      function() tp.compile(function() halve(run.weight.data) end)() end,
      function() run.apply:copy_(false) end,
      function() run.apply:copy_(true) end,
      function() run.check(2) end,
      function() run.weight.data = 2 * run.weight.data end,
    }) do
      run.check()
      change()
      run.check()
    end
  end)

  it("a step follows a weight that is written through another library", function()
    local run = setup()
    run.check()
    local shared = tp.from_dlpack(tp.to_dlpack(run.weight.data))
    for _ = 1, 2 do
      shared:mul_(2)
      run.check()
    end
  end)

  it("nothing is left for the next step if that would raise the peak of memory", function()
    local model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256), nn.Linear(256, 256))
    local opt, x = Sign(model:parameters()), tp.randn({ 2, 256 })
    local step = tp.compile(function()
      amp.autocast({}, model, x):float():sum():backward()
      nn.clip_grad_norm_(model:parameters(), 1)
      opt:step()
      opt:zero_grad()
    end)
    local function launches() return #tp.profile(step, { warmup = 0, repeats = 1 }).calls[1] end
    step()
    local steady = launches()
    for _, p in ipairs(model:parameters()) do
      p.data:mul_(0.5)
    end
    assert.equal(steady, launches())
  end)
end)

local compiles = tp.cuda.version("nvrtc") and it or pending

compiles("on Hopper, rounding ahead takes no more memory when the peak comes late in backward", function()
  local model = tp.models.GPT("gpt2", { layers = 2 })
  local opt, ids = optim.AdamW(model:parameters()), tp.zeros({ 1, 1024 }, { dtype = "int32" })
  local function step()
    amp.autocast({ recipe = "mxfp8" }, tp.models.cross_entropy, model, ids, ids):backward()
    nn.clip_grad_norm_(model:parameters(), 1)
    opt:step()
    opt:zero_grad()
  end
  local ahead = tp.explain(step, { target = "sm_90" })
  for _, p in ipairs(model:parameters()) do
    tp.from_dlpack(tp.to_dlpack(p.data))
  end
  local plain = tp.explain(step, { target = "sm_90" })
  assert.is_true(bytes_moved(ahead) < bytes_moved(plain))
  assert.is_true(ahead.arena_bytes < 1.01 * plain.arena_bytes)
end)
