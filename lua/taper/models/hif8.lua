-- Models whose linear weights are one-byte HiF8. The scales are part of such a model, so they never leave it.
local autocast = require "taper.amp.autocast"
local calibration = require "taper.amp.calibration"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local json = require "taper.io.json"
local json_file = require "taper.io.json_file"
local modes = require "taper.tensor.modes"
local tp = require "taper.tensor"

local hif8 = {}

---Under this name transformers finds no weights, where it would take the codes for numbers.
hif8.WEIGHTS = "model.hif8.safetensors"

local KEY = "hif8_scales"

---Makes every call run under the recipe for these scales.
local function use_recipe(model, scales)
  local recipe, features = calibration.calibrated(scales), model.features
  model[KEY] = scales
  function model.features(self, ...)
    if modes.get("recipe") then
      core.raise("this model's weights are HiF8 and bring their own recipe; use fp32 or bf16")
    end
    local dtype = autocast.activation_dtype(self.embed.weight)
    return autocast.autocast({ dtype = dtype, recipe = recipe }, features, self, ...)
  end
end

---Stores the linear weights as HiF8 with these scales, in place.
---@param model taper.models.Decoder
---@param scales taper.Calibration
function hif8.convert(model, scales)
  if model[KEY] then core.raise("to_hif8: the weights are HiF8 already") end
  local own = json.decode(json.encode(scales)) -- store_weights marks its entries
  local ids = tp.zeros({ 1, 1 }, { dtype = "int64", device = model.embed.weight:device() })
  calibration.store_weights(model, function() model:features(ids) end, own)
  use_recipe(model, own)
end

---What to save beside the weights, or nil for a plain model.
---@param model taper.models.Decoder
---@return table<string, string>?
function hif8.metadata(model)
  if model[KEY] then return { [KEY] = json.encode(model[KEY]) } end
  for _, named in ipairs(model:named_parameters()) do
    if named[2]:is_hif8() then
      core.raise("models.save: %s is HiF8, but its scale is unknown; use models.to_hif8", named[1])
    end
  end
end

---Undoes hif8.metadata.
---@param model taper.models.Decoder
---@param path string
---@param metadata table<string, string>
function hif8.restore(model, path, metadata)
  if metadata[KEY] then file.blame(path, use_recipe, model, json_file.decode(path, metadata[KEY])) end
end

return hif8
