local checkpoint = require "taper.train.checkpoint"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local amp, nn, optim = tp.amp, tp.nn, tp.optim

-- Each weight times a learned gain, which starts from the weight's mean magnitude.
local function gained(w, site) return w * site:parameter("gain", function() return w:abs():mean() end) end

local function setup()
  tp.seed(1)
  local model = nn.Sequential(nn.Linear(4, 4, { bias = false }), nn.Linear(4, 2, { bias = false }))
  local recipe, x = amp.recipe({ weight = { format = gained, reuse = true } }), tp.randn({ 8, 4 })
  local options = { dtype = "float32", recipe = recipe }
  return model, recipe, function() return amp.autocast(options, model, x):square():sum() end
end

-- The same model with the gains as ordinary parameters.
local function by_hand()
  tp.seed(1)
  local model = nn.Sequential(nn.Linear(4, 4, { bias = false }), nn.Linear(4, 2, { bias = false }))
  local x, gains = tp.randn({ 8, 4 }), {}
  for i = 1, 2 do
    gains[i] = nn.Parameter(model[i].weight:abs():mean())
  end
  return model, gains, function()
    return tp.linear(tp.linear(x, model[1].weight * gains[1]), model[2].weight * gains[2]):square():sum()
  end
end

local function values(list) return tp.stack({ list[1]:detach(), list[2]:detach() }) end

describe("a learned parameter", function()
  testing.each_device(function()
    for how, wrap in pairs({ eager = function(fn) return fn end, compiled = tp.compile }) do
      it("is zeroed, unscaled, clipped and updated with its weight, and does not decay: " .. how, function()
        local model, recipe, loss = setup()
        local opt = optim.SGD(model:parameters(), { lr = 0.1, momentum = 0.5, weight_decay = 0.1 })
        local scaler = amp.GradScaler()
        local step = wrap(function()
          model:zero_grad()
          scaler:scale(loss()):backward()
          scaler:unscale_(opt)
          nn.clip_grad_norm_(model:parameters(), 0.01)
          scaler:step(opt)
          scaler:update()
        end)
        local plain, gains, plain_loss = by_hand()
        local groups, first = { { params = plain:parameters(), weight_decay = 0.1 }, { params = gains } }, values(gains)
        local reference = optim.SGD(groups, { lr = 0.1, momentum = 0.5 })
        for _ = 1, 4 do
          step()
          reference:zero_grad()
          plain_loss():backward()
          nn.clip_grad_norm_(reference:parameters(), 0.01)
          reference:step()
        end
        assert.close(values(recipe:parameters()) - first, values(gains) - first, { rtol = 1e-3 })
        assert.close(model[1].weight, plain[1].weight)
      end)
    end
  end)

  it("reaches an update that was compiled before it existed", function()
    local model, recipe, loss = setup()
    local opt = optim.Muon(model:parameters(), { lr = 0.01 })
    local update = tp.compile(function() opt:step() end)
    model(tp.ones({ 4 })):sum():backward()
    update()
    update()
    loss():backward()
    local before = values(recipe:parameters())
    update()
    assert.close(values(recipe:parameters()), before - 0.01) -- AdamW's first step
  end)

  it("follows only the optimiser that it is given to, if there is one", function()
    local model, recipe, loss = setup()
    local opt = optim.SGD(model:parameters())
    loss():backward()
    local own, before = optim.Adam(recipe:parameters(), { lr = 0.125 }), values(recipe:parameters())
    opt:step()
    own:step()
    assert.close(values(recipe:parameters()), before - 0.125)
    assert.equal(2, #opt:parameters())
  end)

  it("is in fit's checkpoint with its moments, and resumes bit for bit", function()
    local function fit(options)
      local model, recipe = setup()
      options.model, options.precision, options.optimizer = model, recipe, optim.AdamW(model:parameters())
      options.data = tp.data.batches({ tp.randn({ 16, 4 }), tp.randint(0, 2, { 16 }) }, { batch = 4 })
      options.steps, options.quiet, options.accumulate = 4, true, 2
      tp.train.fit(options)
      return values(recipe:parameters())
    end
    local folder = support.folder()
    local halfway = fit({ out = folder, stop_at = 2 })
    local whole = fit({})
    assert.is_not.close(halfway, whole)
    assert.identical(fit({ resume = folder }), whole)
    local _, fresh = setup()
    checkpoint.restore_learned(folder, fresh) -- as taper eval and taper generate do
    assert.identical(values(fresh:parameters()), halfway)
  end)

  it("is warned of if no optimiser can find it", function()
    local output = support.taper(support.file("computed.lua", [[
      local tp = require "taper"
      local w = tp.nn.Parameter(tp.ones({ 2, 2 }))
      local recipe = tp.amp.recipe({ weight = function(x, site) return x * site:parameter("gain", 1) end })
      tp.amp.autocast({ recipe = recipe }, tp.linear, tp.ones({ 2 }), w * 2):sum():backward()
      tp.optim.SGD({ w }):step()
    ]]))
    assert.matches("weight.gain is not trained.*recipe:parameters", output)
  end)
end)
