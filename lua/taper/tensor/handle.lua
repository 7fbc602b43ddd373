-- The Lua object behind a tensor: a counted pointer, which taper.internal.ledger releases.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local ledger = require "taper.internal.ledger"

local C, raise = core.C, core.raise

local handle = {}

---A strided view of storage on a device.
---@class taper.Tensor
---@field grad? taper.Tensor the gradient that backward passes have added up
---@field data taper.Tensor the same storage with no history; assigning replaces the values
---@field requires_grad boolean
---@field ptr_ ffi.cdata* NULL once freed
---@field kept_ boolean scopes leave it alone
---@field traced_ boolean it was freed by the end of a trace
---@field role_ integer for taper.nn: 0, or a mark for a parameter or a buffer
---@field [string] any the methods made from the op table
---@field [integer|table|taper.Tensor] taper.Tensor
---@operator add(taper.Operand): taper.Tensor
---@operator sub(taper.Operand): taper.Tensor
---@operator mul(taper.Operand): taper.Tensor
---@operator div(taper.Operand): taper.Tensor
---@operator mod(taper.Operand): taper.Tensor
---@operator pow(taper.Operand): taper.Tensor
---@operator unm: taper.Tensor
local Tensor = {}
handle.Tensor = Tensor

---The parameters that are alive, each with its place in the order in which they were made.
---@type table<taper.Tensor, integer>
handle.parameters = setmetatable({}, { __mode = "k" })

---@alias taper.Operand taper.Tensor|number|boolean

---Fields such as `grad`, as functions of the tensor; the keys `true` serve indexing.
handle.getters, handle.setters = {}, {}
local getters, setters = handle.getters, handle.setters

---@param name string
local function method(name)
  return function(a, b) return Tensor[name](a, b) end
end

local Handle = ffi.typeof("struct { tp_tensor *ptr_; bool kept_, traced_; uint8_t role_; }")

---Whether a value is a tensor.
---@param value any
---@return boolean
local function is_tensor(value) return type(value) == "cdata" and ffi.istype(Handle, value) end
handle.is_tensor = is_tensor

local function no_order()
  raise("comparison operators cannot give tensors; use a:lt(b), a:le(b), a:gt(b) or a:ge(b)")
end

ffi.metatype(Handle, {
  __index = function(x, key)
    if type(key) ~= "string" then return getters[true](x, key) end
    return Tensor[key] or getters[key] and getters[key](x)
  end,
  __newindex = function(x, key, value)
    if type(key) ~= "string" then return setters[true](x, key, value) end
    if not setters[key] then raise("a tensor has no field %q to set", key) end
    setters[key](x, value)
  end,
  __eq = function(a, b)
    return rawequal(a, b) or is_tensor(a) and is_tensor(b) and a.ptr_ ~= nil and a.ptr_ == b.ptr_
  end,
  __len = function(x) return x:size(1) end,
  __tostring = function(x) return x:tostring() end,
  __concat = function(a, b) return tostring(a) .. tostring(b) end,
  __add = method("add"),
  __sub = method("sub"),
  __mul = method("mul"),
  __div = method("div"),
  __mod = method("remainder"),
  __pow = method("pow"),
  __unm = function(x) return x:neg() end,
  __lt = no_order,
  __le = no_order,
})

---A handle to nothing, which marks the place of a tensor.
handle.placeholder = Handle()

-- ---- From Lua to C ----

local function refuse(op, x)
  if not is_tensor(x) then raise("%s: expected a tensor, got %s", op, arguments.describe(x)) end
  if x.traced_ then
    raise(
      "%s: this tensor was made while a function was being compiled, and has no values. Return it, write it into "
        .. "a lasting tensor with copy_, or make it inside tp.state",
      op
    )
  end
  raise("%s: this tensor was freed when its tp.scope ended; return it from the scope or call :keep()", op)
end

---The C tensor, for a question that runs no op. It is valid until the next op.
---@param op string
---@param x any
---@return ffi.cdata*
local function peek(op, x)
  if not is_tensor(x) or x.ptr_ == nil then refuse(op, x) end
  return x.ptr_
end
handle.peek = peek

---A number that is equal for handles to one tensor, while that lives.
---@param x taper.Tensor
---@return number
function handle.identity(x)
  return tonumber(ffi.cast("uintptr_t", x.ptr_)) --[[@as number]]
end

---The C tensor, as an argument of the very next handle.make or core.check: run no other op in between.
---@param op string
---@param x any
---@return ffi.cdata*
local function pointer(op, x)
  local ptr = peek(op, x)
  core.anchor(x)
  return ptr
end
handle.pointer = pointer

---Like handle.pointer, but numbers and booleans will do. A whole number is an integer to type promotion.
---@param op string
---@param x any
---@return ffi.cdata*
function handle.operand(op, x)
  if type(x) == "number" then
    local whole = x % 1 == 0 and x >= -2 ^ 63 and x < 2 ^ 63 and 1 / x ~= -math.huge
    return whole and C.tp_integer(x) or C.tp_scalar(x)
  end
  if type(x) == "boolean" then return C.tp_boolean(x) end
  if ffi.istype("int64_t", x) then return C.tp_integer(x) end
  return pointer(op, x)
end

local Pointers = ffi.typeof("tp_tensor *[?]")

---An array of `count` C tensors, all NULL.
---@param count integer
---@return ffi.cdata*
function handle.Pointers(count) return arguments.array(Pointers, count) end

---Like handle.pointer, for a list.
---@param op string
---@param list any
---@return integer, ffi.cdata*
function handle.pointers(op, list)
  if type(list) ~= "table" then raise("%s: expected a list of tensors, got %s", op, arguments.describe(list)) end
  local pointers = handle.Pointers(arguments.list(op, "the tensors", list))
  for i = 1, #list do
    pointers[i - 1] = pointer(op, list[i])
  end
  return #list, pointers
end

-- ---- From C to Lua ----

---Takes over a reference.
---@param ptr ffi.cdata*
---@return taper.Tensor
local function wrap(ptr)
  local x = Handle(ptr)
  ledger.add(x, ptr)
  return x --[[@as taper.Tensor]]
end

---Ends a C call that gave the tensor `ptr`.
---@param ptr ffi.cdata*
---@return taper.Tensor
local function claim(ptr)
  local over_limit = core.end_call(ptr)
  local x = wrap(ptr)
  if over_limit then core.collect() end
  return x
end
handle.claim = claim

---Calls a C function that returns a tensor.
---@param fn any
---@param ... any
---@return taper.Tensor
function handle.make(fn, ...) return claim(core.pointer(fn, ...)) end

---A new handle to a tensor that C lent, or nil for NULL.
---@param ptr ffi.cdata*
---@return taper.Tensor?
function handle.borrow(ptr) return ptr ~= nil and wrap(C.tp_retain(ptr)) or nil end

---Handles to the tensors that a core.attempt left in an array, which also ends that call.
---@param count integer
---@param pointers ffi.cdata*
---@return taper.Tensor[]
function handle.take(count, pointers)
  local list = {}
  for i = 1, count do
    list[i] = handle.borrow(pointers[i - 1])
  end
  if core.end_call(nil) then core.collect() end
  return list
end

return handle
