-- A linear layer whose weight stays packed, and is widened only for the product that needs it.
local arguments = require "taper.internal.arguments"
local autocast = require "taper.amp.autocast"
local nn = require "taper.nn"
local tp = require "taper.tensor"

---Some rows of a packed layer's weight.
---@class taper.models.PackedPart
---@field weight taper.Packed
---@field inputs? taper.models.InputScheme how the layer's input is rounded for these rows
---@field input_scale? taper.Tensor float32, for a scheme that is not dynamic

---@class taper.models.InputScheme
---@field round fun(x: taper.Tensor, scale?: taper.Tensor): taper.Tensor
---@field settings? table as config.json has them
---@field format? taper.Format in Taper's own layout, in place of those
---@field options? taper.QuantizeOptions
---@field scale_name? string of the tensor that holds its scale
---@field by_row? boolean it treats each row by itself

---Stands in for an nn.Linear, or with `groups` for an nn.GroupedLinear. Its weight is frozen.
---@class taper.models.PackedLinear: taper.nn.Module
local PackedLinear = nn.Module:extend("PackedLinear")

---Floats are kept as their bits, so that a cast of the model leaves them alone.
local function as_buffer(x) return nn.Buffer(x:dtype() == "float32" and x:view("int32") or x:detach()) end

local function from_buffer(x) return x:dtype() == "int32" and x:view("float32") or x end

---A packed tensor of the same description over other tensors.
local function over(weight, tensors)
  return setmetatable(arguments.merged(weight, { tensors = tensors }), getmetatable(weight))
end

---@param parts taper.models.PackedPart[] in the order of their rows, and group after group
---@param replaced taper.nn.Module the layer that it stands in for, whose bias it takes
function PackedLinear:init(parts, replaced)
  local shape = replaced.weight:shape()
  self.groups, self.out_features, self.in_features = shape[3] and shape[1], shape[#shape - 1], shape[#shape]
  local described = {}
  function self.described() return described end -- in a function, which a clone keeps and no search for members enters
  self.bias, self.stored = replaced.bias, {}
  for i, part in ipairs(parts) do
    local buffers = {}
    for name, x in pairs(arguments.merged(part.weight:state_dict(), { input_scale = part.input_scale })) do
      buffers[name] = as_buffer(x)
    end
    self.stored[i], described[i] = buffers, { weight = over(part.weight, {}), inputs = part.inputs }
  end
end

---The parts, over the layer's buffers wherever those now are.
---@return taper.models.PackedPart[]
function PackedLinear:parts()
  local parts = {}
  for i, part in ipairs(self.described()) do
    local tensors, input_scale = {}, self.stored[i].input_scale
    for name, x in pairs(self.stored[i]) do
      tensors[name] = name ~= "input_scale" and from_buffer(x) or nil
    end
    input_scale = input_scale and from_buffer(input_scale)
    parts[i] = { weight = over(part.weight, tensors), inputs = part.inputs, input_scale = input_scale }
  end
  return parts
end

---The weight's values, in the shape of the weight that it replaced.
---@param dtype? taper.Dtype float32 by default
---@return taper.Tensor
function PackedLinear:dequantize(dtype)
  local rows = {}
  for i, part in ipairs(self:parts()) do
    rows[i] = part.weight:dequantize(dtype or "float32")
  end
  local weight = rows[2] and tp.cat(rows, 1) or rows[1]
  return self.groups and weight:view({ self.groups, self.out_features, self.in_features }) or weight
end

local function rounded(x, part)
  return part.inputs and part.inputs.round(x:float(), part.input_scale):to(x:dtype()) or x
end

local function product(self, x, counts, options)
  local parts, dtype, rounds_inputs = self:parts(), autocast.activation_dtype(x), false
  if self.groups then
    return tp.grouped_matmul(rounded(x, parts[1]), self:dequantize(dtype):transpose(2, 3), counts, options)
  end
  for _, part in ipairs(parts) do
    rounds_inputs = rounds_inputs or part.inputs ~= nil
  end
  if not rounds_inputs then return tp.linear(x, self:dequantize(dtype), self.bias) end
  local outputs = {}
  for i, part in ipairs(parts) do -- each may have its own scale for the input
    outputs[i] = tp.linear(rounded(x, part), part.weight:dequantize(dtype))
  end
  local y = tp.cat(outputs, -1)
  return self.bias and y + self.bias:to(y:dtype()) or y
end

---Backward widens the weight again, so that no wide copy is kept for it.
---@param x taper.Tensor (..., in_features)
---@param counts? taper.Tensor the rows of each group
---@param options? table as for tp.grouped_matmul
---@return taper.Tensor
function PackedLinear:forward(x, counts, options)
  local function run(input, sizes) return tp.scope(product, self, input, sizes, options) end
  return x.requires_grad and tp.recompute(run, x, counts) or run(x, counts)
end

function PackedLinear:extra_repr()
  local format = self.described()[1].weight.format.name
  return ("%s%d, %d, %s"):format(self.groups and self.groups .. ", " or "", self.in_features, self.out_features, format)
end

---Puts a packed layer in the place of a model's layer.
---@param modules table<string, taper.nn.Module> the model's, by path
---@param path string
---@param parts taper.models.PackedPart[]
function PackedLinear.replace(modules, path, parts)
  local parent, name = path:match("^(.-)%.?([^.]+)$")
  modules[path] = PackedLinear(parts, modules[path]):train(modules[path].training)
  modules[parent][name] = modules[path]
end

return PackedLinear
