-- tp.cuda: devices, streams, events and library versions. It needs only tensors and the core.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local modes = require "taper.tensor.modes"

local C, raise = core.C, core.raise

local cuda = { nvtx = require "taper.cuda.nvtx" }

---Without a name: the default device if that is a GPU, else the first GPU.
local function gpu(op, name)
  if name == nil then name = modes.get_default_device() ~= "cpu" and modes.get_default_device() or "cuda" end
  local code = arguments.device(op, name)
  if code < C.TP_CUDA then raise("%s: %s is not a GPU", op, name) end
  return code
end

---How many GPUs there are; with none, also which piece is missing.
---@return integer, string?
function cuda.device_count() return modes.device_count("cuda") end

---Whether there is a GPU; if not, also which piece is missing.
---@return boolean, string?
function cuda.is_available()
  local count, why = cuda.device_count()
  return count > 0, why
end

---@class taper.cuda.Properties
---@field name string
---@field arch integer the compute capability: 90 for 9.0
---@field sm_count integer
---@field threads_per_sm integer
---@field registers_per_sm integer
---@field shared_per_block integer the most bytes of shared memory that a kernel can ask for
---@field shared_per_sm integer
---@field l2_bytes integer
---@field clock_khz integer
---@field memory_clock_khz integer
---@field memory_bus_bits integer
---@field total_bytes integer
---@field free_bytes integer

local NUMBERS = "arch sm_count threads_per_sm registers_per_sm shared_per_block shared_per_sm l2_bytes clock_khz "
  .. "memory_clock_khz memory_bus_bits total_bytes free_bytes"

---A GPU's name, sizes and clocks.
---@param device? string
---@return taper.cuda.Properties
function cuda.properties(device)
  local described = ffi.new("tp_cuda_properties") --[[@as any]]
  core.check(C.tp_cuda_describe, gpu("cuda.properties", device), described)
  local properties = { name = ffi.string(described.name) }
  for field in NUMBERS:gmatch("%S+") do
    rawset(properties, field, tonumber(described[field]))
  end
  return properties
end

---A library's version (for the driver, the CUDA release that it supports), or nil and how to get it.
---@param library "driver"|"nvrtc"|"cublaslt"|"cudnn"
---@return string?, string?
function cuda.version(library)
  arguments.typed("cuda.version", "the library", library, "string")
  local version = ffi.new("int[3]")
  local status = C.tp_cuda_version(library, version)
  if status == C.TP_INVALID then raise("%s", ffi.string(C.tp_last_error())) end
  if status ~= C.TP_OK then return nil, ffi.string(C.tp_last_error()) end
  local patched = library == "cublaslt" or library == "cudnn"
  return (patched and "%d.%d.%d" or "%d.%d"):format(version[0], version[1], version[2])
end

---While this is on, each product of new sizes first times cuBLASLt's candidates, and keeps the winner in the disk cache
---for later runs that tune. Off by default, unless TAPER_TUNE is 1. Returns the setting.
---@param on? boolean
---@return boolean
function cuda.tune(on)
  if type(on) ~= "nil" then C.tp_cuda_set_tuning(arguments.typed("cuda.tune", "the setting", on, "boolean")) end
  return C.tp_cuda_tuning()
end

-- ---- Streams ----

---A queue of work on a GPU.
---@class taper.cuda.Stream
---@field device string
---@field handle ffi.cdata* the CUstream, for other libraries
local Stream = {}
Stream.__index = Stream

function Stream.__eq(a, b) return a.device == b.device and a.handle == b.handle end

local function get_stream(getter, code)
  local handle = ffi.new("void *[1]")
  core.check(getter, code, handle)
  return setmetatable({ device = ffi.string(C.tp_device_name(code)), handle = handle[0] }, Stream)
end

local function device_of(op, stream)
  if getmetatable(stream) ~= Stream then raise("%s: expected a stream, got %s", op, arguments.describe(stream)) end
  return gpu(op, stream.device)
end

---Another stream, from a pool of 32. With `handle`, a CUstream that another library made and will not destroy.
---@param options? {device?: string, handle?: ffi.cdata*|integer}
---@return taper.cuda.Stream
function cuda.Stream(options)
  options = arguments.options("cuda.Stream", options, { device = arguments.OPTIONAL, handle = arguments.OPTIONAL })
  local code, handle = gpu("cuda.Stream", options.device), options.handle
  if type(handle) == "nil" then return get_stream(C.tp_cuda_stream_new, code) end
  if type(handle) ~= "cdata" then arguments.integer("cuda.Stream", "the handle", handle) end
  return setmetatable({ device = ffi.string(C.tp_device_name(code)), handle = ffi.cast("void *", handle) }, Stream)
end

---The stream that a device's ops go to.
---@param device? string
---@return taper.cuda.Stream
function cuda.current_stream(device) return get_stream(C.tp_cuda_current_stream, gpu("cuda.current_stream", device)) end

---Sends its device's later ops to `stream`. They start after the ops given so far, so tensors stay safe to share.
---@param stream taper.cuda.Stream
function cuda.set_stream(stream)
  core.check(C.tp_cuda_set_stream, device_of("cuda.set_stream", stream), stream.handle)
end

---Calls `fn(...)` with `stream` as the current one.
---@param stream taper.cuda.Stream
---@param fn function
---@param ... any
---@return any ...
function cuda.stream(stream, fn, ...)
  local before = get_stream(C.tp_cuda_current_stream, device_of("cuda.stream", stream))
  cuda.set_stream(stream)
  return core.finally(function() cuda.set_stream(before) end, fn, ...)
end

---Makes this stream's later work wait for the work that `other` has now.
---@param other taper.cuda.Stream
function Stream:wait_stream(other)
  core.check(C.tp_cuda_stream_wait, device_of("wait_stream", other), self.handle, other.handle)
end

---Waits for this stream's work.
function Stream:synchronize() core.check(C.tp_cuda_stream_synchronize, device_of("synchronize", self), self.handle) end

-- ---- Events ----

---A point in a GPU's work.
---@class taper.cuda.Event
---@field private ptr ffi.cdata*
local Event = {}
Event.__index = Event

---An event, to be recorded.
---@param options? {device?: string}
---@return taper.cuda.Event
function cuda.Event(options)
  options = arguments.options("cuda.Event", options, { device = arguments.OPTIONAL })
  local ptr = core.pointer(C.tp_cuda_event_new, gpu("cuda.Event", options.device))
  return setmetatable({ ptr = ffi.gc(ptr, C.tp_cuda_event_free) }, Event)
end

---Puts the event after the work given so far. Returns the event.
---@return taper.cuda.Event
function Event:record()
  core.check(C.tp_cuda_event_record, self.ptr)
  return self
end

---Whether the GPU has reached the event.
---@return boolean
function Event:query()
  local reached = ffi.new("bool[1]")
  core.check(C.tp_cuda_event_query, self.ptr, reached)
  return reached[0]
end

---Waits until the GPU has reached the event.
function Event:synchronize() core.check(C.tp_cuda_event_synchronize, self.ptr) end

---Milliseconds on the GPU from this event to a later one. Waits for both.
---@param later taper.cuda.Event
---@return number
function Event:elapsed_time(later)
  if getmetatable(later) ~= Event then raise("elapsed_time: expected an event, got %s", arguments.describe(later)) end
  local milliseconds = ffi.new("double[1]")
  core.check(C.tp_cuda_event_elapsed, self.ptr, later.ptr, milliseconds)
  return milliseconds[0]
end

arguments.strict(Stream)
arguments.strict(Event)
return arguments.strict(cuda, "cuda.")
