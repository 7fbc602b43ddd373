-- Quantising a trained language model, block by block, with a method and a calibration text.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local loop = require "taper.quantization.loop"
local measure = require "taper.quantization.measure"
local plan = require "taper.quantization.plan"
local recipes = require "taper.amp.recipe"
local settings = require "taper.models.settings"
local storage = require "taper.quantization.storage"
local tp = require "taper.tensor"

local raise, OPTIONAL, optional = core.raise, arguments.OPTIONAL, arguments.optional

local quantization = {}

local OP = "quantization.apply"
local LONGEST_DEFAULT = 1024

---The built-in methods by name: "rtn", "gptq", "awq", "smoothquant", "hadamard" and "hif8".
---@type table<string, taper.quantization.Method>
quantization.methods = {}
for _, name in ipairs({ "rtn", "gptq", "awq", "smoothquant", "hadamard", "hif8" }) do
  quantization.methods[name] = require("taper.quantization.methods." .. name)
end

local FUNCTION = optional("function")
local METHOD = { prepare = FUNCTION, observe = FUNCTION, combine = FUNCTION, adjust = FUNCTION, round = FUNCTION }
METHOD.runs = false

---Checks a method or a list of them, each a name or a table.
---@nodoc
---@param given any
---@return taper.quantization.Method[] methods
---@return boolean calibrates whether they need a text
function quantization.check_methods(given)
  local list, methods, calibrates = type(given) == "table" and given[1] and given or { given }, {}, false
  for i = 1, arguments.list("quantize", "the methods", list) do
    local method = type(list[i]) == "table" and list[i]
      or arguments.choice("quantize", "method", list[i], quantization.methods)
    methods[i] = arguments.options("quantize: a method", method, METHOD)
    if method.round and i < #list then raise("quantize: method %d rounds the weights, so it must be the last", i) end
    calibrates = calibrates or method.observe ~= nil or method.runs == true
  end
  return methods, calibrates
end

local function check_model(model)
  for _, named in ipairs(model:named_modules()) do
    local module = named[2]
    if module.stored or module.weight and module.weight:is_hif8() then
      raise("%s is quantised already; start from the model that it was made from", named[1])
    end
  end
  if model.embed.weight:device() ~= "cpu" then
    raise('%s: the model must be on the CPU; the option device says where its blocks go to be worked on', OP)
  end
end

local function check_ids(name, ids, least)
  if ids and (ids:dim() ~= 1 or ids:is_floating_point() or #ids < least) then
    raise("%s: %s must be a vector of %d or more ids", OP, name, least)
  end
end

---@class taper.quantization.Options
---@field method? string|taper.quantization.Method|(string|taper.quantization.Method)[] several run in order ("rtn")
---@field calibration? taper.Tensor a vector of ids
---@field data? taper.Tensor other ids, to compare the model on before and after
---@field length? integer tokens in a window; by default the model's context, up to 1,024
---@field device? string where each block is worked on
---@field experts? boolean whether experts are rounded too; they are unless the recipe has `batched = false`
---@field on_progress? fun(stage: "original"|"quantizing"|"quantized", block: integer) called after each block

---@class taper.quantization.Result
---@field layout "compressed-tensors"|"taper"|"values" how tp.models.save will store the model
---@field reason? string what compressed-tensors has no layout for
---@field comparison? taper.models.Comparison with the original, on `data`

local function run(model, job, on_progress)
  local function stage(name)
    return function(number) on_progress(name, number) end
  end
  local original = job.data and measure.snapshot(model, job, stage("original"))
  tp.scope(loop.run, model, arguments.merged(job, { on_block = stage("quantizing") }))
  return original and measure.compare(model, job, original, measure.snapshot(model, job, stage("quantized")))
end

---Rounds a model's linear layers as the forward products of a recipe do, in place. The model is in the host's memory,
---and the device needs room for one block at a time. Afterwards its layers are packed, and it is in evaluation mode.
---@param model taper.models.Decoder
---@param recipe taper.amp.Recipe|taper.amp.RecipeOptions|string such as `{weight = {format = "int4", block = 128}}`
---@param options? taper.quantization.Options
---@return taper.quantization.Result
function quantization.apply(model, recipe, options)
  local family = settings.family_of(OP, model)
  if not recipes.is_recipe(recipe) then recipe = recipes.new(recipe --[[@as string]]) end
  ---@cast recipe taper.amp.Recipe
  local job = arguments.options(OP, options, {
    method = OPTIONAL, calibration = optional("tensor"), data = optional("tensor"), device = tp.get_default_device(),
    length = math.min(model.config.context, LONGEST_DEFAULT), experts = recipe.options.batched ~= false,
    on_progress = function() end,
  })
  arguments.device(OP, job.device)
  if arguments.positive(OP, "the length", job.length) > model.config.context then
    raise("the length must be from 1 to the model's context of %d, not %d", model.config.context, job.length)
  end
  check_ids("calibration", job.calibration, 1)
  check_ids("data", job.data, 2)
  check_model(model)
  local methods, calibrates = quantization.check_methods(job.method or "rtn")
  if calibrates and not job.calibration then raise("%s: the method needs the option calibration", OP) end
  job.methods, job.dtype = methods, model.embed.weight:dtype()
  job.matrices = tp.no_grad(plan.matrices, model:eval(), recipe, job.experts)
  if not job.matrices[1] then raise("%s rounds no weight of this model", tostring(recipe)) end
  job.layout = storage.choose(job.matrices, family, job.calibration ~= nil)
  job.calibration = (calibrates or job.layout.has_static_scales) and job.calibration or nil
  local comparison = tp.scope(tp.no_grad, run, model, job, job.on_progress)
  return { layout = job.layout.name, reason = job.layout.reason, comparison = comparison }
end

return arguments.strict(quantization, "quantization.")
