-- Making tensors.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local scope = require "taper.tensor.scope"

local C, raise, make = core.C, core.raise, handle.make

local create = {}

---@class taper.TensorOptions
---@field dtype? taper.Dtype
---@field device? string
---@field requires_grad? boolean

local OPTIONS = { dtype = arguments.OPTIONAL, device = arguments.OPTIONAL, requires_grad = false }

---Calls `build(dtype code, device code)` with the options' choices, and marks the result as they ask.
---@param op string
---@param options? taper.TensorOptions
---@param dtype taper.Dtype the default
---@param build fun(dtype: integer, device: integer): taper.Tensor
---@return taper.Tensor
function create.with_options(op, options, dtype, build)
  options = arguments.options(op, options, OPTIONS)
  local x =
    build(arguments.dtype(op, options.dtype or dtype), arguments.device(op, options.device or modes.get("device")))
  if options.requires_grad then x.requires_grad = true end
  return x
end

---Copies nested lists into `flat.numbers`, and notes in `flat.any_number` whether one is not a boolean.
local function flatten(data, shape, depth, flat)
  if depth > #shape then
    if type(data) ~= "number" and type(data) ~= "boolean" then
      raise("tensor: expected a number at depth %d, got %s", depth - 1, arguments.describe(data))
    end
    flat.numbers[flat.count], flat.count = data, flat.count + 1
    flat.any_number = flat.any_number or type(data) == "number"
    return
  end
  if type(data) ~= "table" or arguments.list("tensor", "the data", data) ~= shape[depth] then
    local got = type(data) == "table" and "one of " .. #data or arguments.describe(data)
    raise("tensor: the table is ragged: expected a list of %d at depth %d, got %s", shape[depth], depth, got)
  end
  for i = 1, #data do
    flatten(data[i], shape, depth + 1, flat)
  end
end

---A tensor from a number or nested lists: float32 by default, or bool if all are booleans.
---@param data number|boolean|table
---@param options? taper.TensorOptions
---@return taper.Tensor
function create.tensor(data, options)
  local shape, count, first = {}, 1, data
  while type(first) == "table" do
    if #shape == C.TP_MAX_RANK then raise("tensor: a tensor has at most %d dimensions", C.TP_MAX_RANK) end
    shape[#shape + 1], count, first = #first, count * #first, first[1]
  end
  local flat = { numbers = ffi.new("double[?]", count), count = 0, any_number = count == 0 }
  flatten(data, shape, 1, flat)
  local rank, sizes = arguments.sizes("tensor", shape)
  return create.with_options(
    "tensor",
    options,
    flat.any_number and "float32" or "bool",
    function(dtype, device) return make(C.tp_from_numbers, flat.numbers, rank, sizes, dtype, device) end
  )
end

---A tensor from row-major little-endian bytes. With no shape it has one dimension.
---@param bytes string
---@param dtype taper.Dtype
---@param shape? integer[]
---@param options? taper.TensorOptions
---@return taper.Tensor
function create.frombytes(bytes, dtype, shape, options)
  if type(bytes) ~= "string" then raise("frombytes: expected a string, got %s", arguments.describe(bytes)) end
  local code = arguments.dtype("frombytes", dtype)
  local needed = C.tp_dtype_size(code)
  shape = shape or { math.ceil(#bytes / needed) }
  local rank, sizes = arguments.sizes("frombytes", shape)
  for _, size in ipairs(shape) do
    needed = needed * size
  end
  if needed ~= #bytes then
    raise("frombytes: %s of shape (%s) takes %d bytes, not %d", dtype, table.concat(shape, ", "), needed, #bytes)
  end
  return create.with_options(
    "frombytes",
    options,
    dtype,
    function(wanted, device)
      return make(C.tp_from_bytes, bytes, rank, sizes, code, device):to(arguments.dtype_names[wanted])
    end
  )
end

---A tensor whose values are not set.
---@param shape integer[]
---@param options? taper.TensorOptions
---@return taper.Tensor
function create.empty(shape, options)
  local rank, sizes = arguments.sizes("empty", shape)
  return create.with_options(
    "empty",
    options,
    "float32",
    function(dtype, device) return make(C.tp_empty, rank, sizes, dtype, device) end
  )
end

local function filled(op, shape, value, options)
  local rank, sizes = arguments.sizes(op, shape)
  return create.with_options(
    op,
    options,
    type(value) == "boolean" and "bool" or "float32",
    function(dtype, device) return make(C.tp_full, rank, sizes, handle.operand(op, value), dtype, device) end
  )
end

---A tensor with every element `value`.
---@param shape integer[]
---@param value number|boolean
---@param options? taper.TensorOptions
---@return taper.Tensor
function create.full(shape, value, options) return filled("full", shape, value, options) end

---A tensor of zeros.
---@param shape integer[]
---@param options? taper.TensorOptions
---@return taper.Tensor
function create.zeros(shape, options) return filled("zeros", shape, 0, options) end

---A tensor of ones.
---@param shape integer[]
---@param options? taper.TensorOptions
---@return taper.Tensor
function create.ones(shape, options) return filled("ones", shape, 1, options) end

---Refuses a range of values whose ends are outside the dtype's.
---@param op string
---@param dtype integer
---@param first number
---@param last number
function create.check_ends(op, dtype, first, last)
  core.check(C.tp_dtype_check, op, dtype, first)
  core.check(C.tp_dtype_check, op, dtype, last)
end

---first, first + step, ... up to but without `limit`: int64 if all three are whole, else float32. With one number,
---from 0 up to that.
---@param first number
---@param limit? number|taper.TensorOptions
---@param step? number|taper.TensorOptions
---@param options? taper.TensorOptions
---@return taper.Tensor
function create.arange(first, limit, step, options)
  if type(limit) == "table" then
    arguments.no_more("arange", "its options last", step, options)
    limit, options = nil, limit
  elseif type(step) == "table" then
    arguments.no_more("arange", "its options last", options)
    step, options = nil, step
  end
  if not limit and not step then
    first, limit = 0, first
  end
  step = step or 1
  if type(first) ~= "number" or type(limit) ~= "number" or type(step) ~= "number" or step == 0 then
    raise("arange: expected a first value, a limit, and perhaps a step that is not 0")
  end
  local count = arguments.integer("arange", "the count", math.max(0, math.ceil((limit - first) / step)))
  local whole = first % 1 == 0 and step % 1 == 0
  return create.with_options(
    "arange",
    options,
    whole and limit % 1 == 0 and "int64" or "float32",
    function(dtype, device)
      if count > 0 then create.check_ends("arange", dtype, first, first + (count - 1) * step) end
      return scope.fuse(function()
        local x = make(C.tp_iota, count, device)
        if first ~= 0 or step ~= 1 then x = (whole and x or x:to("float64")) * step + first end
        return x:to(arguments.dtype_names[dtype])
      end)
    end
  )
end

---`count` evenly spaced values from `first` to `last`, both included.
---@param first number
---@param last number
---@param count integer
---@param options? taper.TensorOptions
---@return taper.Tensor
function create.linspace(first, last, count, options)
  if type(first) ~= "number" or type(last) ~= "number" or arguments.integer("linspace", "the count", count) < 0 then
    raise("linspace: expected a first value, a last one, and a count that is not negative")
  end
  local step = (last - first) / math.max(count - 1, 1)
  return create.with_options("linspace", options, "float32", function(dtype, device)
    if count > 0 then create.check_ends("linspace", dtype, first, count > 1 and last or first) end
    return scope.fuse(function() -- each half counts from its own end, so both ends are exact
      local at = make(C.tp_iota, count, device):to("float64")
      return at:lt(count / 2):where(first + at * step, last - (count - 1 - at) * step):to(arguments.dtype_names[dtype])
    end)
  end)
end

---Ones on the diagonal and zeros elsewhere; square unless `columns` is given.
---@param rows integer
---@param columns? integer|taper.TensorOptions
---@param options? taper.TensorOptions
---@return taper.Tensor
function create.eye(rows, columns, options)
  if type(columns) == "table" then
    arguments.no_more("eye", "its options last", options)
    columns, options = nil, columns
  end
  local _, sizes = arguments.sizes("eye", { rows, columns or rows })
  return create.with_options("eye", options, "float32", function(dtype, device)
    return scope.fuse(function()
      local down, across = make(C.tp_iota, sizes[0], device), make(C.tp_iota, sizes[1], device)
      return down:unsqueeze(2):eq(across):to(arguments.dtype_names[dtype])
    end)
  end)
end

---The device's random stream, as an int64 tensor {seed, offset}: save it with clone, restore it with copy_.
---@param device? string
---@return taper.Tensor
function create.random_state(device)
  return make(C.tp_random_state, arguments.device("random_state", device or modes.get("device")))
end

return create
