-- Between a packed weight and the tensors that hold it in a folder, which are named by what follows the layer's name.
--
--   FP8    weight (N, K); weight_scale, or DeepSeek's weight_scale_inv, which multiplies all the same
--   FP4    weight_packed (N, K / 2); weight_scale as E4M3 or E8M0; NVFP4's weight_global_scale, which divides
--   INT8   weight (N, K) int8; weight_scale
--   INT4   weight_packed (N, K / 8) int32; weight_scale; weight_shape; weight_zero_point (N / 8, groups) int32
local arguments = require "taper.internal.arguments"
local layout = require "taper.models.layout"
local pack = require "taper.precision.pack"
local quantize = require "taper.precision.quantize"
local tp = require "taper.tensor"

local packed_tensors = {}

local ALL = math.huge

---What NVFP4's tensor scale takes the largest magnitude to: the product of E2M1's and E4M3's largest values.
local NVFP4_RANGE = 6 * 448

local function refuse(format, ...) error(format:format(...), 0) end

local function shifts(fields, bits, x)
  return tp.arange(0, fields * bits, bits, { dtype = "int32", device = x:device() })
end

---The first `count` fields of `bits` bits in each row of words, the lowest first.
local function split(words, bits, count)
  local fields = words:element_size() * 8 / bits
  return tp.fuse(function()
    local all = words:int():unsqueeze(3):bitwise_right_shift(shifts(fields, bits, words)):bitwise_and(2 ^ bits - 1)
    return all:flatten(2):narrow(2, 1, count):to("uint8"):contiguous()
  end)
end

---The inverse of `split`, to words of `dtype`.
local function join(x, bits, dtype)
  local fields = (dtype == "int32" and 32 or 8) / bits
  return tp.fuse(function()
    local padded = x:int():pad({ 0, -x:size(2) % fields }):reshape({ x:size(1), -1, fields })
    return padded:bitwise_left_shift(shifts(fields, bits, x)):sum(3, { dtype = "int32" }):to(dtype)
  end)
end

local function scale_shape(block, shape)
  return { math.max(1, math.ceil(shape[1] / block[1])), math.max(1, math.ceil(shape[2] / block[2])) }
end

-- ---- Reading ----

local function format_of(stored)
  local codes, scale = stored.weight_packed, stored.weight_scale
  if not codes then return stored.weight and stored.weight:dtype() == "int8" and "int8" or "e4m3" end
  return codes:dtype() == "int32" and "int4" or scale and scale:dtype() == "uint8" and "mxfp4" or "nvfp4"
end

---The scheme that a layer's tensors fit. Its name in `targets` decides between several that round inputs differently.
---@return taper.models.Scheme
local function scheme_of(name, stored, shape, schemes)
  local scale, fitting, are_alike = stored.weight_scale or stored.weight_scale_inv, nil, true
  if not scale then refuse("%s.weight_scale is missing", name) end
  for _, scheme in ipairs(schemes) do
    local wanted = scale_shape(scheme.block, shape)
    local fits = layout.same(scale:shape(), wanted) or scale:numel() == 1 and wanted[1] * wanted[2] == 1
    if fits and scheme.format == format_of(stored) and not scheme.zero_point == not stored.weight_zero_point then
      for _, target in ipairs(scheme.targets or {}) do
        if target == name then return scheme end
      end
      fitting = fitting or scheme
      are_alike = are_alike and layout.same((fitting.inputs or {}).settings, (scheme.inputs or {}).settings)
    end
  end
  if not are_alike then refuse("several groups of quantization_config fit %s; name the layers in targets", name) end
  if not fitting then refuse("the tensors of %s fit no group of quantization_config", name) end
  return fitting --[[@as taper.models.Scheme]]
end

---For each format, the tensors of a tp.pack and its options. `take(name, dtype, shape)` gives a stored tensor.
local READERS = {
  e4m3 = function(take, scheme, shape, scales, stored)
    local scale = take(stored.weight_scale and "weight_scale" or "weight_scale_inv", nil, scales)
    scale = scale:dtype() == "uint8" and tp.pow(2, scale:double() - 127) or scale -- E8M0
    local tensors = { codes = take("weight", "e4m3", shape):view("uint8"), scale = scale:float() }
    return tensors, { block = scheme.block, scale_rule = "absmax" }
  end,
  int8 = function(take, scheme, shape, scales)
    local codes = take("weight", "int8", shape):view("uint8"):bitwise_xor(128) -- a code counts from the lowest value
    return { codes = codes, scale = take("weight_scale", nil, scales):float() }, { block = scheme.block }
  end,
  mxfp4 = function(take, _, shape, scales)
    local codes = take("weight_packed", "uint8", { shape[1], math.ceil(shape[2] / 2) })
    return { codes = codes, scale = take("weight_scale", "uint8", scales) }
  end,
  nvfp4 = function(take, _, shape, scales)
    local codes = take("weight_packed", "uint8", { shape[1], math.ceil(shape[2] / 2) })
    local amax = NVFP4_RANGE / take("weight_global_scale", nil, {}):float()
    return { codes = codes, scale = take("weight_scale", "e4m3", scales):view("uint8"), amax = amax }
  end,
  int4 = function(take, scheme, shape, scales, stored)
    local words = take("weight_packed", "int32", { shape[1], math.ceil(shape[2] / 8) })
    local tensors = { codes = split(words, 8, math.ceil(shape[2] / 2)) }
    tensors.scale = take("weight_scale", nil, scales):float()
    if stored.weight_shape and not layout.same(take("weight_shape", nil, { 2 }):totable(), shape) then
      refuse("its weight_shape is not the (%d, %d) that config.json asks for", shape[1], shape[2])
    end
    if scheme.zero_point then -- packed down the rows in the file, and along them here
      local zeros = take("weight_zero_point", "int32", { math.ceil(shape[1] / 8), scales[2] })
      tensors.zero = join(split(zeros:t(), 4, shape[1]):t(), 4, "uint8")
    end
    return tensors, { block = scheme.block, zero_point = scheme.zero_point }
  end,
}

---A layer's stored tensors as a packed weight. Raises the bare cause, for the caller to name the file.
---@param name string the layer's
---@param stored table<string, taper.Tensor>
---@param like {shape: integer[], dtype: taper.Dtype} the weight that it stands for
---@param schemes taper.models.Scheme[]
---@return taper.models.PackedPart
function packed_tensors.read(name, stored, like, schemes)
  local scheme, left = scheme_of(name, stored, like.shape, schemes), arguments.merged(stored)
  local function take(suffix, dtype, shape)
    local x = stored[suffix] or refuse("%s.%s is missing", name, suffix)
    if x:numel() == 1 and (shape[1] or 1) * (shape[2] or 1) == 1 then x = x:view(shape) end
    if x:dtype() ~= (dtype or x:dtype()) or not layout.same(x:shape(), shape) then
      refuse("%s.%s is %s %s, but config.json asks for %s (%s)",
        name, suffix, x:dtype(), arguments.shape_text(x), dtype or x:dtype(), table.concat(shape, ", "))
    end
    left[suffix] = nil
    return x
  end
  local scales = scale_shape(scheme.block, like.shape)
  local tensors, options = READERS[scheme.format](take, scheme, like.shape, scales, stored)
  local scale_name = scheme.inputs and scheme.inputs.scale_name
  local part = { inputs = scheme.inputs, input_scale = scale_name and take(scale_name, nil, {}):float() }
  if next(left) then refuse("%s.%s is not supported", name, arguments.sorted_keys(left)[1]) end
  part.weight = pack.from_tensors(name, tensors, arguments.merged(like, { format = scheme.format, options = options }))
  return part
end

-- ---- Writing ----

local FIXED_BLOCKS = { mxfp4 = { 1, 32 }, nvfp4 = { 1, 16 } }

---The scheme in which a packed matrix is saved, or nil if compressed-tensors has none for it.
---@param weight taper.Packed
---@return taper.models.Scheme?
function packed_tensors.scheme(weight)
  local cast, dim = quantize.describe("models.save", 2, weight.format, weight.options)
  local format, block, tensors = weight.format.name, cast.block or { ALL, ALL }, weight:state_dict()
  if dim ~= 2 or (tensors.amax ~= nil) ~= (format == "nvfp4") then return nil end
  local has_whole_groups = block[1] == 1 and (block[2] == ALL or weight:shape()[2] % block[2] == 0)
  local fits = format == "e4m3" and (has_whole_groups or block[1] > 1 and (block[1] == ALL) == (block[2] == ALL))
    or format == "int4" and has_whole_groups
    or format == "int8" and not tensors.zero and (has_whole_groups or block[1] == ALL and block[2] == ALL)
    or has_whole_groups and layout.same(block, FIXED_BLOCKS[format]) and not weight.options.scale_format
      and tensors.scale:dtype() == "uint8"
  return fits and { format = format, block = block, zero_point = tensors.zero ~= nil } or nil
end

---Scales in the model's dtype if that holds them exactly, as other writers store them.
local function narrowed(scale, dtype) return scale:to(dtype):float():equal(scale) and scale:to(dtype) or scale end

---The tensors that hold some rows of a packed weight.
---@param part taper.models.PackedPart
---@param scheme taper.models.Scheme
---@param first integer at the start of a block
---@param rows integer
---@return table<string, taper.Tensor>
function packed_tensors.write(part, scheme, first, rows)
  local weight, height = part.weight, scheme.block[1]
  local codes, stored = weight:codes():narrow(1, first, rows), {}
  local function own(scales)
    return height == ALL and scales:view({ 1 }) or scales:narrow(1, (first - 1) / height + 1, math.ceil(rows / height))
  end
  if FIXED_BLOCKS[scheme.format] then
    local bytes, gain = own(weight:state_dict().scale), weight:tensor_scale()
    stored.weight_packed, stored.weight_scale = codes, gain and bytes:view("e4m3") or bytes
    stored.weight_global_scale = gain and tp.where(gain:eq(0), 1, gain:reciprocal()):view({ 1 })
  else
    stored.weight_scale = narrowed(own(weight:scales() or tp.ones({}, { device = codes:device() })), weight:dtype())
    stored.weight = scheme.format == "e4m3" and codes:view("e4m3")
      or scheme.format == "int8" and codes:bitwise_xor(128):view("int8") or nil
  end
  if scheme.format == "int4" then
    stored.weight_packed = join(codes, 8, "int32")
    stored.weight_shape = tp.tensor({ rows, weight:shape()[2] }, { dtype = "int64", device = "cpu" })
    stored.weight_zero_point = scheme.zero_point and join((own(weight:zero_points()) + 8):t(), 4, "int32"):t() or nil
  end
  -- A copy, since fused layers share the scale, and a file would hold it under only one of their names.
  if part.input_scale then stored[part.inputs.scale_name] = part.input_scale:view({ 1 }):clone() end
  return stored
end

return packed_tensors
