-- Times calls on a device's own clock.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"

local C = core.C

local timer = {}

-- Calls in flight. With many more the driver's queue would fill, and waiting for room would count as the host's time.
local AHEAD = 2

---Calls `before()` and then `fn()`, `count` times. Gives the device's seconds for each `fn`, sorted, and the host's.
---@param device string
---@param count integer
---@param fn function
---@param before? function
---@return number[], number[]
function timer.sample(device, count, fn, before)
  local timeline = core.pointer(C.tp_timeline_new, arguments.device("bench", device))
  return core.finally(function() C.tp_timeline_free(timeline) end, function()
    local samples, hosts, seconds = {}, {}, ffi.new("double[1]")
    local function collect(i)
      core.check(C.tp_timeline_between, timeline, 2 * i - 2, 2 * i - 1, seconds)
      samples[i] = seconds[0]
    end
    for i = 1, count do
      if i > AHEAD then collect(i - AHEAD) end
      if before then before() end
      core.check(C.tp_timeline_mark, timeline)
      local start = C.tp_clock()
      fn()
      hosts[i] = C.tp_clock() - start
      core.check(C.tp_timeline_mark, timeline)
    end
    for i = #samples + 1, count do
      collect(i)
    end
    table.sort(samples)
    table.sort(hosts)
    return samples, hosts
  end)
end

return timer
