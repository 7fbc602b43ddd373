-- Delayed scaling: an operand's scale comes from the amaxes of earlier steps, so its cast need not wait for its own.
--
-- A cast only leaves its amax in `latest`. The next one enters it in the history before it takes a scale. That work
-- depends on nothing else in a step and is one row's worth, so a compiled step does it for all layers in one launch.
local create = require "taper.tensor.create"
local ops = require("taper.tensor.pointwise").ops
local scales = require "taper.precision.scales"

local delayed = {}

---The state for a history of `length` amaxes. Each entry has a copy of the clock, which keeps the work in one loop.
---@param length integer
---@return taper.amp.Fields
function delayed.fields(length)
  local row = { 1, length }
  return {
    latest = { value = 0 },
    history = { value = 0, shape = row },
    clock = { value = 0, dtype = "int32", shape = row },
  }
end

---The scale for `x`: 1 in the first step. An amax of 0, infinity or NaN says nothing about the next step, so it changes
---nothing. Evaluating changes no state, and uses x's own amax if there is no other.
---@param state table<string, taper.Tensor>
---@param policy taper.amp.Policy
---@param x taper.Tensor
---@param learning boolean
---@return taper.Tensor (1, 1)
function delayed.scale(state, policy, x, learning)
  local length, usable = state.history:size(2), scales.usable(state.latest)
  local due = (create.arange(0, length, { device = x:device() }) * policy.interval):eq(state.clock)
  local history = ops.where(due:logical_and(usable), state.latest, state.history)
  local peak = history:amax(2, { keepdim = true })
  if learning then
    local later = state.clock + usable
    state.history:copy_(history)
    state.clock:copy_(ops.where(later:eq(length * policy.interval), 0, later))
    state.latest:copy_(scales.amax(x))
  else
    peak = ops.where(peak:eq(0), scales.amax(x), peak)
  end
  return scales.from_amax(peak, policy.target, policy.rule)
end

return delayed
