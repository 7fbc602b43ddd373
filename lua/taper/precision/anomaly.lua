-- Anomaly mode: which op made the first NaN or infinity.
local ffi = require "ffi"
local core = require "taper.internal.core"
local modes = require "taper.tensor.modes"
local tree = require "taper.tensor.tree"

local C = core.C

local anomaly = {}

local function locate() C.tp_anomaly_locate(core.caller()) end

---Calls `fn(...)`, a compiled step too, and raises an error with the Lua line, the layer path and the name of the first
---op whose result has a NaN, or an infinity, that its operands did not have. An op of the backward pass has the line
---that called `backward`. It is several times slower, and waits for the device.
---@param fn function|table
---@param ... any
---@return any ...
function anomaly.detect_anomaly(fn, ...)
  if modes.get("anomaly") then return fn(...) end
  if C.tp_tracing() then core.raise("detect_anomaly: call it around a compiled function, not inside one") end
  local report = ffi.new("const char *[1]")
  core.check(C.tp_anomaly_take, report) -- what a call that raised may have left
  C.tp_anomaly_begin()
  core.before_call = locate
  local results = tree.pack(core.finally(function()
    core.before_call = nil
    C.tp_anomaly_end()
  end, modes.with, "anomaly", true, fn, ...))
  core.check(C.tp_anomaly_take, report)
  if report[0] ~= nil then error(ffi.string(report[0]), 0) end
  return tree.unpack(results)
end

return anomaly
