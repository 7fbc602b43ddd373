-- TensorBoard event files: checksummed records that hold protocol buffers.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local handle = require "taper.tensor.handle"
local utf8 = require "taper.internal.utf8"

local tensorboard = {}

-- ---- Protocol buffers: each function gives one field, by its number ----

local function raw(ctype, value) return ffi.string(ffi.new(ctype .. "[1]", value), ffi.sizeof(ctype)) end

local function varint(value)
  if value < 128 then return string.char(value) end
  return string.char(128 + value % 128) .. varint(math.floor(value / 128))
end

local function integer(number, value) return varint(number * 8) .. varint(value) end
local function double(number, value) return varint(number * 8 + 1) .. raw("double", value) end
local function float(number, value) return varint(number * 8 + 5) .. raw("float", value) end
local function bytes(number, value) return varint(number * 8 + 2) .. varint(#value) .. value end
local function doubles(number, list) return bytes(number, ffi.string(ffi.new("double[?]", #list, list), 8 * #list)) end

local EVENT = { time = 1, step = 2, version = 3, summary = 5 }
local VALUE = { tag = 1, scalar = 2, histogram = 5, tensor = 8, metadata = 9 }
local HISTOGRAM = { min = 1, max = 2, count = 3, sum = 4, squares = 5, edges = 6, counts = 7 }
local TENSOR = { dtype = 1, strings = 8 }
local STRING_DTYPE = 7

-- ---- Records ----

---The data, followed by its masked CRC-32C.
local function with_checksum(data)
  local masked = (bit.ror(bit.tobit(core.C.tp_crc32c(data, #data)), 15) + 0xA282EAD8) % 2 ^ 32
  return data .. raw("uint32_t", masked)
end

---An event file that is being written.
---@class taper.EventWriter
---@field path string
---@field private stream? file*
---@field private epoch number the time of day at which the monotonic clock read 0
local Writer = {}
Writer.__index = Writer

---@private
function Writer:call(method, ...)
  if not self.stream then file.refuse(self.path, "the writer is closed") end
  local code = fs.attempt(self.stream, method, ...)
  if code then file.refuse(self.path, "cannot write it: %s", fs.cause(code)) end
end

---@package
function Writer:add_event(fields)
  local event = double(EVENT.time, self.epoch + core.C.tp_clock()) .. fields
  self:call("write", with_checksum(raw("uint64_t", #event)), with_checksum(event))
end

---@private
function Writer:add_value(op, tag, step, fields)
  if type(tag) ~= "string" then core.raise("%s: the tag must be a string, not %s", op, arguments.describe(tag)) end
  if arguments.integer(op, "the step", step) < 0 then core.raise("%s: the step must not be negative", op) end
  tag = utf8.repair(tag) -- a string in a protocol buffer must be UTF-8
  self:add_event(integer(EVENT.step, step) .. bytes(EVENT.summary, bytes(1, bytes(VALUE.tag, tag) .. fields)))
end

---Adds a point to a curve.
---@param tag string
---@param value number|taper.Tensor
---@param step integer
function Writer:add_scalar(tag, value, step)
  if handle.is_tensor(value) then
    value = handle.Tensor.item(value --[[@as taper.Tensor]])
  end
  if type(value) ~= "number" then core.raise("add_scalar: expected a number, got %s", arguments.describe(value)) end
  self:add_value("add_scalar", tag, step, float(VALUE.scalar, value))
end

---Adds a text, such as a sample.
---@param tag string
---@param text string Markdown
---@param step integer
function Writer:add_text(tag, text, step)
  if type(text) ~= "string" then core.raise("add_text: expected a string, got %s", arguments.describe(text)) end
  local tensor = integer(TENSOR.dtype, STRING_DTYPE) .. bytes(TENSOR.strings, text)
  local plugin = bytes(1, bytes(1, "text"))
  self:add_value("add_text", tag, step, bytes(VALUE.tensor, tensor) .. bytes(VALUE.metadata, plugin))
end

local BINS = 64

---The distribution of a tensor's finite values, in 64 equal bins.
---@param tag string
---@param x taper.Tensor
---@param step integer
function Writer:add_histogram(tag, x, step)
  handle.peek("add_histogram", x)
  local values, count, low, high, sum, squares = ffi.new("double[?]", x:numel()), 0, math.huge, -math.huge, 0, 0
  core.check(core.C.tp_to_numbers, handle.pointer("add_histogram", x), values)
  for i = 0, x:numel() - 1 do
    local value = values[i]
    if math.abs(value) < math.huge then
      values[count], count = value, count + 1
      low, high, sum, squares = math.min(low, value), math.max(high, value), sum + value, squares + value * value
    end
  end
  if count == 0 then core.raise("add_histogram: the tensor has no finite values") end
  local edges, counts, width = {}, {}, high / BINS - low / BINS
  for bin = 1, width > 0 and BINS or 1 do
    edges[bin], counts[bin] = bin == BINS and high or low + bin * width, 0
  end
  for i = 0, count - 1 do
    local bin = width > 0 and math.max(1, math.min(BINS, math.ceil((values[i] - low) / width))) or 1
    counts[bin] = counts[bin] + 1
  end
  local H = HISTOGRAM
  self:add_value(
    "add_histogram",
    tag,
    step,
    bytes(
      VALUE.histogram,
      double(H.min, low)
        .. double(H.max, high)
        .. double(H.count, count)
        .. double(H.sum, sum)
        .. double(H.squares, squares)
        .. doubles(H.edges, edges)
        .. doubles(H.counts, counts)
    )
  )
end

---Hands what was added so far to the system, where TensorBoard can see it.
function Writer:flush() self:call("flush") end

---Ends the file. A second call does nothing.
function Writer:close()
  if self.stream then core.finally(function() self.stream = nil end, self.call, self, "close") end
end

---Starts a new event file in `folder`, which is made if need be.
---@param folder string
---@return taper.EventWriter
function tensorboard.open(folder)
  fs.mkdir(file.path("tensorboard.open", folder))
  local now, path = os.time(), nil
  for attempt = 0, math.huge do
    path = ("%s/events.out.tfevents.%d.taper.%03d"):format(folder, now, attempt)
    if not fs.kind(path) then break end
  end
  local writer = setmetatable({ path = path, stream = fs.open(path, "ab"), epoch = now - core.C.tp_clock() }, Writer)
  writer:add_event(bytes(EVENT.version, "brain.Event:2"))
  writer:flush()
  return writer
end

arguments.strict(Writer)
return arguments.strict(tensorboard, "tensorboard.")
