-- How many targets a loss averaged over, so that batches can be weighted and every target counts the same. A
-- cross-entropy reports through taps, which also come out of a compiled function.
local control = require "taper.tensor.control"
local create = require "taper.tensor.create"
local modes = require "taper.tensor.modes"

local targets = {}

---@class taper.nn.TargetCount
---@field counted taper.Tensor the targets that are not ignored
---@field size taper.Tensor all targets
---@field ignore_index taper.Tensor of the last cross-entropy

local function taps() return control.traced_taps or control.taps end

local function tap_name(field) return "targets: " .. field end

---Called by each cross-entropy that takes a mean. The reports of several add up.
---@param labels taper.Tensor
---@param ignore_index integer
function targets.report(labels, ignore_index)
  if not modes.get("counting_targets") then return end
  local like = { dtype = "int64", device = labels:device() }
  local totals = { counted = labels:long():ne(ignore_index):sum(), size = create.full({}, labels:numel(), like) }
  for _, field in ipairs({ "counted", "size" }) do
    local earlier = taps()[tap_name(field)]
    control.tap(tap_name(field), earlier and earlier + totals[field] or totals[field])
  end
  control.tap(tap_name("ignore_index"), create.full({}, ignore_index, like))
end

local function take_report()
  local report = {}
  for _, field in ipairs({ "counted", "size", "ignore_index" }) do
    report[field], taps()[tap_name(field)] = taps()[tap_name(field)], nil
  end
  return report.counted and report
end

---Calls `loss_fn(...)`, and returns its loss and what the cross-entropies in it reported, if any did.
---@param loss_fn function
---@param ... any
---@return taper.Tensor loss, taper.nn.TargetCount?
function targets.count(loss_fn, ...)
  take_report() -- an error may have left one behind
  local loss = modes.with("counting_targets", true, loss_fn, ...)
  return loss, take_report()
end

return targets
