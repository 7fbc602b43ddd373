-- Delayed scaling: an operand's scale comes from the amaxes of earlier steps, so its cast need not wait for its own.
--
-- A cast only leaves its amax in `latest`. The next one enters it in the history before it takes a scale. That work
-- depends on nothing else in a step and is one row's worth, so a compiled step does it for all layers in one launch.
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local guards = require "taper.internal.guards"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local ops = require("taper.tensor.pointwise").ops
local scales = require "taper.precision.scales"

local delayed = {}

---The state for a history of `length` amaxes. Each entry has a copy of the clock, which keeps the work in one loop.
---@param length integer
---@param groups? integer of a grouped product, which each have a history
---@return taper.amp.Fields
function delayed.fields(length, groups)
  local row = { groups or 1, length }
  return {
    latest = { value = 0, shape = groups and { groups, 1 } },
    history = { value = 0, shape = row },
    clock = { value = 0, dtype = "int32", shape = row },
  }
end

---A policy's fields for amaxes like `amax`, which is a scalar or (groups, 1).
---@param policy taper.amp.Policy
---@param amax any
---@return taper.amp.Fields
function delayed.fields_for(policy, amax)
  return delayed.fields(assert(policy.fields).history.shape[2], handle.is_tensor(amax) and amax:shape()[1] or nil)
end

---The scale for a tensor, from its own `amax` while the history has none. A cast that may need that amax must wait for
---it, so a compiled step does so only until the host has seen that every history has one. An amax of 0, infinity or NaN
---says nothing about the next step, so it changes nothing. Evaluating changes no state. The scale is exact, so it is
---the same in whichever kernel computes it.
---@param store taper.amp.Store
---@param key string
---@param policy taper.amp.Policy
---@param amax taper.Tensor
---@param learning boolean
---@return taper.Tensor (1, 1) or (groups, 1)
function delayed.scale(store, key, policy, amax, learning)
  local state = store:history(key, delayed.fields_for(policy, amax), amax:device())
  local length, usable = state.history:size(2), scales.usable(state.latest)
  local due = (create.arange(0, length, { device = amax:device() }) * policy.interval):eq(state.clock)
  local history = ops.where(due:logical_and(usable), state.latest, state.history)
  local peak = history:amax(2, { keepdim = true })
  if learning then
    local later = state.clock + usable
    state.history:copy_(history)
    state.clock:copy_(ops.where(later:eq(length * policy.interval), 0, later))
    state.latest:copy_(amax:abs()) -- an op joins the other layers' in one launch, where a bare copy takes its own
  end
  if not guards.get(store.primed, key) then
    peak = ops.where(peak:eq(0), amax, peak)
    if learning and core.C.tp_tracing() then guards.before_replay(store, store.prime) end
  end
  if #peak > 1 then peak = ops.where(peak:eq(0), peak:amax(), peak) end -- a group that has had no rows yet
  return modes.with("exact", true, scales.from_amax, peak, policy.cast.target, policy.cast.current_rule)
end

return delayed
