-- How many applied steps each parameter had no gradient in. Its own count of steps is the optimiser's less these.
--
-- Parameters with the same history share a counter on the device, and so one bias correction. The two usual histories
-- need none: a gradient in every step is NONE, and no gradient so far, as for a frozen parameter, is no entry.
local follow = require("taper.amp.state").follow_one
local guards = require "taper.internal.guards"
local tp = require "taper.tensor"

local missed = {}

---@alias taper.optim.Missed table<taper.Tensor, taper.Tensor|table> by parameter

local NONE = {}

---The counters before the first step, in which those of `params` with a gradient take part.
---@param params taper.Tensor[]
---@return taper.optim.Missed
function missed.new(params)
  local counters = {}
  for _, p in ipairs(params) do
    counters[p] = p.grad and NONE or nil
  end
  return counters
end

-- tp.state does not see a step earlier in the same trace, so the value is copied again inside the trace. That must
-- happen only once: the caller breaks one of the trace's guards.
local function copy_of(counter, steps)
  if rawequal(counter, NONE) then return tp.state(tp.zeros_like, steps) end
  return tp.state(counter.clone, counter):copy_(counter)
end

---Counts a step, before its updates. Parameters that no longer share a history get separate counters.
---@param counters taper.optim.Missed
---@param params taper.Tensor[]
---@param steps taper.Tensor the optimiser's count
function missed.count_step(counters, params, steps)
  local absent, copies = {}, {}
  for _, p in ipairs(params) do
    if not p.grad then absent[counters[p] or steps] = true end
  end
  for _, p in ipairs(params) do
    local counter = counters[p] or steps
    local first_miss = rawequal(counter, NONE) and not p.grad
    local diverges = p.grad and not rawequal(counter, NONE) and (rawequal(counter, steps) or absent[counter])
    if first_miss or diverges then
      guards.get(counters, p)
      copies[counter] = copies[counter] or copy_of(counter, steps)
      counters[p] = copies[counter]
    end
  end
  local counted = {}
  for _, p in ipairs(params) do
    local counter = counters[p]
    if counter and not p.grad and not counted[counter] then
      counted[counter] = true
      follow(counter, steps:device()):add_(1)
    end
  end
end

---A parameter's counter, if it has one.
---@param counters taper.optim.Missed
---@param p taper.Tensor
---@return taper.Tensor?
function missed.counter(counters, p)
  return tp.is_tensor(counters[p]) and follow(counters[p] --[[@as taper.Tensor]], p:device()) or nil
end

---The counts as numbers. It waits for the device.
---@param counters taper.optim.Missed
---@param params taper.Tensor[]
---@param steps taper.Tensor
---@return integer[]
function missed.read(counters, params, steps)
  local counts = {}
  for i, p in ipairs(params) do
    counts[i] = rawequal(counters[p], NONE) and 0 or (counters[p] or steps):item()
  end
  return counts
end

---Sets the counters from such numbers.
---@param counters taper.optim.Missed
---@param params taper.Tensor[]
---@param steps taper.Tensor
---@param counts integer[]
function missed.write(counters, params, steps, counts)
  local shared, all = { [0] = NONE }, steps:item()
  for i, count in ipairs(counts) do
    shared[count] = shared[count] or count < all and tp.state(tp.full_like, steps, count) or nil
    counters[params[i]] = shared[count]
  end
end

return missed
