-- tp.lab.quantize, which is `taper quantize`: from a published model to a folder with packed weights.
local Experiment = require "taper.lab.experiment"
local Progress = require "taper.internal.progress"
local Subject = require "taper.lab.subject"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local flags = require "taper.lab.flags"
local formats = require "taper.precision.formats"
local fs = require "taper.io.fs"
local hub = require "taper.io.hub"
local json_file = require "taper.io.json_file"
local models = require "taper.models"
local quantization = require "taper.quantization"
local setup = require("taper.amp.setup").setup
local text = require "taper.internal.text"
local whole_folder = require "taper.io.whole_folder"

local raise = core.raise

local quantize = {}

local CALIBRATION_TOKENS, TOKENS, HELD_OUT = 2 ^ 17, 2 ^ 15, 0.1

---The command's options.
quantize.groups = { { "Quantising",
  { "format NAME", "of the weights: int4, int8, e4m3, nvfp4, mxfp4, nf4, hif4, ..., or a .lua file that returns one" },
  { "block SIZE", "the weights that share a scale: N, ROWSxCOLUMNS, row or tensor; by default the format's own, a "
    .. "group of up to 128 for int4, and a row for int8 and FP8" },
  { "zero-point", "give each block of an integer format a zero point" },
  { "inputs NAME", "round the layers' inputs too, in this format; int8 and FP8 get a scale for each token" },
  { "precision NAME", "in place of all those: round as a recipe of taper train does in its forward products" },
  { "method A,B,...", "rtn (the default), gptq, awq, smoothquant, hadamard, hif8, or a .lua file; several run in order",
    list = true },
  { "calibration PATH", "the text that the method calibrates on" },
  { "calibration-tokens N", ("use this many, from the start (default: %d)"):format(CALIBRATION_TOKENS), flags.COUNT },
  { "tokens N", ("measure on this many of --data, or of the calibration text's rest (default: %d)"):format(TOKENS),
    flags.COUNT },
  { "dtype TYPE", "of what is not packed; by default the folder's", choices = { "float32", "bfloat16", "float16" } },
  { "out DIR", "a new folder for the model" },
  { "quiet", "show no progress" },
}, Subject.OPTIONS, Subject.DATA }

-- ---- From flags to a recipe ----

local function format_named(name) return formats.format(flags.is_file(name) and flags.run_file(name) or name) end

local function block_named(word)
  local rows, columns = word:match("^(%d+)x(%d+)$")
  return rows and { tonumber(rows), tonumber(columns) } or tonumber(word) or word
end

---The usual group, or the largest that the model's widths hold a whole number of.
local function usual_group(model)
  local size = 128
  for _, module in ipairs(model.blocks:modules()) do
    local columns = module.class_name:find("Linear$") and module.weight and module.weight:size(-1) or size
    while size > 16 and columns % size ~= 0 do
      size = size / 2
    end
  end
  return size
end

---A row for FP8 and int8, whose formats leave the choice open. Other formats are scaled as they say, if at all.
local function usual_block(format)
  return (format.name == "int8" or format.name == "e4m3" or format.name == "e5m2") and "row" or nil
end

local function operand(format, block, dtype)
  local is_integer, is_open = format.definition.integer ~= nil, block and not format.block
  local is_free = (is_integer or is_open) and not (format.definition.scale_format or format.scale_rule)
  -- Servers hold such scales in the model's dtype, so they are chosen from its values.
  local scale_format = is_free and dtype ~= "float32" and dtype or nil
  local scale_rule = is_free and not is_integer and "absmax" or nil
  return { format = format, block = block, scale_rule = scale_rule, scale_format = scale_format }
end

---Checks the names before the model is loaded, and gives the function from the model to its recipe.
local function recipe_maker(options)
  if options.precision then
    for _, key in ipairs({ "format", "block", "zero_point", "inputs" }) do
      if options[key] then raise("%s cannot go with --precision, whose recipe says it all", flags.spelled(key)) end
    end
    local recipe = setup(options.precision).recipe
    if not recipe then raise("--precision %s has no recipe to round by", options.precision) end
    return function() return recipe end
  end
  local format = format_named(options.format or raise("give --format or --precision"))
  local inputs = options.inputs and format_named(options.inputs)
  return function(model)
    local block = options.block and block_named(options.block) or format.name == "int4" and usual_group(model)
    local weight = operand(format, block or usual_block(format), options.dtype)
    weight.zero_point = options.zero_point
    local input = inputs and operand(inputs, inputs.name == "int4" and "row" or usual_block(inputs), "float32")
    return { name = format.name, weight = weight, input = input }
  end
end

local function methods_of(options)
  local list = flags.list(options.method or "rtn")
  for i, name in ipairs(list) do
    if flags.is_file(name) then list[i] = arguments.typed(name, "what it returns", flags.run_file(name), "table") end
  end
  local methods, calibrates = quantization.check_methods(list)
  if calibrates and not options.calibration then raise("this method needs --calibration with some text") end
  if options.calibration and options.data and not (calibrates or options.inputs or options.precision) then
    raise("--calibration does nothing: this method needs none, and --data is what is measured on")
  end
  if options.calibration_tokens and not options.calibration then raise("--calibration-tokens needs --calibration") end
  for _, key in ipairs({ "tokens", "length", "field", "encoding", "token_type" }) do
    if options[key] and not (options.data or options.calibration) then
      raise("%s needs --data or --calibration", flags.spelled(key))
    end
  end
  return methods
end

-- ---- The model and the texts ----

local function stored_dtype(source, options)
  local path = hub.open(file.path("the model", source), options.revision or "main"):need("config.json")
  local config = json_file.read(path)
  local dtype = config.dtype or config.torch_dtype
  return (dtype == "bfloat16" or dtype == "float16") and dtype or "float32"
end

---The ids to calibrate on and to measure on. Without --data, those are what is left of the calibration text.
local function texts(subject, options)
  local function ids(key, corpus, first, most)
    local count = math.min(corpus:count() - first + 1, most)
    return count > 1 and subject:check_ids(corpus:tokens(first, count, { device = "cpu" }), key) or nil
  end
  local corpus, most, calibration = options.calibration and subject:corpus("calibration"), options.tokens or TOKENS, nil
  if corpus then
    local spare = options.data and 0 or math.min(most, math.ceil(HELD_OUT * corpus:count()))
    local wanted = options.calibration_tokens or math.min(CALIBRATION_TOKENS, corpus:count() - spare)
    calibration = ids("calibration", corpus, 1, wanted) or raise("%s is too short to calibrate on", options.calibration)
  end
  if not options.data then return calibration, corpus and ids("calibration", corpus, #calibration + 1, most) end
  return calibration, ids("data", subject:corpus("data"), 1, most) or raise("%s is too short", options.data)
end

local STAGES = { original = "measuring the original", quantizing = "quantising", quantized = "measuring the result" }

local function progress_reporter(blocks, stages)
  local progress, done, started = Progress.new(io.stderr, blocks * stages), 0, core.C.tp_clock()
  local function describe(stage, block)
    return ("%s  %s: block %d of %d"):format(text.clock(core.C.tp_clock() - started), STAGES[stage], block, blocks)
  end
  return function(stage, block)
    done = done + 1
    progress:show(done, describe, stage, block)
  end, function() progress:close() end
end

-- ---- The whole ----

---@class taper.lab.Quantization: taper.quantization.Result
---@field model taper.models.Decoder
---@field calibration_tokens? integer
---@field bytes? integer of the folder

local function run(source, options, make_recipe, methods, folder)
  options.dtype = options.dtype or stored_dtype(source, options)
  local subject = Subject.open(source, options)
  local model = subject.model --[[@as taper.models.Decoder]]
  local calibration, data = texts(subject, options)
  local show, close = progress_reporter(#(model.blocks or {}), data and 3 or 1)
  local result = core.finally(close, quantization.apply, model, make_recipe(model), {
    method = methods, calibration = calibration, data = data, length = options.length, device = options.device,
    on_progress = not options.quiet and show or nil,
  })
  if folder then
    models.save(folder, model, { tokenizer = subject.tokenizer })
    result.bytes = 0
    for _, path in ipairs(fs.files(folder)) do
      result.bytes = result.bytes + assert(fs.stat(path)).size
    end
  end
  return arguments.merged(result, { model = model, calibration_tokens = calibration and #calibration })
end

---@param source string
---@param given table<string, any>
---@return taper.lab.Quantization
function quantize.run(source, given)
  local options = flags.check("lab.quantize", given, quantize.groups)
  local make_recipe, methods, out = recipe_maker(options), methods_of(options), options.out
  options.device = flags.device(options.device)
  local function fill(folder) -- the model is opened on the host
    return Experiment.within({ device = "cpu" }, run, source, options, make_recipe, methods, folder)
  end
  return out and whole_folder(file.path("--out", out), fill) or fill()
end

return quantize
