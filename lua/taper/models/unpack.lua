-- Turning packed layers back into plain ones, whose weights can be trained.
local layout = require "taper.models.layout"
local nn = require "taper.nn"
local places = require "taper.models.places"
local tp = require "taper.tensor"

---@param model taper.models.Decoder
return function(model)
  local modules, embedding, plain = places.modules(model), model.embed.weight, nil
  for path, packed in pairs(modules) do
    if packed.stored then
      local class, config = getmetatable(model).class, layout.current_config(model)
      plain = plain or places.modules(nn.init.shapes_only(class, config, { device = embedding:device() }))
      local layer, parent, name = plain[path], path:match("^(.-)%.?([^.]+)$")
      tp.scope(function() places.rebind(layer.weight, packed:dequantize(embedding:dtype())) end)
      layer.bias = packed.bias
      modules[parent][name] = layer:train(packed.training)
    end
  end
end
