-- The quantization_config of a config.json: compressed-tensors' in both directions, and DeepSeek's to read.
local arguments = require "taper.internal.arguments"
local json = require "taper.io.json"
local layout = require "taper.models.layout"
local quantize = require("taper.precision.quantize").quantize

local quantization_config = {}

---How some layers are stored.
---@class taper.models.Scheme
---@field format "e4m3"|"nvfp4"|"mxfp4"|"int4"|"int8"
---@field block integer[] the rows and columns that share a scale, where math.huge is all of them
---@field zero_point? boolean
---@field inputs? taper.models.InputScheme
---@field targets? string[] the layers' names, or patterns and classes that stand for them

local ALL = math.huge

local function refuse(format, ...) error("quantization_config: " .. format:format(...), 0) end

local function unsupported(key, value) refuse("%s = %s is not supported", key, arguments.describe(value)) end

local function object(key, value) return arguments.typed("quantization_config", key, value, "table") end

local function size(key, value) return arguments.positive("quantization_config", key, value) end

---compressed-tensors' name for the layout of each format, and the dtype of its scales where that is fixed.
local LAYOUTS = {
  e4m3 = { "float-quantized", type = "float", bits = 8 },
  int4 = { "pack-quantized", type = "int", bits = 4 },
  int8 = { "int-quantized", type = "int", bits = 8 },
  mxfp4 = { "mxfp4-pack-quantized", type = "float", bits = 4, scale_dtype = "torch.uint8" },
  nvfp4 = { "nvfp4-pack-quantized", type = "float", bits = 4, scale_dtype = "torch.float8_e4m3fn" },
}

---Whether compressed-tensors has a layout for a format of this name, with some blocks.
---@param name string
---@return boolean
function quantization_config.has_layout(name) return LAYOUTS[name] ~= nil end

-- ---- Reading ----

local function block_of(settings)
  local strategy = settings.strategy or not settings.group_size and "tensor" or settings.group_size == -1 and "channel"
  if strategy == "tensor" then return { ALL, ALL } end
  if strategy == "channel" or strategy == "token" then return { 1, ALL } end
  if strategy == "block" then
    local sides = object("block_structure", settings.block_structure)
    return { size("block_structure", sides[1]), size("block_structure", sides[2]) }
  end
  if strategy and strategy ~= "group" and strategy ~= "tensor_group" then unsupported("strategy", strategy) end
  return { 1, size("group_size", settings.group_size) }
end

---The format and the block of the settings for weights or for inputs.
local function format_of(settings)
  local kind, bits, block = settings.type or "int", settings.num_bits or 8, block_of(settings)
  local has_tensor_scale, is_fp4 = settings.strategy == "tensor_group", kind == "float" and bits == 4 and block[1] == 1
  local format = is_fp4 and has_tensor_scale and block[2] == 16 and "nvfp4"
    or not has_tensor_scale and (is_fp4 and block[2] == 32 and "mxfp4"
      or kind == "float" and bits == 8 and settings.scale_dtype ~= "torch.uint8" and "e4m3"
      or kind == "int" and bits == 4 and block[1] == 1 and "int4"
      or kind == "int" and bits == 8 and "int8")
  if not format then
    refuse("the type %s with num_bits = %s and the strategy %s is not supported",
      arguments.describe(kind), arguments.describe(bits), arguments.describe(settings.strategy))
  end
  if settings.symmetric == false and format ~= "int4" then unsupported("symmetric", false) end
  return format, block
end

local function input_scheme(settings)
  local format, block = format_of(object("input_activations", settings))
  local round = format == "mxfp4" and function(x) return quantize(x, format, { scale_rule = "even" }) end
    or format == "nvfp4" and function(x, gain) return quantize(x * gain, format, { tensor_scale = false }) / gain end
    or format == "e4m3" and settings.dynamic and function(x)
      return quantize(x, format, { block = block, scale_rule = "absmax" })
    end
    or format == "int8" and settings.dynamic and function(x) return quantize(x, format, { block = block }) end
    or format == "e4m3" and block[1] == ALL and function(x, scale)
      return quantize(x / scale, format, { saturate = true }) * scale
    end
  if not round then refuse("input_activations in %s with these settings are not supported", format) end
  local scale_name = format == "nvfp4" and "input_global_scale" or not settings.dynamic and "input_scale" or nil
  return { round = round, settings = settings, scale_name = scale_name, by_row = not scale_name and block[1] == 1 }
end

local function read_group(group)
  if object("a group", group).output_activations then refuse("output_activations are not supported") end
  local settings = object("weights", group.weights)
  if settings.actorder == "group" or settings.actorder == true then unsupported("actorder", settings.actorder) end
  local format, block = format_of(settings)
  local inputs = group.input_activations and input_scheme(group.input_activations)
  local targets, zero_point = object("targets", group.targets or {}), settings.symmetric == false
  return { format = format, block = block, zero_point = zero_point, inputs = inputs, targets = targets }
end

local function read_compressed_tensors(given)
  for _, key in ipairs({ "kv_cache_scheme", "sparsity_config", "transform_config" }) do
    if given[key] and next(object(key, given[key])) then refuse("%s is not supported", key) end
  end
  if given.quantization_status ~= "compressed" then unsupported("quantization_status", given.quantization_status) end
  local schemes = {}
  for i, name in ipairs(arguments.sorted_keys(object("config_groups", given.config_groups))) do
    schemes[i] = read_group(given.config_groups[name])
  end
  return schemes
end

---With "dynamic", the file leaves the rounding of activations to whoever runs the model.
local function read_deepseek(given)
  for key, only in pairs({ fmt = "e4m3", activation_scheme = "dynamic" }) do
    if (given[key] or only) ~= only then unsupported(key, given[key]) end
  end
  local sides = given.weight_block_size
  local block = block_of({ strategy = sides and "block" or "tensor", block_structure = sides })
  return { { format = "e4m3", block = block } }
end

local METHODS = { ["compressed-tensors"] = read_compressed_tensors, fp8 = read_deepseek }

---The schemes that a quantization_config names. Raises the bare cause, for the caller to name the file.
---@param given any
---@return taper.models.Scheme[]
function quantization_config.read(given)
  local method = object("it", given).quant_method
  return (METHODS[method] or unsupported("quant_method", method))(given)
end

-- ---- Writing ----

local function weight_settings(scheme)
  local own, rows, columns = LAYOUTS[scheme.format], scheme.block[1], scheme.block[2]
  local strategy = rows == ALL and "tensor" or rows > 1 and "block" or columns == ALL and "channel"
    or scheme.format == "nvfp4" and "tensor_group" or "group"
  return {
    type = own.type, num_bits = own.bits, scale_dtype = own.scale_dtype, strategy = strategy, dynamic = false,
    symmetric = not scheme.zero_point, block_structure = strategy == "block" and scheme.block or nil,
    group_size = strategy:find("group") and columns or nil,
  }
end

---How compressed-tensors rounds inputs in a cast's format and blocks, by its own rule for the scales; nil if it cannot.
---@param cast taper.Cast
---@return taper.models.InputScheme?
function quantization_config.inputs_like(cast)
  local format, block = cast.format.name, cast.block or cast.scale == "current" and { ALL, ALL }
  local has_whole_rows = block and (block[1] == 1 or layout.same(block, { ALL, ALL }))
  local fits = (format == "e4m3" or format == "int8") and has_whole_rows and not cast.zero_point
    or format == "mxfp4" and layout.same(block, { 1, 32 })
    or format == "nvfp4" and cast.tensor_scale and layout.same(block, { 1, 16 })
  if not fits then return nil end
  local settings = weight_settings({ format = format, block = block })
  settings.dynamic = format == "nvfp4" and "local" or true
  settings.strategy = settings.strategy == "channel" and "token" or settings.strategy
  return input_scheme(settings)
end

---The quantization_config for layers in these schemes.
---@param schemes table<string, taper.models.Scheme> by the layer's name
---@param plain string[] the names of the linear layers that are not packed
---@return table
function quantization_config.describe(schemes, plain)
  local groups, by_name = {}, {}
  for _, name in ipairs(arguments.sorted_keys(schemes)) do
    local scheme, place = schemes[name], 1
    local group = { format = LAYOUTS[scheme.format][1], weights = weight_settings(scheme) }
    group.input_activations = scheme.inputs and scheme.inputs.settings or json.null
    while groups[place] and not layout.same(groups[place].settings, group) do
      place = place + 1
    end
    groups[place] = groups[place] or { settings = group }
    table.insert(groups[place], name)
  end
  for i, names in ipairs(groups) do
    local targets = groups[2] and table.move(names, 1, #names, 1, {}) or { "Linear" }
    by_name["group_" .. i - 1] = arguments.merged(names.settings, { targets = targets })
  end
  return {
    quant_method = "compressed-tensors", quantization_status = "compressed", config_groups = by_name,
    format = groups[2] and "mixed-precision" or groups[1].settings.format, ignore = json.array(plain),
  }
end

return quantization_config
