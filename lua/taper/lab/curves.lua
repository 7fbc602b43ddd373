-- The course of a run, gathered from its records or from its log.
local fs = require "taper.io.fs"
local json = require "taper.io.json"

local curves = {}

---A loss that was not finite is absent, and so is the `snr` of an operand that rounding did not change.
---@class taper.lab.Curves
---@field history {step: integer, loss?: number}[]
---@field validation {step: integer, loss?: number}[]
---@field monitor? taper.MonitorRow[] the latest rows
---@field monitor_history {step: integer, rows: table[]}[] all of them, without their histograms

---@return taper.lab.Curves
function curves.new()
  return { history = json.array({}), validation = json.array({}), monitor_history = json.array({}) }
end

local function finite(number) return number and math.abs(number) < math.huge and number or nil end

---@param self taper.lab.Curves
---@param record taper.train.Record
function curves.add(self, record)
  table.insert(self.history, { step = record.step, loss = finite(record.loss) })
  if record.val_loss then table.insert(self.validation, { step = record.step, loss = finite(record.val_loss) }) end
  if not (record.monitor and record.monitor[1]) then return end
  local rows = {}
  for i, row in ipairs(record.monitor) do
    rows[i] = { layer = row.layer, product = row.product, products = row.products, operand = row.operand,
      snr = finite(row.snr), flushed = row.flushed, clipped = row.clipped }
  end
  self.monitor = record.monitor
  table.insert(self.monitor_history, { step = record.step, rows = rows })
end

---The curves in a log, up to a step if one is given.
---@param path string
---@param last? integer
---@return taper.lab.Curves
function curves.read(path, last)
  local self = curves.new()
  for line in (fs.kind(path) == "file" and fs.read(path) or ""):gmatch("[^\n]+") do
    local record = json.parse(line)
    local step = type(record) == "table" and tonumber(record.step)
    if step and step <= (last or step) then curves.add(self, record) end
  end
  return self
end

return curves
