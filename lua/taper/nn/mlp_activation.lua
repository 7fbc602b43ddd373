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
local GATES = {
  [ACTIVATIONS.geglu] = activation.gelu,
  [ACTIVATIONS.geglu_tanh] = gelu_tanh,
  [ACTIVATIONS.swiglu] = activation.silu,
}

---The function for a name, or the user's own. A gated one halves the width: it multiplies the second half of its input
---by `gate` of the first.
---@param op string
---@param choice string|function
---@return function activation, function? gate
return function(op, choice)
  local chosen = arguments.is_callable(choice) and choice or arguments.choice(op, "activation", choice, ACTIVATIONS)
  return chosen --[[@as function]], GATES[chosen]
end
