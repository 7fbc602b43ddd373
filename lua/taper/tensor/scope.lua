-- Freeing tensors on time, since the collector cannot see how much memory they hold.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local ledger = require "taper.internal.ledger"
local tree = require "taper.tensor.tree"

local C = core.C

local scope = {}

local function mark(value, found)
  if found[value] then return end
  found[value] = true
  if type(value) ~= "table" then return end
  for _, inner in next, value do
    if type(inner) == "table" or type(inner) == "cdata" then mark(inner, found) end
  end
end

local function leave(outer, traced, ok, ...)
  local returned = {}
  mark({ ... }, returned)
  ledger.close(outer, returned, traced)
  if not ok then error((...), 0) end
  return ...
end

---Calls `fn(...)`, then frees the tensors that it made and did not return, keep, or store as a parameter, buffer,
---gradient or state.
---@param fn function
---@param ... any
---@return any ...
function scope.scope(fn, ...) return leave(ledger.open(), C.tp_tracing(), pcall(fn, ...)) end

---Makes the tensor outlive every scope.
---@param self taper.Tensor
---@return taper.Tensor self
function handle.Tensor.keep(self)
  handle.peek("keep", self)
  self.kept_ = true
  return self
end

local function run_fused(fn, ...)
  local results = tree.pack(scope.scope(fn, ...))
  local status = C.tp_fuse_end()
  if status == C.TP_OUT_OF_MEMORY then
    core.collect()
    status = C.tp_fuse_end()
  end
  return status, results
end

---A tp.scope whose ops run together as fused kernels when it ends, with eager's rounding. Composite ops use it so that
---their intermediate results never reach memory.
---@param fn function
---@param ... any
---@return any ...
function scope.fuse(fn, ...)
  C.tp_fuse_begin()
  local ok, status, results = pcall(run_fused, fn, ...)
  if not ok or status == C.TP_OUT_OF_MEMORY then C.tp_fuse_abandon() end
  if not ok then error(status, 0) end
  if status ~= 0 then core.raise("%s", ffi.string(C.tp_last_error())) end
  if core.end_call(nil) then core.collect() end
  return tree.unpack(results)
end

---Bytes of tensor memory: in use, the most in use so far, and held from the system. With no device, the sum over all.
---@param device? string
---@return {live: integer, peak: integer, reserved: integer}
function scope.memory(device)
  ledger.sweep()
  local first = device and arguments.device("memory", device)
  local total, stats = { live = 0, peak = 0, reserved = 0 }, ffi.new("tp_memory_stats")
  for code = first or 0, first or C.TP_DEVICE_LIMIT - 1 do
    C.tp_memory(code, stats)
    for key, sum in pairs(total) do
      total[key] = sum + tonumber(stats[key])
    end
  end
  return total
end

---Restarts the peak that tp.memory reports from what is live now.
function scope.reset_peak_memory()
  ledger.sweep()
  for code = 0, C.TP_DEVICE_LIMIT - 1 do
    C.tp_memory_reset_peak(code)
  end
end

---Collects garbage and gives cached memory back to the system.
function scope.empty_cache()
  core.collect()
  for code = 0, C.TP_DEVICE_LIMIT - 1 do
    C.tp_memory_trim(code)
  end
end

---Makes an allocation fail if it would take the device past `bytes`. Nil lifts the limit.
---@param device string
---@param bytes? integer
function scope.set_memory_limit(device, bytes)
  local op = "set_memory_limit"
  if arguments.integer(op, "the limit", bytes or 0) < 0 then core.raise("%s: the limit must not be negative", op) end
  C.tp_memory_set_limit(arguments.device(op, device), bytes or 0)
end

return scope
