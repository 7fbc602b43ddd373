local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

---Options that fit a layer of experts on one repeated batch.
local function problem(options, changes)
  tp.seed(1)
  local x, y = tp.randn({ 32, 8 }) + 1, tp.randn({ 32, 8 })
  local layer = nn.Experts(8, 4, { experts = 4, active = 2, balance_bias = options.bias })
  local model = nn.Sequential(layer, nn.Identity()):set_recompute(options.recompute or false)
  local settings = {
    model = model, data = { next = function() return x, y end }, loss = nn.mse_loss, steps = 1, quiet = true,
    optimizer = tp.optim.SGD(model:parameters(), { lr = 0.5 }),
  }
  for key, value in pairs(changes) do
    settings[key] = value
  end
  return settings, layer, x, y
end

testing.each_device(function()
  describe("train.fit with experts", function()
    it("adds the gradients of the routers' losses, and logs the plain loss and the load", function()
      local _, own, x, y = problem({}, {})
      local output, routing = own(x)
      local loss = nn.mse_loss(output, y)
      local gradient = tp.grad(loss + 0.3 * routing.balance_loss + 0.2 * routing.z_loss, { own.router.weight })[1]
      for _, case in ipairs({ { accumulate = 1 }, { accumulate = 2, recompute = true } }) do
        local record
        local settings, layer = problem(case, {
          balance_loss = 0.3, router_z_loss = 0.2, accumulate = case.accumulate,
          on_record = function(given) record = given end,
        })
        tp.train.fit(settings)
        assert.close(layer.router.weight, own.router.weight - 0.5 * gradient)
        assert.near(loss:item(), record.loss, 1e-6)
        assert.same({ ["1"] = (case.accumulate * routing.load):totable() }, record.load)
      end
    end)

    it("moves the bias towards an even load, but not in a step that is skipped", function()
      local load
      local settings, layer = problem({ bias = true },
        { bias_rate = 0.25, on_record = function(record) load = tp.tensor(record.load["1"]) end })
      tp.train.fit(settings)
      local moved = 0.25 * (16 - load):sign()
      assert.close(layer.balance_bias, moved)
      settings.loss, settings.allow_divergence = function(output) return output:sum() * (0 / 0) end, true
      tp.train.fit(settings)
      assert.close(layer.balance_bias, moved)
    end)
  end)
end)

it("train.fit refuses balancing that the model cannot use", function()
  assert.error_matches(function() tp.train.fit((problem({}, { bias_rate = 1 }))) end, "with balance_bias")
  local plain = problem({}, { model = nn.Linear(8, 8), balance_loss = 1 })
  assert.error_matches(function() tp.train.fit(plain) end, "balance_loss needs a model with nn.Experts")
  assert.error_matches(function() tp.train.fit((problem({}, { router_z_loss = -1 }))) end, "router_z_loss")
end)
