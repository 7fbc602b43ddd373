-- A method, an in-place method and a function for each row of the core's op table.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"

local C, claim, operand = core.C, handle.claim, handle.operand

---@class taper.Tensor
local Tensor = handle.Tensor

local pointwise = {}

---Every row as a function, internal ones too.
---@type table<string, fun(a: taper.Operand, b?: taper.Operand, c?: taper.Operand, d?: taper.Operand): taper.Tensor>
pointwise.ops = {}
---The public rows' help.
---@type table<string, {arity: integer, help: string}>
pointwise.rows = {}

local function operands(name, arity, a, b, c, d)
  if type(a) ~= "cdata" and type(b) ~= "cdata" and type(c) ~= "cdata" then handle.peek(name, a) end
  if arity < 4 and type(d) ~= "nil" or arity < 3 and type(c) ~= "nil" or arity < 2 and type(b) ~= "nil" then
    local takes = ("no options, and %d operand%s"):format(arity, arity > 1 and "s" or "")
    arguments.no_more(name, takes, select(arity, b, c, d))
  end
  return operand(name, a),
    arity > 1 and operand(name, b) or nil,
    arity > 2 and operand(name, c) or nil,
    arity > 3 and operand(name, d) or nil
end

for op = 0, math.huge do
  local info = C.tp_op_describe(op)
  if info == nil then break end
  local name, arity = ffi.string(info.name), info.arity
  -- This is handle.make without varargs, which can make LuaJIT give up on compiling the caller.
  local function apply(a, b, c, d)
    a, b, c, d = operands(name, arity, a, b, c, d)
    if core.before_call then core.before_call() end
    local result = C.tp_apply(op, a, b, c, d)
    if result == nil then result = core.retry(C.tp_apply, op, a, b, c, d) end
    return claim(result)
  end
  pointwise.ops[name] = apply
  if info.help ~= nil then
    pointwise.rows[name] = { arity = arity, help = ffi.string(info.help) }
    Tensor[name] = apply
    Tensor[name .. "_"] = function(a, b, c, d)
      core.check(C.tp_apply_in_place, op, operands(name .. "_", arity, a, b, c, d))
      return a
    end
  end
end

return pointwise
