-- Running a language model over a long text, in windows that do not overlap.
local Divergence = require "taper.models.divergence"
local arguments = require "taper.internal.arguments"
local calibration = require "taper.amp.calibration"
local compile = require("taper.compile").compile
local core = require "taper.internal.core"
local nn = require "taper.nn"
local tp = require "taper.tensor"

local evaluate = {}

local LONGEST_DEFAULT = 1024

---Calls `fn(window)` in a scope for each window, where `window(shift)` gives its ids (1, length) that many places on.
---The last `spare` ids are only there to be shifted to.
local function each_window(op, model, ids, options, spare, fn)
  local context, device = model.config.context, model.embed.weight:device()
  local longest = arguments.options(op, options, { length = math.min(context, LONGEST_DEFAULT) }).length
  if arguments.integer(op, "the length", longest) < 1 or longest > context then
    core.raise("%s: the length must be from 1 to the model's context of %d, not %d", op, context, longest)
  end
  if not tp.is_tensor(ids) or ids:dim() ~= 1 or ids:is_floating_point() or ids:numel() <= spare then
    core.raise("%s: expected a vector of %d or more ids", op, spare + 1)
  end
  local count = ids:numel() - spare
  for first = 1, count, longest do
    local length = math.min(longest, count - first + 1)
    tp.scope(fn, function(shift) return ids:narrow(1, first + shift, length):clone():to(device):unsqueeze(1) end)
  end
end

---@param model taper.models.Decoder
---@param ids taper.Tensor
---@param options? {length?: integer}
---@return number
function evaluate.perplexity(model, ids, options)
  local total = 0
  local score = compile(function(inputs, targets)
    return nn.cross_entropy(model(inputs), targets, { reduction = "sum" })
  end)
  each_window("perplexity", model, ids, options, 1, function(window)
    total = total + score(window(0), window(1)):item()
  end)
  return math.exp(total / (ids:numel() - 1))
end

---Compares two functions from ids to logits, in the windows that `model` takes.
---@param model taper.models.Decoder
---@param ids taper.Tensor
---@param options? {length?: integer}
---@param logits fun(ids: taper.Tensor): taper.Tensor
---@param reference fun(ids: taper.Tensor): taper.Tensor
---@return taper.models.Comparison
function evaluate.compare(model, ids, options, logits, reference)
  local divergence = Divergence.new()
  each_window("eval", model, ids, options, 1, function(window)
    divergence:add(logits(window(0)), reference(window(0)), window(1))
  end)
  return divergence:result()
end

---@param model taper.models.Decoder
---@param ids taper.Tensor
---@param options? {length?: integer}
---@return taper.Calibration
function evaluate.calibrate(model, ids, options)
  return calibration.calibrate(model, function()
    each_window("calibrate", model, ids, options, 0, function(window) model:features(window(0)) end)
  end)
end

return evaluate
