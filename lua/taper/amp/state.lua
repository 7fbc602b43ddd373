-- Named tensors that last from step to step on the device, for loss scaling and for delayed scales.
local arguments = require "taper.internal.arguments"
local control = require "taper.tensor.control"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local handle = require "taper.tensor.handle"

local state = {}

---@alias taper.amp.Fields table<string, {value: number, dtype?: taper.Dtype, shape?: integer[]}>

---@param fields taper.amp.Fields
---@param device? string
---@return table<string, taper.Tensor>
function state.new(fields, device)
  local tensors = {}
  for name, field in pairs(fields) do
    tensors[name] = control.state(create.full, field.shape or {}, field.value, { dtype = field.dtype, device = device })
  end
  return tensors
end

---Moves a lasting tensor to `device` in place, for a model that moved after the state was made.
---@param x taper.Tensor
---@param device string
---@return taper.Tensor x
function state.follow_one(x, device)
  if x:device() ~= device then control.state(function() x.data = x:to(device) end) end
  return x
end

---The same for each tensor of a table.
---@param tensors table<string, taper.Tensor>
---@param device string
---@return table<string, taper.Tensor> tensors
function state.follow(tensors, device)
  for _, x in pairs(tensors) do
    state.follow_one(x, device)
  end
  return tensors
end

---Raises unless `dict[prefix .. name]` is a tensor of the right shape for every field.
---@param fields taper.amp.Fields
---@param dict table<string, taper.Tensor>
---@param prefix string
function state.check(fields, dict, prefix)
  for _, name in ipairs(arguments.sorted_keys(fields)) do
    local given, wanted = dict[prefix .. name], table.concat(fields[name].shape or {}, ", ")
    if not handle.is_tensor(given) then core.raise("load_state_dict: the tensor %s is missing", prefix .. name) end
    local shape = table.concat(given:shape(), ", ")
    if shape ~= wanted then
      core.raise("load_state_dict: %s has shape (%s), not (%s)", prefix .. name, shape, wanted)
    end
  end
end

return state
