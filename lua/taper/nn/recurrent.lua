-- Recurrent layers, with PyTorch's parameter names and order of gates.
local Module = require "taper.nn.module"
local activation = require "taper.nn.activation"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local init = require "taper.nn.initializers"
local tp = require "taper.tensor"
local widen = require("taper.tensor.composite").widen

local nn = {}

---@class taper.nn.RecurrentOptions
---@field num_layers? integer
---@field bias? boolean
---@field batch_first? boolean inputs and outputs are (batch, length, features), not (length, batch, features)
---@field dropout? number between layers
---@field bidirectional? boolean

---A subclass has `gates`, `states` (how many tensors it carries) and `cell`, which gives the next of those from the
---products of the input and of the first of them.
local Recurrent = Module:extend("Recurrent")

local function suffix(layer, direction) return ("_l%d%s"):format(layer - 1, direction == 2 and "_reverse" or "") end

---@param input_size integer
---@param hidden_size integer
---@param options? taper.nn.RecurrentOptions
function Recurrent:init(input_size, hidden_size, options)
  local op, defaults = self.class_name, { num_layers = 1, bias = true, batch_first = false, dropout = 0 }
  defaults.bidirectional = false
  options = arguments.layer_options(op, options, defaults)
  self.input_size = arguments.positive(op, "the input size", input_size)
  self.hidden_size = arguments.positive(op, "the hidden size", hidden_size)
  self.num_layers = arguments.positive(op, "num_layers", options.num_layers)
  self.batch_first, self.directions = options.batch_first, options.bidirectional and 2 or 1
  self.dropout = arguments.fraction(op, "dropout", options.dropout)
  if self.dropout > 0 and self.num_layers == 1 then core.raise("%s: dropout needs more than one layer", op) end
  local rows, bound = self.gates * hidden_size, hidden_size ^ -0.5
  local function new(...) return init.uniform_(init.parameter({ rows, ... }, options), -bound, bound) end
  for layer = 1, self.num_layers do
    for direction = 1, self.directions do
      local name = suffix(layer, direction)
      self["weight_ih" .. name] = new(layer == 1 and input_size or self.directions * hidden_size)
      self["weight_hh" .. name] = new(hidden_size)
      if options.bias then
        self["bias_ih" .. name], self["bias_hh" .. name] = new(), new()
      end
    end
  end
end

---One layer in one direction: its outputs (length, batch, hidden) and its last state.
local function sweep(self, x, state, name, reversed)
  local inputs = tp.linear(x, self["weight_ih" .. name], self["bias_ih" .. name])
  local weight = self["weight_hh" .. name] -- a split one cannot be gathered inside the loop
  local last, outputs = tp.scan(function(carry, input)
    local recurrent = tp.linear(carry[1], weight, self["bias_hh" .. name])
    carry = self.cell(widen(input), widen(recurrent), carry)
    carry[1] = carry[1]:type_as(input)
    return carry, carry[1]
  end, { state[1]:type_as(inputs), state[2] and widen(state[2]) }, inputs, { reverse = reversed })
  return outputs, last
end

local function first_states(self, x, given)
  local op, shape, states = self.class_name, { self.num_layers * self.directions, x:size(2), self.hidden_size }, {}
  if given and self.states == 1 then given = { given } end
  if given and arguments.list(op, "the state", given) ~= self.states then core.raise("%s: the state is {h, c}", op) end
  for i = 1, self.states do
    states[i] = given and given[i] or tp.zeros(shape, { dtype = x:dtype(), device = x:device() })
    if table.concat(handle.Tensor.shape(states[i]), ", ") ~= table.concat(shape, ", ") then
      core.raise("%s: the state must be (%s), not %s", op, table.concat(shape, ", "), arguments.shape_text(states[i]))
    end
  end
  return states
end

---@param x taper.Tensor (length, batch, input_size)
---@param state? taper.Tensor|taper.Tensor[] zeros by default; each tensor is (layers * directions, batch, hidden_size)
---@return taper.Tensor output (length, batch, directions * hidden_size)
---@return taper.Tensor|taper.Tensor[] state the last
function Recurrent:forward(x, state)
  if handle.Tensor.dim(x) ~= 3 or x:size(3) ~= self.input_size or x:size(self.batch_first and 2 or 1) == 0 then
    core.raise("%s: expected (%s, %d) with a length of at least 1, got %s", self.class_name,
      self.batch_first and "batch, length" or "length, batch", self.input_size, arguments.shape_text(x))
  end
  if self.batch_first then x = x:transpose(1, 2) end
  local first, last = first_states(self, x, state), { {}, {} }
  for layer = 1, self.num_layers do
    if layer > 1 then x = activation.dropout(x, self.dropout, { training = self.training }) end
    local outputs = {}
    for direction = 1, self.directions do
      local row = (layer - 1) * self.directions + direction
      local own = { first[1][row], first[2] and first[2][row] }
      outputs[direction], own = sweep(self, x, own, suffix(layer, direction), direction == 2)
      last[1][row], last[2][row] = own[1], own[2]
    end
    x = tp.cat(outputs, 3)
  end
  state = self.states == 1 and tp.stack(last[1]) or { tp.stack(last[1]), tp.stack(last[2]) }
  return self.batch_first and x:transpose(1, 2) or x, arguments.extra_result(state)
end

function Recurrent:extra_repr() return ("%d, %d"):format(self.input_size, self.hidden_size) end

arguments.strict(Recurrent)

---Long short-term memory (Hochreiter and Schmidhuber, 1997): `output, state = lstm(x, state)`, with the state {h, c}.
---@class taper.nn.LSTM: taper.nn.Module
---@overload fun(input_size: integer, hidden_size: integer, options?: taper.nn.RecurrentOptions): taper.nn.Module
nn.LSTM = Recurrent:extend("LSTM")
nn.LSTM.gates, nn.LSTM.states = 4, 2

---@nodoc
function nn.LSTM.cell(input, recurrent, state)
  local admit, forget, candidate, emit = unpack((input + recurrent):chunk(4, -1))
  local memory = forget:sigmoid() * state[2] + admit:sigmoid() * candidate:tanh()
  return { emit:sigmoid() * memory:tanh(), memory }
end

---Gated recurrent units (Cho et al., 2014): `output, h = gru(x, h)`.
---@class taper.nn.GRU: taper.nn.Module
---@overload fun(input_size: integer, hidden_size: integer, options?: taper.nn.RecurrentOptions): taper.nn.Module
nn.GRU = Recurrent:extend("GRU")
nn.GRU.gates, nn.GRU.states = 3, 1

---@nodoc
function nn.GRU.cell(input, recurrent, state)
  local new, old = input:chunk(3, -1), recurrent:chunk(3, -1)
  local reset, keep = (new[1] + old[1]):sigmoid(), (new[2] + old[2]):sigmoid()
  return { (new[3] + reset * old[3]):tanh():lerp(widen(state[1]), keep) }
end

return nn
