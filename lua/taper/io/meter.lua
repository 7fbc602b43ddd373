-- The progress of a download, or of other work that counts bytes, on stderr.
local Progress = require "taper.internal.progress"
local core = require "taper.internal.core"

local C = core.C

local LEAST_BYTES = 2 ^ 20

---Calls `fn(update)`, which reports the bytes done so far. Small files pass in silence.
---@param label string
---@param total integer
---@param fn fun(update: fun(done: integer)): any
---@return any
return function(label, total, fn)
  local progress, started, first, latest = Progress.new(io.stderr, total), C.tp_clock(), nil, nil

  local function describe()
    local rate = (latest - first) / math.max(C.tp_clock() - started, 1e-3)
    return ("%.1f of %.1f MB  %.1f MB/s  %s"):format(latest / 1e6, total / 1e6, rate / 1e6, label)
  end

  local function update(done)
    if total < LEAST_BYTES or done == latest then return end
    first, latest = first or done, done
    progress:show(done, describe)
  end

  return core.finally(function() progress:close() end, fn, update)
end
