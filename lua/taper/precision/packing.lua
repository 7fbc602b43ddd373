-- A rounded matrix as bytes, with each code at its true width, and back. The first code takes the lowest bits.
local arguments = require "taper.internal.arguments"
local blocks = require "taper.precision.blocks"
local control = require "taper.tensor.control"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local modes = require "taper.tensor.modes"
local ops = require("taper.tensor.pointwise").ops
local scope = require "taper.tensor.scope"

local packing = {}

---The fewest codes that fill whole bytes, those bytes, and the bits that each code takes in them.
local function word_of(bits)
  if bits > 8 then return 1, math.ceil(bits / 8), 8 * math.ceil(bits / 8) end
  local codes = 1
  while codes * bits % 8 ~= 0 do
    codes = codes * 2
  end
  return codes, codes * bits / 8, bits
end

local function with_last(shape, ...)
  shape[#shape] = nil
  for _, size in ipairs({ ... }) do
    shape[#shape + 1] = size
  end
  return shape
end

---Where each field of `words` (..., count) starts, as (..., count, fields). It is taken from the index of the whole
---tensor, not broadcast, so that tensors of all sizes share a kernel.
local function offsets(words, fields, bits)
  local index = create.arange(0, words:numel() * fields, { device = words:device() })
  local field = math.frexp(fields) == 0.5 and index:bitwise_and(fields - 1) or index:remainder(fields)
  return (field:to(words:dtype()) * bits):view(with_last(words:shape(), words:size(-1), fields))
end

---(..., n) fields of `bits` as (..., ceil(n / fields)) words.
local function join(x, fields, bits, dtype)
  x = x:to(dtype)
  if fields == 1 then return x end
  if x:size(-1) % fields ~= 0 then x = x:pad({ 0, -x:size(-1) % fields }) end
  x = x:reshape(with_last(x:shape(), x:size(-1) / fields, fields))
  return x:bitwise_left_shift(offsets(x:select(-1, 1), fields, bits)):sum(-1, { dtype = dtype })
end

---The first `count` fields of each row of words.
local function split(words, fields, bits, count)
  if fields == 1 then return words end
  local x = words:unsqueeze(-1):bitwise_right_shift(offsets(words, fields, bits)):bitwise_and(2 ^ bits - 1)
  return x:flatten(-2, -1):narrow(-1, 1, count)
end

---The bytes that a row of `count` codes takes.
---@param count integer
---@param bits integer
---@return integer
function packing.row_bytes(count, bits) return math.ceil(count * select(3, word_of(bits)) / 8) end

local function to_bytes(codes, bits)
  local count, bytes, width = word_of(bits)
  local words = join(codes, count, width, bytes > 3 and "int64" or "int32")
  return split(words, bytes, 8, packing.row_bytes(codes:size(-1), bits)):to("uint8"):contiguous()
end

local function from_bytes(data, bits, length)
  local count, bytes, width = word_of(bits)
  return split(join(data, bytes, 8, bytes > 3 and "int64" or "int32"), count, width, length):to("int32")
end

---The tensors that share a code's bits, from the lowest up. Planes are 8, 4, 2 or 1 bits wide, so that no code crosses
---a byte and one kernel can pack any format.
local function planes_of(bits, planar)
  local planes, shift = {}, 0
  while shift < bits do
    local width = planar and math.min(8, 2 ^ (select(2, math.frexp(bits - shift)) - 1)) or bits
    planes[#planes + 1] = { name = shift == 0 and "codes" or "codes_" .. shift, shift = shift, bits = width }
    shift = shift + width
  end
  return planes
end

local function storage_of(cast, name) return cast.rule and (cast.rule.storage or {})[name] end

local function pack(cast, rounded, planar)
  local codes, tiling, parts = cast.format:to_codes(rounded.elements, cast.block ~= nil), rounded.tiling, rounded.parts
  if tiling then codes = tiling:join(ops.where(parts.scale:narrow(-1, 1, 1):isnan(), 0, codes)) end
  local tensors, planes = {}, planes_of(cast.format.bits, planar)
  for _, plane in ipairs(planes) do
    local field = planes[2] and codes:bitwise_right_shift(plane.shift):bitwise_and(2 ^ plane.bits - 1) or codes
    tensors[plane.name] = to_bytes(field, plane.bits)
  end
  for name, part in pairs(parts) do
    local format = storage_of(cast, name)
    if tiling and name ~= "amax" then part = part:flatten(-2, -1) end
    tensors[name] = format and to_bytes(format:to_codes(part), format.bits) or part:detach():float():clone()
  end
  return tensors
end

---The tensors that hold a rounded matrix: `codes`, and one for each part of its scales. A part that has a storage
---format is packed like the codes, and any other stays float32.
---@param cast taper.Cast
---@param rounded taper.Rounded
---@param planar? boolean cut the codes into planes: `codes`, and `codes_N` from bit N on
---@return table<string, taper.Tensor>
function packing.pack(cast, rounded, planar) return modes.with("exact", true, pack, cast, rounded, planar) end

---How many entries each part of the scales has in a block.
---@param rounded taper.Rounded
---@return table<string, integer>
function packing.part_counts(rounded)
  local counts = {}
  for name, part in pairs(rounded.tiling and rounded.parts or {}) do
    counts[name] = name ~= "amax" and part:size(-1) or nil
  end
  return counts
end

---What a packed matrix needs besides its tensors.
---@class taper.PackedLayout
---@field cast taper.Cast
---@field columns integer
---@field planar? boolean
---@field tiling? taper.Tiling
---@field counts table<string, integer> from packing.part_counts
---@field tensors? table<string, string> the dtype and shape of each, as text

local function described(dtype, ...) return ("%s (%s)"):format(dtype, table.concat({ ... }, ", ")) end

local function layout_of(cast, rows, columns, planar)
  local tiling = cast.block and blocks.tiling({ rows, columns }, cast.block, cast.rule.whole)
  local zeros = create.zeros({ 1, tiling and cast.rule.whole and tiling.columns or 1 }, { device = "cpu" })
  local sample = cast:round(zeros, { dither = function(x) return x end })
  local counts, tensors = packing.part_counts(sample), {}
  for name, x in pairs(packing.pack(cast, sample)) do
    tensors[name] = described(x:dtype(), unpack(x:shape()))
    if counts[name] then
      local format, down, across = storage_of(cast, name), assert(tiling):counts()
      local count = across * counts[name]
      tensors[name] = described(x:dtype(), down, format and packing.row_bytes(count, format.bits) or count)
    end
  end
  for _, plane in ipairs(planes_of(cast.format.bits, planar)) do
    tensors[plane.name] = described("uint8", rows, packing.row_bytes(columns, plane.bits))
  end
  return { cast = cast, columns = columns, planar = planar, tiling = tiling, counts = counts, tensors = tensors }
end

---The layout of a matrix that is not at hand, found by packing one block of zeros.
---@param cast taper.Cast
---@param rows integer
---@param columns integer
---@param planar? boolean
---@return taper.PackedLayout
function packing.layout(cast, rows, columns, planar)
  local layout
  control.state(scope.fuse, function() layout = layout_of(cast, rows, columns, planar) end)
  return layout
end

---Raises unless the tensors are those that a layout from packing.layout describes.
---@param op string
---@param layout taper.PackedLayout
---@param tensors table<string, taper.Tensor>
function packing.check(op, layout, tensors)
  for _, name in ipairs(arguments.sorted_keys(arguments.merged(layout.tensors, tensors))) do
    local x, wanted = tensors[name], layout.tensors[name] or "missing"
    local got = x and described(x:dtype(), unpack(x:shape())) or "missing"
    if got ~= wanted then
      core.raise("%s: the tensor %s of a packed %s is %s, not %s", op, name, layout.cast.format.name, got, wanted)
    end
  end
end

---The scales of packing.pack's result.
---@param layout taper.PackedLayout
---@param tensors table<string, taper.Tensor>
---@return taper.ScaleParts
function packing.unpack_parts(layout, tensors)
  local parts, across = {}, layout.tiling and select(2, layout.tiling:counts())
  for name, part in pairs(tensors) do
    local format, count = storage_of(layout.cast, name), layout.counts[name]
    if format then part = format:from_codes(from_bytes(part, format.bits, across * count)) end
    if count then part = part:reshape(with_last(part:shape(), across, count)) end
    if not name:find("^codes") then parts[name] = part end
  end
  return parts
end

---The inverse of packing.pack.
---@param layout taper.PackedLayout
---@param tensors table<string, taper.Tensor>
---@return taper.Rounded
function packing.unpack(layout, tensors)
  local format, tiling, codes = layout.cast.format, layout.tiling, nil
  for _, plane in ipairs(planes_of(format.bits, layout.planar)) do
    local field = from_bytes(tensors[plane.name], plane.bits, layout.columns)
    codes = codes and codes + field:bitwise_left_shift(plane.shift) or field
  end
  local elements, parts = format:from_codes(codes, tiling ~= nil), packing.unpack_parts(layout, tensors)
  return { elements = tiling and tiling:split(elements) or elements, parts = parts, tiling = tiling }
end

return packing
