-- Layers and losses. Each has a class, such as nn.LayerNorm, and most a function, such as nn.layer_norm.
local arguments = require "taper.internal.arguments"
local members = require "taper.nn.members"

---@class taper.nn
---@field [string] any
local nn = {
  Buffer = members.Buffer,
  Module = require "taper.nn.module",
  Parameter = members.Parameter,
  init = arguments.strict(require "taper.nn.initializers"),
  is_module = members.is_module,
}

local FILES = {
  "activation",
  "attention",
  "attention_tiles",
  "chunked_loss",
  "container",
  "convolution",
  "dot_product",
  "experts",
  "gradients",
  "interpolate",
  "kv_cache",
  "linear",
  "loss",
  "norm",
  "recurrent",
  "rotary",
  "transformer",
  "vision",
}

for _, file in ipairs(FILES) do
  for name, value in pairs(require("taper.nn." .. file)) do
    nn[name] = type(value) == "table" and arguments.strict(value, name .. ":") or value
  end
end

return arguments.strict(nn)
