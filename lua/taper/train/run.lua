-- The training loop. The host stays a few steps ahead of the device, and reads each step's figures when they arrive.
local Journal = require "taper.train.journal"
local Step = require "taper.train.step"
local anomaly = require "taper.precision.anomaly"
local checkpoint = require "taper.train.checkpoint"
local core = require "taper.internal.core"
local dist = require "taper.dist"
local monitor = require "taper.amp.monitor"
local phases = require "taper.train.phases"
local signals = require "taper.train.signals"
local sources = require "taper.train.sources"
local stats = require "taper.internal.stats"
local tp = require "taper.tensor"
local utf8 = require "taper.internal.utf8"

local C, raise = core.C, core.raise

local AHEAD = 3 -- steps launched and not yet read
local DETAIL_EVERY = 10 -- steps between reads of the rate, the loss scale and the count of skips
local PATIENCE = 20 -- steps in a row that are not finite, with no loss scale to lower
local PACE_WINDOW = 20 -- steps that the speed is averaged over

---What is known about one step. It is one line of the log.
---@class taper.train.Record
---@field step integer from 1
---@field loss number
---@field grad_norm number before clipping
---@field ms? number the mean time of the latest steps
---@field tokens_per_s? number
---@field peak_bytes integer
---@field lr? number this and the next three come every 10 steps
---@field loss_scale? number
---@field skipped? integer steps so far that changed nothing, because of an overflow or a NaN
---@field load? table<string, integer[]> the step's tokens for each expert, by the path of its layer
---@field precision? string on the first step after a switch
---@field val_loss? number
---@field sample? string
---@field monitor? table[]

---@class taper.train.Run
---@field [string] any
local Run = {}
Run.__index = Run

---Makes the steps from now on run in the precision of one phase.
---@package
function Run:enter_phase(index)
  local precision = self.phases[index].precision
  self.phase, self.scaler, self.parts.precision = index, precision.scaler, precision
  local traces = self.settings.traces or {}
  traces.stepper, traces.monitor = traces.stepper or Step.new(self.settings, precision), traces.monitor or monitor.new()
  traces.stepper.settings = self.settings
  self.stepper, self.monitor = traces.stepper, self.settings.monitor and traces.monitor
end

---What a checkpoint says about the run's definition.
---@package
function Run:header()
  local phase = self.phase > 1 and self.phase or nil
  return { precision = self.phases.name, phase = phase, sources = self.sources, notes = self.settings.notes }
end

---@param settings table fit's options, checked
---@return taper.train.Run
function Run.new(settings)
  local self = setmetatable({ settings = settings, queue = {}, times = {} }, Run)
  self.phases = phases.new(settings.precision or "fp32", settings.steps)
  self.sources = next(settings.sources) and sources.read(settings.sources)
  self.parts = { model = settings.model, optimizer = settings.optimizer, data = settings.data }
  self.parts.device = settings.device
  local header = settings.resume and checkpoint.header(settings.resume)
  if header and header.step > settings.steps then
    raise("the checkpoint is at step %d, beyond the %d steps asked for", header.step, settings.steps)
  end
  self:enter_phase(phases.at(self.phases, math.max(header and header.step or 0, 1)))
  if dist.size() > 1 then settings.data:split(dist.rank(), dist.size()) end
  if header then tp.scope(checkpoint.restore, settings.resume, self.parts, self:header(), settings) end
  self.first, self.not_finite = header and header.step or 0, 0
  self.step, self.saved_at = self.first, settings.resume == settings.out and self.first
  self.result = { history = {}, validation = {}, skipped = header and header.skipped or 0 }
  self.applied_offset = settings.optimizer:applied_steps():item() + self.result.skipped - self.step
  self.journal = Journal.open(settings, self.step)
  if header then self.journal:note("resumed at step %d of %d", self.step, settings.steps) end
  return self
end

-- ---- Reading results ----

local function finite(number) return math.abs(number) < math.huge end

local function refuse_not_finite(step, count)
  raise("training stopped at step %d: the loss or its gradient was inf or NaN for %d steps in a row, and those steps "
    .. "were skipped. Lower the learning rate, or find the op with the option anomaly", step, count)
end

---Calls `check(...)`, whose error means that the run has diverged. That ends it, with the error or as a result.
---@package
function Run:diverges_if(check, ...)
  local passed, cause = pcall(check, ...)
  if passed then return end
  -- Ranks read a step's figures at different times, so they could not agree on where to stop.
  if not self.settings.allow_divergence or dist.size() > 1 then error(cause, 0) end
  self.result.diverged = self.result.diverged or cause
end

---@package
function Run:check_health(record, stuck)
  self.result.skipped = record.skipped or self.result.skipped
  self.not_finite = finite(record.loss) and finite(record.grad_norm) and 0 or self.not_finite + 1
  if stuck then self:diverges_if(self.scaler.check, self.scaler, stuck) end
  if not self.scaler and self.not_finite >= PATIENCE then
    self:diverges_if(refuse_not_finite, self.step, self.not_finite)
  end
end

---@package
function Run:peak() return tp.memory(self.settings.device).peak end

---Adds the speed to a record. The first step compiles, and is not timed.
---@package
function Run:add_speed(record)
  local now, times, settings = C.tp_clock(), self.times, self.settings
  if self.read_at then times[#times + 1] = now - self.read_at end
  self.read_at = now
  local count, sum = math.min(#times, PACE_WINDOW), 0
  for i = #times - count + 1, #times do
    sum = sum + times[i]
  end
  if sum == 0 then return end
  record.ms = math.floor(sum / count * 1e6) / 1e3
  local tokens = settings.data.tokens and settings.data.tokens * settings.accumulate * dist.size()
  record.tokens_per_s = tokens and math.floor(tokens * count / sum)
end

---Waits for the oldest step in flight.
---@package
function Run:receive()
  local entry = table.remove(self.queue, 1)
  local record = { step = entry.step, precision = entry.precision }
  for name, pending in pairs(entry.reads) do
    record[name] = pending:get()
  end
  if record.applied then record.skipped, record.applied = record.step + self.applied_offset - record.applied, nil end
  record.peak_bytes = self:peak()
  self:add_speed(record)
  return record
end

---@package
function Run:publish(record)
  local settings, history, stuck = self.settings, self.result.history, record.stuck
  record.stuck = nil
  history[#history + 1] = { step = record.step, loss = record.loss }
  local special = record.val_loss or record.sample or record.monitor or record.precision
    or record.step == settings.steps
  self.journal:add(record, special or record.step % settings.log_every == 0)
  local called, fault = pcall(settings.on_record or type, record)
  if not called then self:abandon(fault) end
  self:check_health(record, stuck)
end

-- ---- One step ----

---@package
function Run:due(every) return self.step == self.settings.steps or every ~= nil and self.step % every == 0 end

---@package
function Run:launch(detailed)
  local optimizer, reads, through = self.settings.optimizer, {}, self.settings.anomaly and anomaly.detect_anomaly
  if self.monitor and self:due(self.settings.monitor_every) then
    -- The monitor needs extra memory, so the peak is read before it first runs.
    if self.step > self.first + 1 then self.result.peak_bytes = self.result.peak_bytes or self:peak() end
    through = function(...) return self.monitor:watch(...) end
  end
  if detailed then reads.lr = optimizer:current_lr():item_async() end
  if detailed and self.scaler then reads.loss_scale = self.scaler:tensors().scale:item_async() end
  local loss, norm = self.stepper:run(through or nil)
  if detailed then reads.applied = optimizer:applied_steps():item_async() end
  if detailed and self.scaler then reads.stuck = self.scaler:tensors().stuck:item_async() end
  if detailed then reads.load = self.stepper.balance:read_loads() end
  reads.grad_norm = norm:item_async()
  reads.loss = loss:item_async()
  self.queue[#self.queue + 1] = { step = self.step, reads = reads, precision = self.switched_to }
  self.switched_to = nil
end

---Adds the validation loss, a sample and the monitor's rows, where they are due, to the latest step's record.
---@package
function Run:inspect(record)
  local settings, stepper, result = self.settings, self.stepper, self.result
  if settings.validation and self:due(settings.eval_every) then
    record.val_loss = stepper:aside(stepper.validate, stepper)
    result.val_loss = record.val_loss
    table.insert(result.validation, { step = self.step, loss = record.val_loss })
  end
  if settings.sample and self:due(settings.sample_every) then record.sample = stepper:sample(self.step) end
  if self.monitor and self:due(settings.monitor_every) then
    result.monitor = self.monitor:rows()
    record.monitor = result.monitor
    if not settings.quiet then self.journal:note("%s", monitor.tabulate(result.monitor)) end
  end
end

---@package
function Run:save()
  local settings = self.settings
  local skipped = self.step + self.applied_offset - settings.optimizer:applied_steps():item()
  local header = self:header()
  header.step, header.skipped = self.step, skipped
  tp.scope(checkpoint.save, settings.out, self.parts, header)
  self.saved_at = self.step
end

---@package
function Run:try_saving()
  local saved, why = pcall(self.save, self)
  if not saved then core.warn("step %d was not saved: %s", self.step, why) end
end

---Saves, and raises an error that came from validating, sampling or `on_record`, which leave the model sound. With
---several ranks there is no save, since the others would not join it.
---@package
function Run:abandon(fault)
  if self.settings.out and dist.size() == 1 then self:try_saving() end
  error(fault, 0)
end

---Whether a signal asks the run to stop. All ranks must stop at one step, so they vote, and read the result a step
---later so that none waits for it.
---@package
function Run:must_stop()
  if dist.size() == 1 then return signals.pending() ~= 0 end
  local earlier = self.vote
  self.vote = tp.scope(function()
    local own = tp.tensor(signals.pending(), { device = self.settings.device })
    return dist.all_reduce(own, { op = "max" }):item_async()
  end)
  local signal = earlier and earlier:get() or 0
  signals.adopt(signal)
  return signal ~= 0
end

---Waits for every step in flight.
---@package
function Run:drain()
  while self.queue[1] do
    self:publish(self:receive())
  end
end

---Changes the precision if the next step starts a phase.
---@package
function Run:switch_phase()
  local index = phases.at(self.phases, self.step + 1)
  if index == self.phase then return false end
  self:drain()
  self:enter_phase(index)
  core.collect() -- the old step's memory, before the new one takes its own
  self.switched_to, self.read_at = self.parts.precision.name, nil
  self.journal:note("step %d: switching to %s", self.step + 1, utf8.printable(self.switched_to))
  return true
end

---@package
function Run:advance(last)
  local settings, queue, switched = self.settings, self.queue, self:switch_phase()
  self.step = self.step + 1
  local inspecting = settings.validation and self:due(settings.eval_every)
    or self.monitor and self:due(settings.monitor_every)
    or settings.sample and self:due(settings.sample_every)
  local saving = settings.out and self.step < last and self:due(settings.save_every)
  local pausing = inspecting or saving or switched or self.step == self.first + 1
  tp.scope(self.launch, self, pausing or self.step == last or self.step % DETAIL_EVERY == 0)
  while queue[1] and (pausing or #queue >= AHEAD or queue[1].reads.loss:ready()) do
    local record = self:receive()
    local inspected, fault = true, nil
    if inspecting and record.step == self.step then inspected, fault = pcall(self.inspect, self, record) end
    self:publish(record)
    if not inspected then self:abandon(fault) end
  end
  if saving then self:try_saving() end
  if pausing then self.read_at = C.tp_clock() end
end

---Trains until the last step or a signal.
---@return taper.train.Result
function Run:train()
  local settings, result = self.settings, self.result
  local last = math.min(settings.steps, settings.stop_at or math.huge)
  while self.step < last and not result.diverged do
    self:advance(last)
    if self:must_stop() then break end
  end
  self:drain()
  if self.not_finite > 0 and self.not_finite == self.step and not finite(result.history[self.step].loss) then
    self:diverges_if(refuse_not_finite, self.step, self.not_finite)
  end
  local wanted = not result.diverged and (settings.save_at_end or self.step < settings.steps)
  if settings.out and wanted and self.saved_at ~= self.step then
    self:save()
    dist.barrier()
    self.journal:note("saved step %d in %s", self.step, utf8.printable(settings.out))
  end
  result.step, result.peak_bytes = self.step, result.peak_bytes or self:peak()
  result.recipe = self.parts.precision.recipe
  result.step_ms = self.times[1] and 1000 * stats.median(self.times)
  return result
end

return Run
