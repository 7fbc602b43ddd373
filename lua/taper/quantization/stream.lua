-- A text on its way through a model, one block at a time. The model and the hidden states stay on the host, and
-- only the block at work is on the device, in float32.
local core = require "taper.internal.core"
local nn = require "taper.nn"
local tp = require "taper.tensor"

local BATCH_TOKENS = 2048

---@class taper.quantization.Stream
---@field batches taper.Tensor[] float32 (windows, length, width): the input of the next block
---@field device string
local Stream = {}
Stream.__index = Stream

---Calls `fn(...)` while a module is on the device in float32, and then puts it back on the host in `dtype`.
---@param module taper.nn.Module
---@param device string
---@param dtype taper.Dtype
---@param fn function
---@param ... any
---@return any ...
function Stream.visiting(module, device, dtype, fn, ...)
  local function move(first, second) tp.scope(function() module:to(first, second) end) end
  return core.finally(function() move(dtype, "cpu") end, function(...)
    move(device, "float32")
    return tp.scope(fn, ...)
  end, ...)
end

local function embedded(model, ids)
  local x = nn.embedding(ids, model.embed.weight):float()
  if model.config.scale_embedding then x = x * math.sqrt(model.config.width) end
  return model.positions and x + model.positions.weight:narrow(1, 1, ids:size(2)):float() or x
end

---Cuts a vector of ids into windows that do not overlap, of which the last may be short, and embeds them.
---@param model taper.models.Decoder on the host
---@param ids taper.Tensor
---@param length integer
---@param device string
---@return taper.quantization.Stream
function Stream.new(model, ids, length, device)
  local batches, done = {}, 0
  while done < #ids do
    local size = math.min(length, #ids - done)
    local windows = math.min(math.ceil(BATCH_TOKENS / size), math.floor((#ids - done) / size))
    local part = ids:narrow(1, done + 1, windows * size):cpu():reshape({ windows, size })
    batches[#batches + 1], done = tp.scope(embedded, model, part), done + windows * size
  end
  return setmetatable({ batches = batches, device = device }, Stream)
end

---Calls `fn(batch on the device, its number)` for each batch, in a scope.
---@param fn fun(x: taper.Tensor, number: integer): any what it returns outlives the scope
function Stream:each(fn)
  for i, x in ipairs(self.batches) do
    tp.scope(function() return fn(x:to(self.device), i) end)
  end
end

---Replaces the hidden states by what a module on the device makes of them.
---@param module taper.nn.Module
function Stream:advance(module)
  self:each(function(x, i) self.batches[i]:copy_(module(x):cpu()) end)
end

return Stream
