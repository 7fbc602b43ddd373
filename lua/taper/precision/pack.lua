-- tp.pack: a tensor held in a format at its true size.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local packing = require "taper.precision.packing"
local quantize = require "taper.precision.quantize"
local scope = require "taper.tensor.scope"

local raise = core.raise

local pack = {}

---A tensor's codes and scales, made by tp.pack.
---@class taper.Packed
---@field format taper.Format
---@field options taper.QuantizeOptions as they were given
---@field package sizes integer[]
---@field package own_dtype taper.Dtype
---@field package dim integer
---@field package layout taper.PackedLayout
---@field package tensors table<string, taper.Tensor>
local Packed = {}
Packed.__index = Packed

function Packed:__tostring()
  return ("packed %s (%s): %d bytes"):format(self.format.name, table.concat(self.sizes, ", "), self:nbytes())
end

---The shape of the tensor that it stands for.
---@return integer[]
function Packed:shape() return { unpack(self.sizes) } end

---The dtype that it was packed from.
---@return taper.Dtype
function Packed:dtype() return self.own_dtype end

---Where its codes and scales are.
---@return string
function Packed:device() return self.tensors.codes:device() end

---The bytes of its codes and scales.
---@return integer
function Packed:nbytes()
  local bytes = 0
  for _, x in pairs(self.tensors) do
    bytes = bytes + x:numel() * x:element_size()
  end
  return bytes
end

---The codes as uint8, packed along the blocks' dimension with the first in the lowest bits: two a byte for 4 bits.
---A float's code is its sign, exponent and mantissa; any other is the value's position from the lowest.
---@return taper.Tensor
function Packed:codes() return quantize.back(self.tensors.codes, self.sizes, self.dim) end

local function per_block(self, fn)
  return scope.fuse(function()
    local x, tiling = fn(packing.unpack_parts(self.layout, self.tensors)), self.layout.tiling
    return x and (tiling and tiling.rows == 1 and quantize.back(x, self.sizes, self.dim) or x):clone()
  end)
end

---What each block's elements are multiplied by, as float32; nil if there is no scale.
---@return taper.Tensor?
function Packed:scales()
  return per_block(self, function(parts) return self.layout.cast:multiplier(parts) end)
end

---What is taken from each block's elements first, as float32; nil if there is no zero point.
---@return taper.Tensor?
function Packed:zero_points()
  return per_block(self, function(parts) return parts.zero and parts.zero:squeeze(-1) end)
end

---What the whole tensor is multiplied by last, as a float32 scalar; nil if there is no tensor scale.
---@return taper.Tensor?
function Packed:tensor_scale() return self.layout.cast:tensor_multiplier(self.tensors) end

---The values, bit for bit those of tp.quantize.
---@param dtype? taper.Dtype the one that it was packed from, by default
---@return taper.Tensor
function Packed:dequantize(dtype)
  arguments.dtype("dequantize", dtype or self.own_dtype)
  return scope.fuse(function()
    local matrix = self.layout.cast:values(packing.unpack(self.layout, self.tensors), dtype or self.own_dtype, true)
    return quantize.back(matrix, self.sizes, self.dim)
  end)
end

---The tensors that it consists of, by name, sharing their storage: `codes`, and the parts of its scales.
---@return table<string, taper.Tensor>
function Packed:state_dict() return arguments.merged(self.tensors) end

local function copy_with(self, tensors)
  return setmetatable(arguments.merged(self, { tensors = tensors }), Packed)
end

---The same on a device.
---@param device string
---@return taper.Packed
function Packed:to(device)
  arguments.device("to", device)
  local tensors = {}
  for name, x in pairs(self.tensors) do
    tensors[name] = x:to(device)
  end
  return copy_with(self, tensors)
end

local function encode(x, cast, dim)
  local matrix = quantize.along(x, dim)
  local rounded = cast:round(matrix, {})
  local layout =
    { cast = cast, columns = matrix:size(2), tiling = rounded.tiling, counts = packing.part_counts(rounded) }
  return packing.pack(cast, rounded), layout
end

---Packs `x`, which has the same shape, into the same storage. It can be part of a compiled step or of a tp.when.
---@param x taper.Tensor
---@return taper.Packed self
function Packed:copy_(x)
  handle.peek("copy_", x)
  if table.concat(x:shape(), ", ") ~= table.concat(self.sizes, ", ") then
    raise("copy_: %s cannot take a tensor of shape %s", tostring(self), arguments.shape_text(x))
  end
  scope.fuse(modes.no_grad, function()
    local tensors = encode(x, self.layout.cast, self.dim)
    for _, name in ipairs(arguments.sorted_keys(tensors)) do
      self.tensors[name]:copy_(tensors[name])
    end
  end)
  return self
end

local function describe(op, shape, dtype, format, options)
  local cast, dim = quantize.describe(op, #shape, format, options)
  if not cast.format.bits then
    raise("%s: %s is a function, so it has no codes; define it by its elements and a scale_rule", op, cast.format.name)
  end
  local scale = cast.scale --[[@as taper.Tensor]]
  if not cast.block and handle.is_tensor(scale) and scale:numel() ~= 1 then
    raise("%s: a scale must have one element; for more, give a block", op)
  end
  local self = { format = cast.format, options = arguments.merged(options or {}), sizes = shape, dim = dim }
  self.own_dtype = dtype
  return setmetatable(self, Packed), cast
end

---Rounds `x` as tp.quantize does, and keeps only its codes and scales.
---@param x taper.Tensor
---@param format taper.Format|string
---@param options? taper.QuantizeOptions
---@return taper.Packed
function pack.pack(x, format, options)
  handle.peek("pack", x)
  local self, cast = describe("pack", x:shape(), x:is_floating_point() and x:dtype() or "float32", format, options)
  self.tensors, self.layout = scope.fuse(modes.no_grad, encode, x, cast, self.dim)
  return self
end

---A packed tensor over existing tensors, as its state_dict gives them.
---@nodoc
---@param op string
---@param tensors table<string, taper.Tensor>
---@param description {shape: integer[], dtype: taper.Dtype, format: taper.Format|string, options?: table}
---@return taper.Packed
function pack.from_tensors(op, tensors, description)
  arguments.sizes(op, description.shape)
  if not core.C.tp_dtype_is_float(arguments.dtype(op, description.dtype)) then
    raise("%s: a packed tensor's dtype must be floating, not %s", op, description.dtype)
  end
  local self, cast = describe(op, description.shape, description.dtype, description.format, description.options)
  local rows = 1
  for d, size in ipairs(self.sizes) do
    if size < 0 then raise("%s: a packed tensor cannot have the size %d", op, size) end
    rows = rows * (d == self.dim and 1 or size)
  end
  self.layout = packing.layout(cast, rows, self.sizes[self.dim] or 1)
  packing.check(op, self.layout, tensors)
  self.tensors = arguments.merged(tensors)
  return self
end

---@nodoc
---@param value any
---@return boolean
function pack.is_packed(value) return getmetatable(value) == Packed end

arguments.strict(Packed)
return pack
