-- Precision over time. "nvfp4+bf16@0.9" is nvfp4, and then bf16 once 90% of the steps are done.
local core = require "taper.internal.core"
local setup = require "taper.amp.setup"

local phases = {}

---The precisions that a word names, each with the share of the steps after which it starts. A word that does not end
---in "@NUMBER" is one precision, so a file's name may hold these signs.
---@param precision any
---@return {precision: any, share: number}[]
function phases.parse(precision)
  local list, rest = {}, precision
  while type(rest) == "string" do
    local before, text = rest:match("^(.*)@([^@/]*)$")
    local share = tonumber(text or "")
    if not share then break end
    local earlier, name = before:match("^(.+)%+(.+)$")
    if not earlier or not (share > 0 and share < (list[1] and list[1].share or 1)) then
      core.raise("precision %q: a switch is written as nvfp4+bf16@0.9, with shares that rise from 0 to 1", precision)
    end
    table.insert(list, 1, { precision = name, share = share })
    rest = earlier
  end
  table.insert(list, 1, { precision = rest, share = 0 })
  return list
end

---The recipe files that a word names.
---@param precision any
---@return string[]
function phases.files(precision)
  local paths = {}
  for _, phase in ipairs(phases.parse(precision)) do
    if type(phase.precision) == "string" and phase.precision:find("%.lua$") then paths[#paths + 1] = phase.precision end
  end
  return paths
end

---A run's precisions, in order.
---@class taper.train.Phases
---@field name string
---@field [integer] {precision: taper.Precision, after: integer} it trains the steps after that many

---@param precision any a word, or whatever else tp.precision.setup takes
---@param steps integer
---@return taper.train.Phases
function phases.new(precision, steps)
  local list = {}
  for i, phase in ipairs(phases.parse(precision)) do
    local made = setup.setup(phase.precision)
    list[i] = { precision = made, after = math.floor(phase.share * steps + 1e-6) } -- 0.29 * 100 is just below 29
    list.name = i == 1 and made.name or ("%s+%s@%s"):format(list.name, made.name, phase.share)
  end
  return list
end

---The position in the list of the phase that trains a step.
---@param list taper.train.Phases
---@param step integer from 1
---@return integer
function phases.at(list, step)
  local index = #list
  while index > 1 and list[index].after >= step do
    index = index - 1
  end
  return index
end

return phases
