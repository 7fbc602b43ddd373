-- Casts, copies, and reading values into Lua.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"

local C, raise, make, pointer = core.C, core.raise, handle.make, handle.pointer

---@class taper.Tensor
local Tensor = handle.Tensor

---The tensor in another dtype, on another device, or both: `x:to("cuda", "bfloat16")`. Itself if nothing changes.
---@param target string
---@param other? string
---@return taper.Tensor
function Tensor:to(target, other)
  if other then return self:to(target):to(other) end
  local layout = C.tp_layout_of(handle.peek("to", self))
  if type(target) == "string" and (target:find("^cpu") or target:find("^cuda")) then
    local device = arguments.device("to", target)
    return device == layout.device and self or make(C.tp_to_device, pointer("to", self), device)
  end
  local dtype = arguments.dtype("to", target)
  return dtype == layout.stored and self or make(C.tp_cast, pointer("to", self), dtype)
end

---The tensor as float32.
---@return taper.Tensor
function Tensor:float() return self:to("float32") end

---The tensor as float64.
---@return taper.Tensor
function Tensor:double() return self:to("float64") end

---The tensor as float16.
---@return taper.Tensor
function Tensor:half() return self:to("float16") end

---The tensor as bfloat16.
---@return taper.Tensor
function Tensor:bfloat16() return self:to("bfloat16") end

---The tensor as int64.
---@return taper.Tensor
function Tensor:long() return self:to("int64") end

---The tensor as int32.
---@return taper.Tensor
function Tensor:int() return self:to("int32") end

---The tensor as uint8.
---@return taper.Tensor
function Tensor:byte() return self:to("uint8") end

---The tensor as int8.
---@return taper.Tensor
function Tensor:char() return self:to("int8") end

---The tensor as bool.
---@return taper.Tensor
function Tensor:bool() return self:to("bool") end

---The tensor in the dtype of `other`.
---@param other taper.Tensor
---@return taper.Tensor
function Tensor:type_as(other) return self:to(Tensor.dtype(other)) end

---The tensor on the CPU. HiF8 codes are decoded; `to("cpu")` moves them as they are.
---@return taper.Tensor
function Tensor:cpu() return self:to("cpu", self:dtype()) end

---The tensor on a GPU: the one with this number, from 0, or else the one that it is on, or else the first.
---@param index? integer
---@return taper.Tensor
function Tensor:cuda(index)
  if index then return self:to("cuda:" .. arguments.integer("cuda", "the device's number", index)) end
  return self:device() == "cpu" and self:to("cuda") or self
end

---A row-major copy.
---@return taper.Tensor
function Tensor:clone() return make(C.tp_clone, pointer("clone", self)) end

---Itself if it is row-major, else a copy that is.
---@return taper.Tensor
function Tensor:contiguous() return self:is_contiguous() and self or self:clone() end

---Writes `source` into the tensor, broadcasting, casting and crossing devices as needed.
---@param source taper.Operand
---@return taper.Tensor self
function Tensor:copy_(source)
  core.check(C.tp_copy, pointer("copy_", self), handle.operand("copy_", source))
  return self
end

---Sets every element to `value`.
---@param value taper.Operand
---@return taper.Tensor self
function Tensor:fill_(value)
  if handle.is_tensor(value) and Tensor.dim(value --[[@as taper.Tensor]]) > 0 then
    raise("fill_: the value must be a number or a scalar tensor")
  end
  core.check(C.tp_copy, pointer("fill_", self), handle.operand("fill_", value))
  return self
end

---Sets every element to 0.
---@return taper.Tensor self
function Tensor:zero_() return self:fill_(0) end

local function numbers_of(x)
  local numbers = ffi.new("double[?]", x:numel())
  core.check(C.tp_to_numbers, pointer("read", x), numbers)
  return numbers
end

---The value of a one-element tensor: a number, or a boolean for bool. It waits for the device.
---@return any
function Tensor:item()
  if self:numel() ~= 1 then
    raise("item: the tensor must have one element, not shape (%s)", table.concat(self:shape(), ", "))
  end
  local number = numbers_of(self)[0]
  if self:dtype() == "bool" then return number ~= 0 end
  return number
end

---The values as nested lists.
---@return any
function Tensor:totable()
  local numbers, shape, is_bool, at = numbers_of(self), self:shape(), self:dtype() == "bool", -1
  local function nest(depth)
    if depth > #shape then
      at = at + 1
      if is_bool then return numbers[at] ~= 0 end
      return numbers[at]
    end
    local list = {}
    for i = 1, shape[depth] do
      list[i] = nest(depth + 1)
    end
    return list
  end
  return nest(1)
end

---The elements as stored, in row-major order.
---@return string
function Tensor:tobytes()
  local count = self:numel() * self:element_size()
  local bytes = ffi.new("char[?]", count)
  core.check(C.tp_to_bytes, pointer("tobytes", self), bytes)
  return ffi.string(bytes, count)
end

---A value on its way from the device.
---@class taper.Pending
---@field private read ffi.cdata*
---@field private is_bool boolean
local Pending = {}
Pending.__index = Pending

---Whether `get` would return at once.
---@return boolean
function Pending:ready() return C.tp_pending_ready(self.read) end

---Waits for this value alone.
---@return any
function Pending:get()
  local number = ffi.new("double[1]")
  core.check(C.tp_pending_get, self.read, number)
  if self.is_bool then return number[0] ~= 0 end
  return number[0]
end

arguments.strict(Pending)

---Starts reading a one-element tensor without stalling the device.
---@return taper.Pending
function Tensor:item_async()
  local read = ffi.gc(core.pointer(C.tp_item_async, pointer("item_async", self)), C.tp_pending_free)
  core.end_call(nil)
  return setmetatable({ read = read, is_bool = self:dtype() == "bool" }, Pending)
end

---The values as text, summarised if there are many.
---@return string
function Tensor:tostring() return require("taper.tensor.print")(self) end
