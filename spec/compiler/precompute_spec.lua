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

testing.each_device(function()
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

  for where, inside in pairs({ ["inside it"] = true, ["after it"] = false }) do
    it("a step that was left a weight's rounding reports that weight's overflow " .. where, function()
      local weight, x, gain = tp.randn({ 256, 256 }), tp.randn({ 512, 256 }), tp.tensor(1)
      local function product() return amp.autocast({ recipe = "hif8" }, tp.linear, x, weight) end
      local step = tp.compile(function()
        local y = product()
        local seen = inside and take_status() or nil
        weight:mul_(gain)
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
      weight:mul_(scaled:unsqueeze(2))
      return scaled
    end)
    local x = tp.full({ 200 }, 0.3)
    for _ = 1, 3 do
      local expected = x * weight:abs():amax(2)
      assert.identical(step(x), expected)
    end
    local steps = tp.explain(step, x).steps
    assert.equal(2, #steps)
    assert.equal("200", steps[1].shape)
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
