-- The compiled parts of training: a step, the micro-steps before it, and the loss on held-out data.
local Balance = require "taper.train.balance"
local amp = require "taper.amp"
local arguments = require "taper.internal.arguments"
local compile = require("taper.compile").compile
local core = require "taper.internal.core"
local dist = require "taper.dist"
local models = require "taper.models"
local nn = require "taper.nn"
local ops = require("taper.tensor.pointwise").ops
local targets = require "taper.nn.targets"
local tp = require "taper.tensor"
local tree = require "taper.tensor.tree"
local widen = require("taper.tensor.composite").widen

---@class taper.train.Step
---@field settings table fit's options
---@field precision table from tp.precision.setup
---@field balance taper.train.Balance
---@field accumulate taper.Compiled
---@field update taper.Compiled
---@field measure taper.Compiled
local Step = {}
Step.__index = Step

---The product in float32, or in float64 for an `x` of that dtype.
local function times(x, factor) return widen(x) * factor:to(x:dtype() == "float64" and "float64" or "float32") end

---The loss itself, which raises the overflow status unless it is finite, so that the scaler counts the step as skipped.
---Gradients must not depend on this: they are made in the same pass over the logits as the loss.
local function watched(loss) return ops.after(loss, ops.watch_overflow(loss, math.huge)) end

---The elements of a batch's last tensor, which stand for its targets when the loss does not count them.
local function size_of(...)
  local tensors = tree.tensors({ ... })
  return tensors[1] and tensors[#tensors]:numel() or 1
end

---Calls `fn(buffer, copy)` for each buffer that a forward pass could write, with a lasting tensor like it.
local function each_buffer(model, copies, fn)
  for _, buffer in ipairs(model:buffers()) do
    if buffer:is_contiguous() then
      copies[buffer] = copies[buffer] or tp.state(buffer.clone, buffer)
      fn(buffer, copies[buffer])
    end
  end
end

---What the batches of a step have added up so far. Their total count of targets is known only at the last one, so each
---is weighted by its count over `unit` and the gradients are corrected once. With equal counts every factor is 1.
---@class taper.train.Sums
---@field loss taper.Tensor
---@field count taper.Tensor
---@field unit taper.Tensor the first batch's count if it ignored nothing

---The function from a model and a batch to the loss: `objective`, or `loss` of the model's output, or cross-entropy.
---@param given { objective?: function, loss?: function }
---@return fun(model: table, ...): taper.Tensor
function Step.objective(given)
  return given.objective or function(model, inputs, ...)
    if not given.loss and select("#", ...) == 1 then return models.cross_entropy(model, inputs, ...) end
    return (given.loss or nn.cross_entropy)(model(inputs), ...)
  end
end

---@param settings table
---@param precision table
---@return taper.train.Step
function Step.new(settings, precision)
  local model, optimizer, scaler = settings.model, settings.optimizer, precision.scaler
  local sharing = { scaler = scaler, shard = settings.shard, gradient_dtype = settings.gradient_dtype }
  local parallel, balance = dist.parallel(model, sharing), Balance.new(settings)
  local objective = Step.objective(settings)

  local function loss_of(...)
    local loss = amp.autocast(precision.autocast or { enabled = false }, objective, model, ...)
    if tp.is_tensor(loss) and loss:numel() == 1 then return loss end
    local given = tp.is_tensor(loss) and ("shape (%s)"):format(table.concat(loss:shape(), ", "))
    core.raise("fit: the loss must be a tensor of one element, not %s", given or arguments.describe(loss))
  end

  local function forward(...) return balance:forward(loss_of, ...) end

  ---A batch's loss, and as float64 scalars the count of its targets without and with the ignored ones.
  local function measure(...)
    local loss, report = targets.count(forward, ...)
    local count = settings.count and settings.count(...)
    if report and not count then return loss, report.counted:double(), report.size:double() end
    count = tp.zeros({}, { dtype = "float64", device = loss:device() }) + (count or size_of(...))
    return loss, count, count:clamp_min(1)
  end

  local function weighted(loss, factor) return times(loss, factor) / settings.accumulate end

  local function scaled(loss) return scaler and scaler:scale(loss) or loss end

  -- The forward pass writes buffers, such as a batch norm's averages, before a step is known to be skipped.
  local before = {}
  local function save_buffers() each_buffer(model, before, function(buffer, copy) copy:copy_(buffer) end) end
  local function restore_buffers() each_buffer(model, before, function(buffer, copy) buffer:copy_(copy) end) end

  local function begin()
    save_buffers()
    balance:begin()
  end

  ---@param sums? taper.train.Sums
  local function accumulate(sums, ...)
    if not sums then begin() end
    local loss, count, size = measure(...)
    local unit = sums and sums.unit or size:clamp_min(1)
    -- A sharded run averages each batch's gradients at once, so its ranks need one unit.
    if settings.shard and not sums then unit = dist.all_reduce(unit, { op = "max" }) end
    loss = weighted(loss, count / unit)
    if settings.shard then parallel:backward(scaled(loss)) else scaled(loss):backward() end
    if not sums then return { loss = loss:detach(), count = count, unit = unit } end
    return { loss = sums.loss + loss:detach(), count = sums.count + count, unit = unit }
  end

  ---The last batch's backward pass, which leaves the gradient of the mean over all targets of all batches and ranks.
  ---@param sums? taper.train.Sums
  local function finish_gradients(sums, ...)
    if not sums and dist.size() == 1 then
      local loss = forward(...)
      parallel:backward(scaled(loss))
      return loss:detach()
    end
    local loss, count = measure(...)
    local total = sums and sums.count + count or count
    if dist.size() > 1 then total = dist.all_reduce(total, { op = "mean" }) end
    local mean_count = tp.where(total:gt(0), total / settings.accumulate, 1)
    local correction = sums and sums.unit / mean_count
    for _, p in ipairs(sums and optimizer:parameters() or {}) do
      if p.grad then p.grad:copy_(times(p.grad, correction)) end
    end
    loss = weighted(loss, count / mean_count)
    parallel:backward(scaled(loss))
    loss = sums and times(sums.loss, correction) + loss:detach() or loss:detach()
    return dist.size() > 1 and dist.all_reduce(loss, { op = "mean" }) or loss
  end

  local function update(sums, ...)
    if not sums then begin() end
    local loss = finish_gradients(sums, ...)
    if scaler then
      loss = watched(loss)
      scaler:unscale_(optimizer)
    end
    local parameters, applied = optimizer:parameters(), optimizer:applied_steps():clone()
    local norm = settings.clip and nn.clip_grad_norm_(parameters, settings.clip) or nn.grad_norm(parameters)
    tp.when((norm + loss):isfinite(), function()
      if scaler then return scaler:step(optimizer) end
      optimizer:step()
    end)
    if scaler then scaler:update() end
    balance:finish()
    tp.when(optimizer:applied_steps():eq(applied), function()
      restore_buffers()
      if precision.recipe then precision.recipe.store:forget_step() end
    end)
    optimizer:zero_grad()
    return loss, norm
  end

  local self = { settings = settings, precision = precision, balance = balance }
  for name, fn in pairs({ accumulate = accumulate, update = update, measure = measure }) do
    self[name] = compile(fn, settings.compile)
  end
  return setmetatable(self, Step)
end

---Launches one step without waiting for it. `through(compiled, ...)` makes the last call, if given.
---@param through? function
---@return taper.Tensor loss, taper.Tensor grad_norm
function Step:run(through)
  local data, sums = self.settings.data, nil
  for _ = 2, self.settings.accumulate do
    sums = self.accumulate(sums, data:next())
  end
  if through then return through(self.update, sums, data:next()) end
  return self.update(sums, data:next())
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

---The text that the option `sample` gives. Rank 0 draws it, but with split weights all must run the model with it,
---and so draw the same tokens.
---@param step integer
---@return string?
function Step:sample(step)
  local settings = self.settings
  if dist.rank() > 0 and settings.shard ~= "weights" then return nil end
  return self:aside(function()
    local stream = tp.random_state(settings.device)
    if settings.shard == "weights" then stream:copy_(dist.broadcast(stream)) end
    return settings.sample(settings.model, step)
  end)
end

---The mean loss over every target of the validation batches.
---@return number
function Step:validate()
  local batches, pending, sum, total = self.settings.validation:each(self.settings.eval_batches), {}, 0, 0
  local function launch(inputs, ...)
    if not inputs then return false end
    local loss, count = self.measure(inputs, ...)
    pending[#pending + 1] = { loss = loss:item_async(), count = count:item_async() }
    return true
  end
  repeat
    local launched = tp.scope(function() return launch(batches()) end)
  until not launched
  for _, batch in ipairs(pending) do
    local count = batch.count:get()
    if count > 0 then
      sum, total = sum + batch.loss:get() * count, total + count
    end
  end
  return sum / total
end

return Step
