-- How rounded matrices become a model's layers: in compressed-tensors' terms if it has them for all of them, else in
-- Taper's own; or as plain values, for a format that no file can describe.
local PackedLinear = require "taper.models.packed_linear"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local formats = require "taper.precision.formats"
local own_layout = require "taper.models.own_layout"
local pack = require "taper.precision.pack"
local packed_tensors = require "taper.models.packed_tensors"
local places = require "taper.models.places"
local quantization_config = require "taper.models.quantization_config"
local quantize = require "taper.precision.quantize"
local tp = require "taper.tensor"

local storage = {}

local NVFP4_RANGE = 6 * 448

local function cast_of(rounding) return (quantize.describe("quantize", 2, rounding.format, rounding.options)) end

---Whether a rounding, or anything in it, is code.
local function has_code(value)
  if formats.is_format(value) then return not formats.built_in_name(value) and has_code(value.definition) end
  for _, inner in pairs(type(value) == "table" and value or {}) do
    if has_code(inner) then return true end
  end
  return type(value) == "function"
end

---The same values for a model of `dtype`. FP4 in tiles gets each tile's scale on all its rows, as folders have it.
local function restated(weight, dtype)
  local tensors, options, block = weight:state_dict(), weight.options, cast_of(weight).block
  local is_fp4 = weight.format.name == "nvfp4" or weight.format.name == "mxfp4"
  if is_fp4 and block and block[1] > 1 and block[1] == block[2] and tensors.scale:dtype() == "uint8" then
    local rows = tp.arange(0, weight:shape()[1], { device = weight:device() })
    tensors.scale = tensors.scale:index_select(1, rows:floor_divide(block[1]))
    options = arguments.merged(options, { block = block[2] })
  end
  local description = { shape = weight:shape(), dtype = dtype, format = weight.format, options = options }
  return pack.from_tensors("quantize", tensors, description)
end

---Why compressed-tensors cannot hold a matrix, if so.
local function objection(matrix, family, is_calibrated)
  if family.model_type == "gpt2" then return "GPT-2's transposed weights" end
  local columns, block = matrix.layer.weight:size(-1), cast_of(matrix.weights).block
  local sample = restated(matrix:pack(tp.zeros({ 1, columns }, { device = "cpu" })), "float32")
  if not packed_tensors.scheme(sample) then
    local name = sample.format.name
    if not quantization_config.has_layout(name) then return name end
    if not block or block[2] == math.huge or columns % block[2] == 0 then return name .. " scaled this way" end
    return ("%s with %d columns in groups of %d"):format(name, columns, block[2])
  end
  if not matrix.inputs then return nil end
  local name, scheme = matrix.inputs.format.name, quantization_config.inputs_like(cast_of(matrix.inputs))
  if not scheme then return ("inputs in %s with these scales"):format(name) end
  if matrix.expert and not scheme.by_row then return ("experts' inputs in %s with a tensor scale"):format(name) end
  if scheme.scale_name and not is_calibrated then return ("inputs in %s without a calibration text"):format(name) end
end

local function input_scheme(matrix, layout)
  local inputs = matrix.inputs
  if not inputs then return nil end
  return layout.name == "taper" and own_layout.input_scheme(inputs) or quantization_config.inputs_like(cast_of(inputs))
end

---@class taper.quantization.Layout
---@field name "compressed-tensors"|"taper"|"values"
---@field reason? string what compressed-tensors has no layout for
---@field has_static_scales? boolean some inputs' scales come from the matrices' `input_peak`

---The layout that holds all the matrices.
---@param matrices taper.quantization.Matrix[]
---@param family taper.Family
---@param is_calibrated boolean whether there is a text to fix static scales with
---@return taper.quantization.Layout
function storage.choose(matrices, family, is_calibrated)
  local layout, rounds_inputs = { name = "compressed-tensors" }, false
  for _, matrix in ipairs(matrices) do
    rounds_inputs = rounds_inputs or matrix.inputs ~= nil
    if has_code(matrix.weights) or has_code(matrix.inputs) then layout = { name = "values", reason = "a function" } end
    local why = not layout.reason and (matrix.expert or 1) == 1 and tp.scope(objection, matrix, family, is_calibrated)
    if why then layout = { name = "taper", reason = why } end
  end
  if layout.name == "values" and rounds_inputs then
    core.raise("a folder holds no code, so it cannot round inputs beside a format that has functions")
  end
  for _, matrix in ipairs(matrices) do
    if (input_scheme(matrix, layout) or {}).scale_name then layout.has_static_scales = true end
  end
  return layout
end

---What to tell the user about a folder's layout.
---@param result taper.quantization.Result
---@return string
function storage.describe(result)
  if result.layout == "compressed-tensors" then return "in compressed-tensors' layout" end
  if result.layout == "values" then return "as plain rounded weights, since a folder cannot hold a function" end
  return ("in Taper's own layout, which only Taper opens: compressed-tensors has none for %s"):format(result.reason)
end

local function part_of(matrix, result, layout, dtype)
  local part = { weight = restated(result, dtype), inputs = input_scheme(matrix, layout) }
  if part.inputs and part.inputs.scale_name then
    part.input_scale = tp.where(matrix.input_peak:gt(0), NVFP4_RANGE / matrix.input_peak, 1)
  end
  return part
end

---Puts the rounded matrices of one layer in its place, and frees its weight.
---@param modules table<string, taper.nn.Module> the model's, by path
---@param matrices taper.quantization.Matrix[]
---@param results any[] for each of them a taper.Packed, or the values of a format without codes
---@param layout taper.quantization.Layout
---@param dtype taper.Dtype the model's
function storage.install(modules, matrices, results, layout, dtype)
  local parts = {}
  for i, matrix in ipairs(matrices) do
    if layout.name == "values" then
      matrix.weight:copy_(pack.is_packed(results[i]) and results[i]:dequantize() or results[i])
    else
      parts[i] = part_of(matrix, results[i], layout, dtype)
    end
  end
  if not parts[1] then return end
  PackedLinear.replace(modules, matrices[1].path, parts)
  places.rebind(matrices[1].layer.weight, tp.empty({ 0 }))
end

return storage
