-- Settings that change how ops run.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local guards = require "taper.internal.guards"

local C, current = core.C, core.modes

local modes = {}

---Modes that only Lua reads. Go through modes.get and modes.with, so that traces depend on them.
local state = { device = "cpu" }
local IN_CORE = { grad = true, autocast = true, tf32 = true, repeatable = true, place = true, exact = true }

---Modes that decide what a forward pass computes, which a recompute restores. Files that add such a mode list it here.
modes.replayed = { "autocast", "tf32", "device", "place", "recipe", "monitor" }

---@param name string
---@return any
function modes.get(name)
  if IN_CORE[name] then return current[name] end
  return guards.get(state, name)
end

---@param name string
---@param value any
function modes.set(name, value)
  if IN_CORE[name] then
    current[name] = value
  else
    guards.set(state, name, value)
  end
end

---Calls `fn(...)` with one mode changed.
---@param name string
---@param value any
---@param fn function
---@param ... any
---@return any ...
function modes.with(name, value, fn, ...)
  local before = modes.get(name)
  modes.set(name, value)
  return core.finally(function() modes.set(name, before) end, fn, ...)
end

---Calls `fn(...)` without recording gradients.
---@param fn function
---@param ... any
---@return any ...
function modes.no_grad(fn, ...) return modes.with("grad", false, fn, ...) end

---Calls `fn(...)` recording gradients, also inside tp.no_grad.
---@param fn function
---@param ... any
---@return any ...
function modes.enable_grad(fn, ...) return modes.with("grad", true, fn, ...) end

---Whether ops are being recorded for gradients.
---@return boolean
function modes.is_grad_enabled() return current.grad end

local function switch(op, mode, on)
  if type(on) ~= "nil" and type(on) ~= "boolean" then
    core.raise("%s: expected true or false, got %s", op, arguments.describe(on))
  end
  if on ~= nil then current[mode] = on end
  return current[mode]
end

---Lets float32 products on a GPU round their operands to TF32. Off by default. Returns the setting.
---@param on? boolean
---@return boolean
function modes.allow_tf32(on) return switch("allow_tf32", "tf32", on) end

---Makes every op on a GPU give the same bits on every run, as ops on the CPU always do. Returns the setting.
---@param on? boolean
---@return boolean
function modes.deterministic(on) return switch("deterministic", "repeatable", on) end

---Sets where new tensors go unless told otherwise.
---@param device string
function modes.set_default_device(device)
  modes.set("device", ffi.string(C.tp_device_name(arguments.device("set_default_device", device))))
end

---Where new tensors go unless told otherwise.
---@return string
function modes.get_default_device() return modes.get("device") end

---How many devices of a type ("cuda" by default) there are; with none, also the reason.
---@param kind? string
---@return integer, string?
function modes.device_count(kind)
  local count = C.tp_device_count(arguments.typed("device_count", "the type", kind or "cuda", "string"))
  return count, count == 0 and ffi.string(C.tp_last_error()) or nil
end

---Waits for a device, or for all that hold tensors, and reports a bad index that it met.
---@param device? string
function modes.synchronize(device)
  if device then return core.check(C.tp_synchronize, arguments.device("synchronize", device)) end
  local stats = ffi.new("tp_memory_stats")
  for code = 0, C.TP_DEVICE_LIMIT - 1 do
    C.tp_memory(code, stats)
    if stats.reserved > 0 or code == C.TP_CPU then core.check(C.tp_synchronize, code) end
  end
end

---Restarts the random stream of every device.
---@param seed integer
function modes.seed(seed) core.check(C.tp_seed, ffi.cast("int64_t", arguments.integer("seed", "the seed", seed))) end

---The number of a label, for the mode "place".
---@param label string
---@return integer
function modes.place_of(label)
  local place = core.C.tp_place(label)
  if place == 0 and label:find("^%Z") then core.fail() end
  return place
end

return modes
