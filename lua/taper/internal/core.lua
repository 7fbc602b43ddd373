-- Calling the C library, and how its failures become Lua errors.
local ffi = require "ffi"
local C = require "taper.internal.library"
local ledger = require "taper.internal.ledger"
local utf8 = require "taper.internal.utf8"

local core = {}

core.C = C

---The modes in force: `grad`, `autocast`, `tf32`, `repeatable` and `place`. Change them through taper.tensor.modes.
core.modes = C.tp_modes()

---Where the running layer is in its model, if one is running.
---@type taper.nn.Link?
core.layer = nil

local OWN_FILES = debug.getinfo(1, "S").source:match("^(.*)internal/core%.lua$")

---Whether a function is part of this library.
---@param fn function
---@return boolean
function core.is_own(fn) return debug.getinfo(fn, "S").source:sub(1, #OWN_FILES) == OWN_FILES end

---"file:line" of the innermost caller outside this library.
---@return string?
function core.caller()
  for level = 2, math.huge do
    local frame = debug.getinfo(level, "Sl")
    if not frame then return nil end
    if frame.currentline > 0 and frame.source:sub(1, #OWN_FILES) ~= OWN_FILES then
      return frame.short_src .. ":" .. frame.currentline
    end
  end
end

---Raises a formatted error at the user's line, after the path of the layer that is running.
---@param format string
---@param ... any
function core.raise(format, ...)
  local caller, place = core.caller(), ffi.string(C.tp_place_label(core.modes.place))
  place = utf8.printable(place)
  error((caller and caller .. ": " or "") .. (place ~= "" and place .. ": " or "") .. format:format(...), 0)
end

local warned = {}

---Writes a warning to stderr, on one line, once per distinct text.
---@param format string
---@param ... any
function core.warn(format, ...)
  local text = format:format(...)
  if not warned[text] then io.stderr:write("taper: warning: ", utf8.printable(text), "\n") end
  warned[text] = true
end

---If set, called when dead tensors have been released. Autograd drops the closures of dead tapes with it.
---@type function?
core.after_sweep = nil

---Frees the tensors that Lua can no longer reach.
function core.collect()
  collectgarbage()
  ledger.sweep()
  if core.after_sweep then core.after_sweep() end
  collectgarbage() -- a tape that died in the sweep may have held closures, and they more tensors
  ledger.sweep()
  C.tp_memory_collected()
end

-- The handles of the C call that is being made. A C pointer does not keep its Lua handle alive, so this list does.
local anchors, anchored = { false, false, false, false }, 0 -- luacheck: ignore 241

---Keeps `object` alive until core.end_call.
---@param object any
function core.anchor(object)
  anchored = anchored + 1
  anchors[anchored] = object
end

---Ends a C call: takes a reference to its result, if any, and drops its other tensors and its anchors.
---@param pointer? ffi.cdata*
---@return boolean over_limit whether it is time to collect
function core.end_call(pointer)
  anchors[1], anchors[2], anchors[3], anchors[4] = nil, nil, nil, nil -- a short loop would end the caller's trace
  for i = 5, anchored do
    anchors[i] = nil
  end
  anchored = 0
  local over_limit = C.tp_claim(pointer)
  ledger.sweep()
  return over_limit
end

---If set, called before each op. The anomaly mode notes the Lua line with it.
---@type function?
core.before_call = nil

---Ends a C call that failed, and raises its error.
function core.fail()
  local message = ffi.string(C.tp_last_error())
  core.end_call(nil)
  core.raise("%s", message)
end

local function worth_retrying()
  if C.tp_last_status() ~= C.TP_OUT_OF_MEMORY then return false end
  core.collect()
  for device = 0, C.TP_DEVICE_LIMIT - 1 do
    C.tp_memory_trim(device) -- workspaces, modules and graphs take their memory from the driver
  end
  return true
end

---For a C function that has just returned NULL: out of memory, collects and tries once more; else raises.
---@param fn any
---@param ... any
---@return ffi.cdata*
function core.retry(fn, ...)
  local pointer = worth_retrying() and fn(...) or nil
  if pointer == nil then core.fail() end
  return pointer --[[@as ffi.cdata*]]
end

---Calls a C function that returns a pointer, or NULL on failure, with core.retry.
---@param fn any
---@param ... any
---@return ffi.cdata*
function core.pointer(fn, ...)
  if core.before_call then core.before_call() end
  local pointer = fn(...)
  if pointer == nil then pointer = core.retry(fn, ...) end
  return pointer
end

---The same for a function that returns a status. Tensors that it handed back stay valid until core.end_call.
---@param fn any
---@param ... any
function core.attempt(fn, ...)
  if core.before_call then core.before_call() end
  local status = fn(...)
  if status ~= 0 and worth_retrying() then status = fn(...) end
  if status ~= 0 then core.fail() end
end

---core.attempt, then core.end_call.
---@param fn any
---@param ... any
function core.check(fn, ...)
  core.attempt(fn, ...)
  if core.end_call(nil) then core.collect() end
end

local function finish(cleanup, ok, ...)
  cleanup(ok)
  if not ok then error((...), 0) end
  return ...
end

---Calls `fn(...)`, then `cleanup(ok)` whether or not it raised, and passes on its results or its error.
---@param cleanup fun(ok: boolean)
---@param fn function
---@param ... any
---@return any ...
function core.finally(cleanup, fn, ...) return finish(cleanup, pcall(fn, ...)) end

return core
