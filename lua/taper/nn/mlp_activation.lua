-- The activations that an MLP takes by name.
local activation = require "taper.nn.activation"
local arguments = require "taper.internal.arguments"
local tp = require "taper.tensor"

local function gelu_tanh(x) return x:gelu({ approximate = "tanh" }) end

local ACTIVATIONS = {
  geglu = activation.geglu,
  geglu_tanh = function(x)
    return tp.fuse(function()
      local halves = x:chunk(2, -1)
      return gelu_tanh(halves[1]) * halves[2]
    end)
  end,
  gelu = activation.gelu,
  gelu_tanh = gelu_tanh,
  relu = activation.relu,
  silu = activation.silu,
  squared_relu = function(x) return x:relu():square() end,
  swiglu = activation.swiglu,
}
local GATED = { geglu = true, geglu_tanh = true, swiglu = true }

---The function for a name, or the user's own; and whether it is gated, so that it halves the width.
---@param op string
---@param choice string|function
---@return function, boolean
return function(op, choice)
  if type(choice) ~= "string" then return choice, false end
  return arguments.choice(op, "activation", choice, ACTIVATIONS), GATED[choice] == true
end
