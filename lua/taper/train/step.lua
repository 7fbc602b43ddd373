-- The compiled parts of training: a step, the micro-steps before it, and the loss on held-out data.
local amp = require "taper.amp"
local arguments = require "taper.internal.arguments"
local compile = require("taper.compile").compile
local core = require "taper.internal.core"
local dist = require "taper.dist"
local nn = require "taper.nn"
local tp = require "taper.tensor"

---@class taper.train.Step
---@field settings table fit's options
---@field precision table from tp.precision.setup
---@field accumulate taper.Compiled
---@field update taper.Compiled
---@field measure taper.Compiled
local Step = {}
Step.__index = Step

---@param settings table
---@param precision table
---@return taper.train.Step
function Step.new(settings, precision)
  local model, optimizer, scaler = settings.model, settings.optimizer, precision.scaler
  local parallel = dist.parallel(model, { scaler = scaler })

  local function objective(inputs, ...)
    if settings.objective then return settings.objective(model, inputs, ...) end
    return (settings.loss or nn.cross_entropy)(model(inputs), ...)
  end

  local function forward(...)
    local loss = amp.autocast(precision.autocast or { enabled = false }, objective, ...)
    if tp.is_tensor(loss) and loss:numel() == 1 then return loss end
    local given = tp.is_tensor(loss) and ("shape (%s)"):format(table.concat(loss:shape(), ", "))
    core.raise("fit: the loss must be a tensor of one element, not %s", given or arguments.describe(loss))
  end

  ---One batch's share of the step's loss as backward needs it, and the sum of the shares so far.
  local function share(earlier, ...)
    local loss = forward(...)
    if settings.accumulate > 1 then loss = loss / settings.accumulate end
    return scaler and scaler:scale(loss) or loss, earlier and earlier + loss:detach() or loss:detach()
  end

  local function accumulate(earlier, ...)
    local scaled, total = share(earlier, ...)
    scaled:backward()
    return total
  end

  local function update(earlier, ...)
    local scaled, loss = share(earlier, ...)
    parallel:backward(scaled)
    if dist.size() > 1 then loss = dist.all_reduce(loss, { op = "mean" }) end
    if scaler then scaler:unscale_(optimizer) end
    local parameters = optimizer:parameters()
    local norm = settings.clip and nn.clip_grad_norm_(parameters, settings.clip) or nn.grad_norm(parameters)
    if scaler then
      scaler:step(optimizer)
      scaler:update()
    else
      tp.when((norm + loss):isfinite(), optimizer.step, optimizer)
    end
    optimizer:zero_grad()
    return loss, norm
  end

  local self = { settings = settings, precision = precision }
  for name, fn in pairs({ accumulate = accumulate, update = update, measure = forward }) do
    self[name] = compile(fn, settings.compile)
  end
  return setmetatable(self, Step)
end

---Launches one step without waiting for it. `through(compiled, ...)` makes the last call, if given.
---@param through? function
---@return taper.Tensor loss, taper.Tensor grad_norm
function Step:run(through)
  local data, earlier = self.settings.data, nil
  for _ = 2, self.settings.accumulate do
    earlier = self.accumulate(earlier, data:next())
  end
  if through then return through(self.update, earlier, data:next()) end
  return self.update(earlier, data:next())
end

---Calls `fn(...)` in eval mode without gradients, and leaves the random stream and each layer's mode as they were, so
---that looking at a run does not change it.
---@param fn function
---@param ... any
---@return any
function Step:aside(fn, ...)
  local model = self.settings.model
  local stream = tp.random_state(self.settings.device)
  local before = stream:clone()
  local modules, training = model:modules(), {}
  for i, module in ipairs(modules) do
    training[i] = module.training
  end
  model:eval()
  return core.finally(function()
    for i, module in ipairs(modules) do
      module:train(training[i])
    end
    stream:copy_(before)
  end, tp.scope, tp.no_grad, fn, ...)
end

---The mean loss over the validation batches, each weighted by its rows.
---@return number
function Step:validate()
  local batches, pending, sum, rows = self.settings.validation:each(self.settings.eval_batches), {}, 0, 0
  local function launch(inputs, ...)
    if inputs then pending[#pending + 1] = { loss = self.measure(inputs, ...):item_async(), rows = #inputs } end
    return inputs ~= nil
  end
  repeat
    local launched = tp.scope(function() return launch(batches()) end)
  until not launched
  for _, batch in ipairs(pending) do
    sum, rows = sum + batch.loss:get() * batch.rows, rows + batch.rows
  end
  return sum / rows
end

return Step
