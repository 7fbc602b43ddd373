-- The keys or the values of a cache in a recipe's format, and the form in which the decode kernel reads them.
local arguments = require "taper.internal.arguments"
local blocks = require "taper.precision.blocks"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local packing = require "taper.precision.packing"
local tp = require "taper.tensor"

local C = core.C

local packed_rows = {}

---@class taper.nn.PackedRows
---@field layout taper.PackedLayout
---@field tensors table<string, taper.Tensor> from packing.pack, for all the cache's positions
---@field version ffi.cdata* that of their values when those were made

---@type table<taper.Tensor, taper.nn.PackedRows>
local sources = setmetatable({}, { __mode = "k" })

local function version(x) return C.tp_version(handle.pointer("attention", x)) end

---The values that packed rows stand for. Where only the decode kernel reads them, they are never computed.
---@param rounded taper.Rounded some of the rows
---@param cast taper.Cast
---@param tensors table<string, taper.Tensor>
---@param shape integer[]
---@param dtype taper.Dtype
---@return taper.Tensor
function packed_rows.values(rounded, cast, tensors, shape, dtype)
  local layout = { cast = cast, columns = shape[4], counts = packing.part_counts(rounded) }
  layout.tiling = cast.block and blocks.tiling(shape, cast.block, cast.rule.whole)
  local values = cast:values(packing.unpack(layout, tensors), dtype, true)
  sources[values] = { layout = layout, tensors = tensors, version = version(values) }
  return values
end

---Whether a rule restores a block as it does each element alone, given the part of each scale that lies over it. A
---rule of the user's own need not, so this tries it on one block.
local function restores_elements(layout, device)
  local size, parts, spread = layout.tiling.columns, {}, {}
  local function distinct(count) return (tp.arange(0, count, { dtype = "float32", device = device }) + 2):sqrt() end
  for name, count in pairs(layout.counts) do
    parts[name] = distinct(count):view({ 1, count }) * #name
    spread[name] = parts[name]:view({ count, 1 }):expand({ count, size / count }):reshape({ size, 1 })
  end
  local whole = layout.cast:restore({ elements = distinct(size):view({ 1, size }), parts = parts }, true)
  local alone = layout.cast:restore({ elements = distinct(size):view({ size, 1 }), parts = spread }, true)
  return whole:flatten():eq(alone:flatten()):all():item()
end

local elementwise = setmetatable({}, { __mode = "k" }) -- by rule

local function is_power_of_two(n) return n >= 1 and math.frexp(n) == 0.5 end

local function obstacle(layout, names, device)
  if #names >= C.TP_DECODE_STREAMS then return ("its scales have over %d parts"):format(C.TP_DECODE_STREAMS - 1) end
  local rule = layout.cast.rule
  for _, name in ipairs(names) do
    local span, format = layout.tiling.columns / layout.counts[name], (rule.storage or {})[name]
    if span % 8 ~= 0 and not is_power_of_two(span) then return "its blocks are no power of two or multiple of 8" end
    if format and (format.bits > 16 or not is_power_of_two(format.bits)) then
      return ("its scales have %d bits"):format(format.bits)
    end
  end
  if not (rule and rule.whole) then return nil end
  if elementwise[rule] == nil then
    local ok, same = tp.state(pcall, restores_elements, layout, device)
    elementwise[rule] = ok and same
  end
  return not elementwise[rule] and "its rule does not restore one element at a time" or nil
end

local function table_of(format, finite, device)
  return format:from_codes(tp.arange(0, 2 ^ format.bits, { dtype = "int32", device = device }), finite)
end

---One stream of core/taper/decode.h.
---@class taper.nn.Stream
---@field keys taper.Tensor
---@field values taper.Tensor
---@field table? taper.Tensor
---@field bits integer
---@field span integer

---The streams that hold `k` and `v`, and if there are several, the function from their fields to an element.
---@param k taper.Tensor
---@param v taper.Tensor
---@return taper.nn.Stream[] streams, (fun(...: taper.Tensor): taper.Tensor)? restore
function packed_rows.streams(k, v)
  local plain, keys, values = { { keys = k, values = v, bits = 16, span = 1 } }, sources[k], sources[v]
  if not (keys and values and keys.version == version(k) and values.version == version(v)) then return plain end
  local layout, cast, device = keys.layout, keys.layout.cast, k:device()
  local names = arguments.sorted_keys(layout.counts)
  local why = (cast ~= values.layout.cast or k:size(4) ~= v:size(4)) and "its keys and values differ in format or size"
    or obstacle(layout, names, device)
  if why then
    core.warn("attention unpacks the whole cache for each token, which is slower, since %s", why)
    return plain
  end

  local function stream(name, table, bits, span)
    return { keys = keys.tensors[name], values = values.tensors[name], table = table, bits = bits, span = span }
  end
  local elements = table_of(cast.format, cast.block ~= nil, device)
  if not cast.block then
    local scale = cast.scale --[[@as taper.Tensor]] -- with no blocks it is fixed, and a number serves as well
    elements = cast:restore({ elements = elements, parts = { scale = scale } }, true)
    return { stream("codes", elements, cast.format.bits, 1) }
  end
  local streams = { stream("codes", elements, cast.format.bits, 1) }
  for i, name in ipairs(names) do
    local format, span = (cast.rule.storage or {})[name], layout.tiling.columns / layout.counts[name]
    streams[i + 1] = stream(name, format and table_of(format, false, device), format and format.bits or 32, span)
  end
  return streams, function(element, ...)
    local parts = {}
    for i, name in ipairs(names) do
      parts[name] = select(i, ...)
    end
    return cast:restore({ elements = element, parts = parts }, true)
  end
end

return packed_rows
