local fs = require "taper.io.fs"
local json = require "taper.io.json"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local nn, optim = tp.nn, tp.optim

---Options that fit a small network to a linear map, with `changes` on top.
local function problem(changes, batch)
  tp.seed(1)
  local x = tp.randn({ 64, 16 })
  local y = x:matmul(tp.randn({ 16, 16 })) / 4
  local model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0), nn.Linear(16, 16))
  local options = {
    model = model, data = tp.data.batches({ x, y }, { batch = batch or 16 }), loss = nn.mse_loss, steps = 12,
    optimizer = optim.AdamW(model:parameters(), { lr = 0.03 }), quiet = true,
  }
  for key, value in pairs(changes or {}) do
    options[key] = value
  end
  return options, x, y
end

local function losses(result)
  local list = {}
  for i, record in ipairs(result.history) do
    list[i] = record.loss
  end
  return tp.tensor(list)
end

local function always_nan(output) return output:sum() * (0 / 0) end

describe("train.fit", function()
  testing.each_device(function()
    it("gives the losses of a loop written by hand", function()
      local result = tp.train.fit((problem({ clip = 0.5 })))
      local own, expected = problem(), {}
      for i = 1, 12 do
        local x, y = own.data:next()
        local loss = nn.mse_loss(own.model(x), y)
        loss:backward()
        nn.clip_grad_norm_(own.model:parameters(), 0.5)
        own.optimizer:step()
        own.optimizer:zero_grad()
        expected[i] = loss:item()
      end
      assert.close(losses(result), expected, { rtol = 1e-4, atol = 0 })
      assert.is_true(expected[12] < 0.6 * expected[1])
    end)

    it("accumulates four batches to the step of one four times as large, without tracing again", function()
      local traces = 0
      local function counted(...)
        traces = traces + 1
        return nn.mse_loss(...)
      end
      local parts = losses(tp.train.fit((problem({ accumulate = 4, loss = counted }, 4))))
      assert.close(parts, losses(tp.train.fit((problem()))), { rtol = 1e-4, atol = 0 })
      assert.equal(3, traces) -- the first micro-step, a later one, and the update
    end)

    describe("counts every target the same, in steps and in validation,", function()
      local function masked_mean(output, labels)
        return nn.cross_entropy(output, labels, { reduction = "sum" }) / labels:ge(0):sum():clamp_min(1)
      end
      for name, how in pairs({
        ["by default"] = {},
        ["in the chunked loss"] = {
          objective = function(model, x, y) return nn.linear_cross_entropy(x, model.weight, y, { chunks = 3 }) end,
        },
        ["by the option count"] = { loss = masked_mean, count = function(_, labels) return labels:ge(0):sum() end },
      }) do
        it(name, function()
          local x, y = tp.randn({ 8, 2 }), tp.tensor({ -100, -100, 2, -100, 1, 0, -100, 0 }, { dtype = "int64" })
          for _, parts in ipairs({ 1, 2, 4 }) do
            local model = nn.Linear(2, 3, { bias = false })
            local loss = nn.cross_entropy(model(x), y)
            local stepped = model.weight - tp.grad(loss, model.weight)[1]
            local data = tp.data.batches({ x, y }, { batch = 8 / parts, shuffle = false })
            local result = tp.train.fit({
              model = model, optimizer = optim.SGD(model:parameters(), { lr = 1 }), data = data, validation = data,
              accumulate = parts, steps = 1, quiet = true,
              loss = how.loss, objective = how.objective, count = how.count,
            })
            assert.close(loss, result.history[1].loss)
            assert.close(model.weight, stepped)
            assert.close(nn.cross_entropy(model(x), y), result.val_loss)
          end
        end)
      end
    end)

    for _, accumulate in ipairs({ 1, 2 }) do
      it("leaves buffers alone in a step whose gradient overflows, with accumulate = " .. accumulate, function()
        local norm = nn.BatchNorm(1)
        local x, y = tp.tensor({ 1, 3, 1, 3, 50, 70, 50, 70, 1, 3, 1, 3 }):view({ 12, 1 }), tp.zeros({ 12, 1 })
        y[8] = 1e6
        local result = tp.train.fit({
          model = norm, optimizer = optim.SGD(norm:parameters(), { lr = 0 }), precision = "fp16", steps = 3,
          data = tp.data.batches({ x, y }, { batch = 4 / accumulate, shuffle = false }), accumulate = accumulate,
          loss = function(output, targets) return nn.mse_loss(output, targets) / 100 end, quiet = true,
        })
        assert.same({ 1, 2 * accumulate }, { result.skipped, norm.num_batches_tracked:item() })
        assert.close(norm.running_mean, { 2 * (1 - 0.9 ^ (2 * accumulate)) })
      end)
    end

    it("skips a step whose loss alone is infinite, under a loss scale too", function()
      local options = problem({ precision = "fp16", steps = 1000 })
      function options.loss(output, targets) return nn.mse_loss(output, targets) + math.huge end
      assert.error_matches(function() tp.train.fit(options) end, "loss scale at its floor")
      assert.equal(0, options.optimizer:applied_steps():item())
    end)

    it("validates over every row and samples, without changing the run", function()
      local function with_dropout(changes)
        local options, x, y = problem(changes)
        options.model:append(nn.Dropout(0.5))
        return options, x, y
      end
      local options, x, y = with_dropout({ eval_every = 5, sample_every = 4 })
      local sampled = {}
      options.validation = tp.data.batches({ x, y }, { batch = 24 })
      function options.sample(model, step)
        sampled[#sampled + 1] = { step, model.training, tp.is_grad_enabled() }
        return tostring(tp.rand({}):item())
      end
      local result = tp.train.fit(options)
      assert.same({ { 4, false, false }, { 8, false, false }, { 12, false, false } }, sampled)
      assert.same({ 5, 10, 12 }, { result.validation[1].step, result.validation[2].step, result.validation[3].step })
      assert.is_true(options.model.training)
      assert.near(nn.mse_loss(options.model:eval()(x), y):item(), result.val_loss, 1e-5)
      assert.identical(losses(result), losses(tp.train.fit((with_dropout()))))
    end)

    for precision, cause in pairs({ fp32 = "inf or NaN for 20 steps in a row", fp16 = "loss scale at its floor" }) do
      it("ends with the cause, and the weights untouched, when every loss is NaN in " .. precision, function()
        local options = problem({ loss = always_nan, precision = precision, steps = 1000 })
        local before = options.model:parameters()[1]:detach():clone()
        assert.error_matches(function() tp.train.fit(options) end, cause)
        assert.identical(options.model:parameters()[1]:detach(), before)
      end)
    end

    it("skips and counts the steps whose batch is poisoned", function()
      local options, x = problem({ clip = 1 })
      x[{ 1, 1 }] = math.huge
      local result = tp.train.fit(options)
      assert.equal(3, result.skipped)
      assert.is_true(options.model:parameters()[1]:isfinite():all():item())
    end)

    it("keeps memory flat", function()
      local live = {}
      tp.train.fit((problem({ steps = 300, on_record = function(record) live[record.step] = tp.memory().live end })))
      assert.is_true(live[290] <= live[20])
    end)
  end)

  it("logs JSON Lines with a step and a loss on each, and event files", function()
    local folder = support.folder()
    local options, x, y = problem({ log = folder .. "/new/log.jsonl", log_every = 5, eval_every = 8 })
    options.tensorboard = folder
    options.validation, options.precision, options.monitor = tp.data.batches({ x, y }, { batch = 64 }), "hif8", true
    local result, records = tp.train.fit(options), {}
    for line in fs.read(options.log):gmatch("[^\n]+") do
      local record = json.decode(line)
      assert.equal(result.history[record.step].loss, record.loss)
      records[#records + 1] = record
    end
    assert.same({ 5, 8, 10, 12 }, { records[1].step, records[2].step, records[3].step, records[4].step })
    assert.equal(result.validation[1].loss, records[2].val_loss)
    assert.equal("hif8", records[2].monitor[1].format)
    assert.near(0.03, records[3].lr, 1e-8)
    assert.matches("val_loss", fs.read(folder .. "/" .. fs.list(folder)[1]))
  end)

  it("takes an objective of the model and the batch", function()
    local options = problem({ objective = function(model, x, y) return nn.mse_loss(model(x), y) end })
    options.loss = nil
    assert.identical(losses(tp.train.fit(options)), losses(tp.train.fit((problem()))))
  end)

  it("does not call a short run of NaN a success", function()
    assert.error_matches(function() tp.train.fit((problem({ loss = always_nan, steps = 3 }))) end, "for 3 steps")
  end)

  it("names the op that makes a NaN, when asked to", function()
    local function negative_root(output) return (-1 - output:abs()):sqrt():sum() end
    assert.error_matches(function() tp.train.fit((problem({ loss = negative_root, anomaly = true }))) end, "sqrt")
  end)

  it("keeps the training when sampling fails", function()
    local options = problem({ out = support.folder(), sample = function() error("no sample") end })
    assert.error_matches(function() tp.train.fit(options) end, "no sample")
    assert.equal(12, tp.train.checkpoint_header(options.out).step)
  end)

  it("refuses bad options by name", function()
    for cause, changes in pairs({
      ['unknown option "stepz"'] = { stepz = 1 },
      ["steps must be at least 1"] = { steps = 0 },
      ["accumulate must be a whole number"] = { accumulate = 1.5 },
      ["option log must be a string"] = { log = true },
      ["data needs the method next"] = { data = {} },
      ["one element, not shape %(16, 16%)"] = { loss = function(output) return output end },
      ["loss or objective, not both"] = { objective = print },
      ["save_every needs a folder"] = { save_every = 2 },
      ["notes needs a folder"] = { notes = {} },
      ["eval_batches needs validation"] = { eval_batches = 2 },
      ["sample_every needs a function"] = { sample_every = 2 },
      ["log_every needs log or tensorboard"] = { log_every = 2 },
      ['unknown precision "fp7"'] = { precision = "fp7" },
      ["cannot make the folder /dev/null"] = { log = "/dev/null/log" },
    }) do
      assert.error_matches(function() tp.train.fit((problem(changes))) end, cause)
    end
    assert.error_matches(function() tp.train.fit({}) end, "model is missing")
  end)
end)
