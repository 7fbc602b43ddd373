-- The calibration loop that every method runs on. For each block in turn, a method may observe the inputs of its
-- matrices and adjust them; the last one rounds them; and the text moves on through the rounded block, so that later
-- blocks are calibrated on what they will really get.
local Stream = require "taper.quantization.stream"
local arguments = require "taper.internal.arguments"
local as_matrix = require("taper.precision.blocks").as_matrix
local core = require "taper.internal.core"
local links = require "taper.quantization.links"
local pack = require "taper.precision.pack"
local places = require "taper.models.places"
local storage = require "taper.quantization.storage"
local tp = require "taper.tensor"

local loop = {}

---A way to quantise. Each of its functions is optional, and runs without gradients.
---@class taper.quantization.Method
---@field prepare? fun(model: taper.models.Decoder, visiting: fun(module: taper.nn.Module, fn: function)) runs first, on
---the whole model; `visiting` calls `fn` while a part of it is on the device in float32
---@field observe? fun(x: taper.Tensor): table<string, taper.Tensor> of a batch of a matrix's inputs (tokens, inputs)
---@field combine? fun(a: taper.Tensor, b: taper.Tensor): taper.Tensor what two batches gave; their sum by default
---@field adjust? fun(block: taper.quantization.Block) changes weights or their formats before they are rounded
---@field round? fun(matrix: taper.quantization.Matrix): taper.Packed
---@field runs? boolean it has no `observe`, but needs a calibration text for `block.run`

---@class taper.quantization.Block
---@field module taper.nn.Module
---@field matrices taper.quantization.Matrix[]
---@field links taper.quantization.Link[]
---@field run fun() calls the module on all the calibration text

---A list for each layer. A layer's matrices lie next to each other.
local function by_layer(matrices)
  local lists = {}
  for i, matrix in ipairs(matrices) do
    if i == 1 or matrix.layer ~= matrices[i - 1].layer then lists[#lists + 1] = {} end
    table.insert(lists[#lists], matrix)
  end
  return lists
end

-- ---- Observing ----

---Adds a batch to a tally: {seen, tokens}.
local function record(method, tally, x)
  local seen = tally.seen or {}
  for name, value in pairs(method.observe(x)) do
    seen[name] = seen[name] and seen[name]:copy_((method.combine or tp.add)(seen[name], value)) or value:clone()
  end
  tally.seen, tally.tokens = seen, tally.tokens + #x
  return seen
end

---The hook for one layer. The rows of an input to experts are sorted by expert, and come with their counts.
local function recorder(method, by_expert)
  return function(_, inputs)
    local x, first = as_matrix(inputs[1]), 1
    for expert, count in ipairs(inputs[2] and inputs[2]:totable() or { #x }) do
      if count > 0 then tp.scope(record, method, by_expert[expert], x:narrow(1, first, count)) end
      first = first + count
    end
  end
end

---Runs the text through a block, and gives a tally for each matrix. Those that read the same input share one.
local function observe(method, block, stream)
  local hooks, tallies = {}, {}
  for i, own in ipairs(by_layer(block.matrices)) do
    local by_expert = {}
    for _, matrix in ipairs(own) do
      by_expert[matrix.expert or 1] = by_expert[matrix.expert or 1] or { tokens = 0 }
      tallies[#tallies + 1] = by_expert[matrix.expert or 1]
    end
    hooks[i] = own[1].layer:register_forward_pre_hook(recorder(method, by_expert))
  end
  core.finally(function()
    for _, hook in ipairs(hooks) do
      hook.remove()
    end
  end, stream.each, stream, function(x)
    block.module(x)
    return tallies
  end)
  return tallies
end

local PEAK = { observe = function(x) return { peak = x:abs():max() } end, combine = tp.maximum }

-- ---- Rounding ----

local function nearest(matrix) return (matrix:has_codes() and matrix.pack or matrix.quantize)(matrix, matrix.weight) end

local function round_layer(job, matrices)
  local results, round = {}, job.methods[#job.methods].round
  for i, matrix in ipairs(matrices) do
    if not matrix.weight:isfinite():all():item() then core.raise("%s has a weight that is not finite", matrix.path) end
    results[i] = tp.scope(round or nearest, matrix)
    local shape = arguments.shape_text(matrix.weight)
    if round and not (pack.is_packed(results[i]) and arguments.shape_text(results[i]) == shape) then
      core.raise("%s: the method's round must give a packed matrix of shape %s", matrix.path, shape)
    end
  end
  storage.install(job.modules, matrices, results, job.layout, job.dtype)
end

local function quantize_block(job, module, matrices, stream)
  local block = { module = module, matrices = matrices }
  function block.run() stream:each(function(x) module(x) end) end
  for _, matrix in ipairs(matrices) do
    matrix.weight = matrix:view()
  end
  for _, method in ipairs(job.methods) do
    for i, tally in ipairs(method.observe and observe(method, block, stream) or {}) do
      matrices[i].seen, matrices[i].tokens = tally.seen, tally.tokens
    end
    block.links = links.of(module, matrices)
    if method.adjust then tp.scope(method.adjust, block) end
  end
  for i, tally in ipairs(job.layout.has_static_scales and observe(PEAK, block, stream) or {}) do
    matrices[i].input_peak = tally.seen and tally.seen.peak
  end
  for _, own in ipairs(by_layer(matrices)) do
    tp.scope(round_layer, job, own)
  end
end

local function warn_of_idle_experts(matrices)
  local idle = {}
  for _, matrix in ipairs(matrices) do
    idle[#idle + 1] = matrix.tokens == 0 and matrix or nil
  end
  if not idle[1] then return end
  core.warn("no calibration token reached %d of the experts' matrices, such as number %d of %s; give it more text",
    #idle, idle[1].expert, idle[1].path)
end

---@class taper.quantization.Job
---@field methods taper.quantization.Method[]
---@field matrices taper.quantization.Matrix[]
---@field layout taper.quantization.Layout
---@field calibration? taper.Tensor ids
---@field length integer
---@field device string
---@field dtype taper.Dtype the model's
---@field on_block fun(number: integer)

---Quantises a model on the host, in place.
---@param model taper.models.Decoder
---@param job taper.quantization.Job
function loop.run(model, job)
  local function visiting(module, fn, ...) return Stream.visiting(module, job.device, job.dtype, fn, ...) end
  for _, method in ipairs(job.methods) do
    if method.prepare then tp.scope(method.prepare, model, visiting) end
  end
  job = arguments.merged(job, { modules = places.modules(model) })
  local stream = job.calibration and Stream.new(model, job.calibration, job.length, job.device)
  for number, module in ipairs(model.blocks) do
    local matrices, prefix = {}, ("blocks.%d."):format(number)
    for _, matrix in ipairs(job.matrices) do
      matrices[#matrices + 1] = matrix.path:sub(1, #prefix) == prefix and matrix or nil
    end
    visiting(module, function()
      if matrices[1] then tp.scope(quantize_block, job, module, matrices, stream) end
      if stream and number < #model.blocks then stream:advance(module) end
    end)
    job.on_block(number)
  end
  warn_of_idle_experts(job.matrices)
end

return loop
