-- Turning packed layers back into plain ones, whose weights can be trained.
local layout = require "taper.models.layout"
local nn = require "taper.nn"
local places = require "taper.models.places"
local shares = require "taper.internal.shares"
local tp = require "taper.tensor"

local function unpack_layers(model)
  local modules, embedding, plain = places.modules(model), model.embed.weight, nil
  for path, packed in pairs(modules) do
    if packed.stored then
      local class, config = getmetatable(model).class, layout.current_config(model)
      plain = plain or places.modules(nn.init.shapes_only(class, config, { device = embedding:device() }))
      local layer, parent, name = plain[path], path:match("^(.-)%.?([^.]+)$")
      if not shares.is_absent(layer.weight) then
        tp.scope(function() places.rebind(layer.weight, packed:dequantize(embedding:dtype())) end)
      end
      layer.bias = packed.bias
      modules[parent][name] = layer:train(packed.training)
    end
  end
end

---@param model taper.models.Decoder
return function(model) shares.without_gathering(unpack_layers, model) end
