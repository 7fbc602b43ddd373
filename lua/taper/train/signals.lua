-- Signals that would end the process wait until the work is saved.
local ffi = require "ffi"
local core = require "taper.internal.core"

local C = core.C

ffi.cdef 'int tp_raise_signal(int signal) asm("raise");'
local SIGINT = 2

local signals = {}

local depth = 0

---The number of the signal that is waiting, or 0.
---@return integer
function signals.pending() return C.tp_stop_signal() end

---Makes a signal that another rank received wait here too.
---@param signal integer
function signals.adopt(signal)
  if signal ~= 0 and signals.pending() == 0 then ffi.C.tp_raise_signal(signal) end
end

local function deliver(...)
  local signal = depth == 0 and signals.pending() or 0
  if signal == 0 then return ... end
  io.stdout:flush()
  if signal ~= SIGINT then ffi.C.tp_raise_signal(signal) end
  core.raise("interrupted")
end

---Calls `fn(...)`, which should look at signals.pending now and then. A signal that came meanwhile takes effect when
---the outermost such call returns: Ctrl-C as the error "interrupted", and the others as they usually do.
---@param fn function
---@param ... any
---@return any ...
function signals.deferred(fn, ...)
  C.tp_stop_watch_begin()
  depth = depth + 1
  return deliver(core.finally(function()
    depth = depth - 1
    C.tp_stop_watch_end()
  end, fn, ...))
end

return signals
