-- Learning-rate schedules. Each is a function from the count of applied steps, a scalar on the device that starts at 0,
-- to the factor on the rate. So a skipped step does not advance it, and it runs inside a compiled step.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local tp = require "taper.tensor"

local schedules = {}

---@alias taper.optim.Schedule fun(applied: taper.Tensor): taper.Tensor

local function warmed_up(op, warmup, after)
  if arguments.integer(op, "warmup", warmup) < 0 then
    core.raise("%s: warmup must be at least 0, not %d", op, warmup)
  end
  return function(applied) return tp.where(applied:lt(warmup), (applied + 1) / math.max(warmup, 1), after(applied)) end
end

local function decaying(op, options, curve)
  options = arguments.options(op, options, { steps = arguments.OPTIONAL, warmup = 0, hold = 0, floor = 0 })
  if arguments.integer(op, "hold", options.hold) < 0 then core.raise("%s: hold must be at least 0", op) end
  local start, floor = options.warmup + options.hold, arguments.fraction(op, "the floor", options.floor)
  local span = math.max(arguments.positive(op, "steps", options.steps) - start, 1)
  local function decay(applied) return floor + (1 - floor) * curve(((applied - start) / span):clamp(0, 1)) end
  return warmed_up(op, options.warmup, decay)
end

---Rises linearly over `warmup` steps, then stays at 1.
---@param options? {warmup?: integer}
---@return taper.optim.Schedule
function schedules.constant(options)
  return warmed_up("constant", arguments.options("constant", options, { warmup = 0 }).warmup, function() return 1 end)
end

---Rises over `warmup` steps, stays for `hold`, then falls along half a cosine to `floor` (0) at `steps`.
---@param options {steps: integer, warmup?: integer, hold?: integer, floor?: number}
---@return taper.optim.Schedule
function schedules.cosine(options)
  return decaying("cosine", options, function(progress) return 0.5 + 0.5 * (progress * math.pi):cos() end)
end

---Rises over `warmup` steps, stays for `hold`, then falls along a line to `floor` (0) at `steps`.
---@param options {steps: integer, warmup?: integer, hold?: integer, floor?: number}
---@return taper.optim.Schedule
function schedules.linear(options)
  return decaying("linear", options, function(progress) return 1 - progress end)
end

---Rises over `warmup` steps, and is multiplied by `gamma` (0.1) after each `every` steps.
---@param options {every: integer, gamma?: number, warmup?: integer}
---@return taper.optim.Schedule
function schedules.step(options)
  options = arguments.options("step", options, { every = arguments.OPTIONAL, gamma = 0.1, warmup = 0 })
  local every = arguments.positive("step", "every", options.every)
  return warmed_up("step", options.warmup, function(applied) return options.gamma ^ applied:floor_divide(every) end)
end

return arguments.strict(schedules)
