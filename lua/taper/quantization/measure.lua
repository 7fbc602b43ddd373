-- Comparing a model with what it was before, with only one block or the head on the device at a time.
local Divergence = require "taper.models.divergence"
local Stream = require "taper.quantization.stream"
local as_matrix = require("taper.precision.blocks").as_matrix
local tp = require "taper.tensor"

local measure = {}

local LOGIT_ROWS = 256

---What is needed to give a model's logits on a text later, whatever has become of the model.
---@class taper.quantization.Snapshot
---@field stream taper.quantization.Stream the head's input
---@field head taper.nn.Module
---@field config table<string, any>

---@param model taper.models.Decoder on the host
---@param job {data: taper.Tensor, length: integer, device: string, dtype: taper.Dtype}
---@param on_block fun(number: integer)
---@return taper.quantization.Snapshot
function measure.snapshot(model, job, on_block)
  local stream = Stream.new(model, job.data:narrow(1, 1, #job.data - 1), job.length, job.device)
  for number, block in ipairs(model.blocks) do
    Stream.visiting(block, job.device, job.dtype, stream.advance, stream, block)
    on_block(number)
  end
  Stream.visiting(model.norm, job.device, job.dtype, stream.advance, stream, model.norm)
  return { stream = stream, head = model.head:clone(), config = model.config }
end

local function compare(model, ids, original, rounded)
  local divergence, done = Divergence.new(), 0
  rounded.stream:each(function(x, number)
    local after, before = as_matrix(x), as_matrix(original.stream.batches[number]:to(x:device()))
    for first = 1, #after, LOGIT_ROWS do
      local rows = math.min(LOGIT_ROWS, #after - first + 1)
      tp.scope(function()
        divergence:add(model.logits(rounded, after:narrow(1, first, rows)),
          model.logits(original, before:narrow(1, first, rows)), ids:narrow(1, done + 2, rows):to(x:device()))
      end)
      done = done + rows
    end
  end)
  return divergence:result()
end

---@param model taper.models.Decoder
---@param job {data: taper.Tensor, device: string, dtype: taper.Dtype}
---@param original taper.quantization.Snapshot
---@param rounded taper.quantization.Snapshot
---@return taper.models.Comparison
function measure.compare(model, job, original, rounded)
  return Stream.visiting(original.head, job.device, job.dtype, Stream.visiting, rounded.head, job.device, job.dtype,
    compare, model, job.data, original, rounded)
end

return measure
