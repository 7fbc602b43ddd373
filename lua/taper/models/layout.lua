-- Whether a model is still what its config describes. A user may have changed its layers since it was made, and a
-- folder must compute what the saved model did.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local members = require "taper.nn.members"
local nn = require "taper.nn"
local tp = require "taper.tensor"

local layout = {}

---The model's config, with what its layers now say about tying, the vocabulary, the context and the blocks.
---@param model taper.models.Decoder
---@return table<string, any>
function layout.current_config(model)
  local embedding, head = model.embed.weight, model.head.weight
  local tied = head ~= nil and head:storage_id() == embedding:storage_id()
    and head:storage_offset() == embedding:storage_offset()
  local config, windowed, sparse = model.config, {}, {}
  for i, block in ipairs(model.blocks) do
    windowed[i], sparse[i] = (block.attention or {}).window ~= nil, block.experts ~= nil
  end
  return arguments.merged(config, {
    windowed = config.window and windowed,
    sparse = config.experts and sparse,
    tied = tied,
    vocab = embedding:size(1),
    context = model.positions and model.positions.weight:size(1),
    layers = #model.blocks,
  })
end

---Whether two settings are equal, as values or as tables of them.
---@param a any
---@param b any
---@return boolean
function layout.same(a, b)
  if type(a) ~= "table" or type(b) ~= "table" then return a == b end
  for key in pairs(arguments.merged(a, b)) do
    if not layout.same(a[key], b[key]) then return false end
  end
  return true
end

---Settings that are read when the model runs, or that only count what a user may resize.
local FOLLOWED = { context = true, vocab = true, layers = true, tied = true, softcap = true, scale_embedding = true }

---Warns of settings that were assigned in `model.config` too late to shape the layers. It is no error, since a user who
---changes the layers by hand must change the config to match before saving.
---@param model taper.models.Decoder
function layout.warn_of_edits(model)
  local built = model.built_with_ or model.config -- a subclass may have a constructor of its own
  for key in pairs(arguments.merged(built, model.config)) do
    if not (FOLLOWED[key] or layout.same(built[key], model.config[key])) then
      core.warn("%s: a change of config.%s does not reach the layers, which are made already; give it to the "
        .. "constructor, or put it in config.json before loading", model.class_name, key)
    end
  end
end

---Fields that leave a model's results in evaluation alone, or only repeat the shapes of its weights.
local HARMLESS = { training = true, p = true, dropout = true, in_features = true, out_features = true, head = true }

---Settings that a layer may lack until a user gives it one.
local OPTIONAL = { bias = true, scaling = true, rotary = true, window = true, scale = true, balance_bias = true }

local function check_module(path, module, wanted)
  for _, key in ipairs(arguments.sorted_keys(arguments.merged(OPTIONAL, wanted.fields_))) do
    local own, value, name = module[key], wanted[key], path .. "." .. key
    if tp.is_tensor(value) then
      if not (tp.is_tensor(own) and layout.same(own:shape(), value:shape())) then
        core.raise("models.save: %s must have the shape %s that the config gives it", name, arguments.shape_text(value))
      end
    elseif not (HARMLESS[key] or members.is_module(value) or layout.same(own, value)) then
      core.raise("models.save: %s differs from what the config gives it, so the folder would be another model", name)
    end
  end
end

---Refuses a model whose layers differ from those that its class makes from `config`.
---@param model taper.models.Decoder
---@param class any
---@param config table<string, any>
function layout.check(model, class, config)
  local own, wanted = {}, nn.init.shapes_only(class, config, { device = "cpu" })
  for _, named in ipairs(model:named_modules()) do
    own[named[1]] = named[2]
  end
  for _, named in ipairs(wanted:named_modules()) do
    local path, module, class_name = named[1], own[named[1]], named[2].class_name
    if not module then core.raise("models.save: the layer %s is missing, or is shared with another", path) end
    if module.class_name == "PackedLinear" then
      if (module.bias == nil) ~= (named[2].bias == nil) then core.raise("models.save: %s.bias differs", path) end
    elseif module.class_name ~= class_name then
      core.warn("models.save: %s is a %s, but will load as a %s", path, module.class_name, class_name)
    elseif module ~= model then
      check_module(path, module, named[2])
    end
  end
end

return layout
