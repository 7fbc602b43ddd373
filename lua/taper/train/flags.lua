-- The options of `taper train`, and how what is typed, what a checkpoint remembers and the defaults combine.
local checkpoint = require "taper.train.checkpoint"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local sources = require "taper.data.sources"

local flags = {}

local function number_from(least, below, whole)
  local wanted = ("a %s of at least %s"):format(whole and "whole number" or "number", least)
  if below < 2 ^ 53 then wanted = wanted .. " and below " .. below end
  return function(text)
    local number = tonumber(text)
    if number and number >= least and number < below and not (whole and number % 1 ~= 0) then return number end
    return nil, ("expected %s, got '%s'"):format(wanted, text)
  end
end

local COUNT, WHOLE = number_from(1, 2 ^ 53, true), number_from(0, 2 ^ 53, true)
local AMOUNT, FRACTION = number_from(0, math.huge), number_from(0, 1)

-- A `fixed` option defines the run, so a resumed run cannot change it. One that is `once` is not remembered. An option
-- without a word for its value is a switch. One that `needs` others does nothing unless one of those is set.
local GROUPS = {
  { "Data",
    { "data PATH", "text, JSON Lines, Parquet or token shards: a file, a folder, a glob, or PATH=WEIGHT,PATH=WEIGHT",
      path = true },
    { "field NAME", "the JSON field or Parquet column that holds the text", default = "text", fixed = true },
    { "encoding NAME", "of text that is not UTF-8, such as latin1", fixed = true },
    { "token-type TYPE", "of the ids in .bin files without a header: uint16 (the default), uint32 or int64",
      choices = { "uint16", "uint32", "int64" } },
    { "tokenizer MODEL", "a folder, a model name or bytes; by default that of --init", fixed = true, path = true },
    { "val-fraction X", "the share at the end that is held out", FRACTION, default = 0.05, fixed = true },
  },
  { "Model",
    { "model NAME", "tiny (the default), small or gpt2", choices = { "tiny", "small", "gpt2" }, fixed = true },
    { "init MODEL", "fine-tune this Hugging Face folder or model name instead", fixed = true, path = true },
    { "layers N", "instead of the model's own", COUNT, fixed = true },
    { "width N", "likewise", COUNT, fixed = true },
    { "heads N", "likewise", COUNT, fixed = true },
    { "vocab N", "likewise; by default the data decides", COUNT, fixed = true },
    { "dropout X", "0 by default", FRACTION, fixed = true },
    { "recompute", "recompute each block in backward, to save memory" },
  },
  { "Training",
    { "steps N", "steps in all", COUNT, default = 1000 },
    { "precision NAME", "fp32 (the default on a CPU), bf16 (on a GPU), fp16, fp8, hif8, ..., or a recipe's .lua file",
      fixed = true },
    { "device D", "cpu, cuda or cuda:N; by default the GPU if there is one", once = true },
    { "seed S", "of the weights, the order of the data, and dropout", WHOLE, default = 0, fixed = true },
    { "batch N", "sequences in a batch, on each rank", COUNT },
    { "length N", "tokens in a sequence", COUNT, fixed = true },
    { "accumulate N", "batches in a step", COUNT, default = 1 },
    { "lr X", "AdamW's highest learning rate", AMOUNT, fixed = true },
    { "warmup N", "steps that the rate rises over", WHOLE },
    { "schedule NAME", "cosine, linear or constant", choices = { "cosine", "linear", "constant" }, default = "cosine" },
    { "weight-decay X", "on matrices", AMOUNT, default = 0.1, fixed = true },
    { "clip X", "the limit on the gradient's norm, or 0 for none", AMOUNT, default = 1 },
    { "deterministic", "give the same bits on every run on a GPU, as a CPU always does" },
  },
  { "Watching",
    { "log FILE", "write a line of JSON for each step", path = true, output = true },
    { "log-every N", "steps between those lines", COUNT, default = 1, needs = { "log", "tensorboard" } },
    { "tensorboard DIR", "write event files", path = true, output = true },
    { "eval-every N", "steps between validations; there is always one at the end", COUNT, default = 500 },
    { "eval-batches N", "batches in a validation", COUNT, default = 20 },
    { "sample N", "print a sample of N tokens at the end", WHOLE, default = 0 },
    { "sample-every N", "and at these intervals", COUNT, needs = { "sample" } },
    { "prompt TEXT", "what samples start from", needs = { "sample" } },
    { "monitor", "show each layer's range, underflow and clipping at validations" },
    { "anomaly", "stop at the first op that gives inf or NaN, and name it", once = true },
    { "quiet", "print nothing", once = true },
  },
  { "Checkpoints",
    { "out DIR", "save a checkpoint here at the end or on a signal, and then the model", once = true },
    { "save-every N", "and at these intervals", COUNT, default = 1000, needs = { "out" } },
    { "resume DIR", "go on from that folder's checkpoint, with the options that it remembers", once = true },
    { "allow-changes", "resume even if the data is not what it was", once = true, needs = { "resume" } },
    { "stop-at N", "end early at this step, as an interruption would", COUNT, once = true },
  },
}

---Every option by its key in a parsed table.
local ROWS = {}
for _, group in ipairs(GROUPS) do
  for i = 2, #group do
    local row = group[i]
    row.flag, row.value = row[1]:match("^(%S+) ?(.*)")
    ROWS[row.flag:gsub("-", "_")] = row
  end
end

---Adds the options to an argparse parser, but for those whose keys are true in `without`.
---@param parser table
---@param without? table<string, boolean>
function flags.declare(parser, without)
  for _, group in ipairs(GROUPS) do
    local made = {}
    for i = 2, #group do
      local row = group[i]
      if not (without and without[row.flag:gsub("-", "_")]) then
        local help = row.default and ("%s (default: %s)"):format(row[2], row.default) or row[2]
        local option = parser[row.value == "" and "flag" or "option"](parser, "--" .. row.flag, help)
        if row.value ~= "" then option({ argname = row.value, convert = row[3], choices = row.choices }) end
        made[#made + 1] = option
      end
    end
    if made[1] then parser:group(group[1], unpack(made)) end
  end
end

-- Makes a path absolute, since a run may be resumed from another folder. A model's name on the hub stays as it is.
local function anchored(key, value)
  if key == "data" and os.getenv("PWD") then return sources.absolute(value, os.getenv("PWD") --[[@as string]]) end
  local is_name = (key == "init" or key == "tokenizer") and not fs.kind(value)
  return (is_name or value:find("^/") or not os.getenv("PWD")) and value or os.getenv("PWD") .. "/" .. value
end

local function saved_options(folder)
  local notes = checkpoint.header(folder).notes
  if type(notes) ~= "table" or type(notes.options) ~= "table" then
    core.raise("the checkpoint in %s was made by a script; resume it with that script", folder)
  end
  return notes.options
end

local function is_among(value, choices)
  for _, choice in ipairs(choices) do
    if choice == value then return true end
  end
  return false
end

-- An option's value from a checkpoint. That may be damaged or come from elsewhere, so the value is checked as a typed
-- one is, and an output is kept only if it still exists.
local function recalled(row, value, folder)
  if value == nil or row.once then return nil end
  local fits = type(value) == (row[3] and "number" or row.value == "" and "boolean" or "string")
  if not fits or row[3] and not row[3](value) or row.choices and not is_among(value, row.choices) then
    core.raise("%s: the option --%s is damaged", checkpoint.path(folder), row.flag)
  end
  return (not row.output or fs.kind(value)) and value or nil
end

local function is_needed(row, options)
  for _, key in ipairs(row.needs) do
    if options[key] and options[key] ~= 0 then return true end
  end
  return false
end

---The options in force: those given, else those of the checkpoint to resume, else the defaults.
---@param given table<string, any>
---@return table<string, any>
function flags.resolve(given)
  local saved, options = given.resume and saved_options(given.resume) or {}, {}
  if not given.precision and tostring(saved.precision):find("%.lua$") then
    core.raise("a checkpoint never runs code by itself, so give --precision %s again", file.printable(saved.precision))
  end
  for key, row in pairs(ROWS) do
    local value, before = given[key], recalled(row, saved[key], given.resume)
    if row.fixed and given.resume and value ~= nil and (row.path and anchored(key, value) or value) ~= before then
      core.raise("--%s is %s in the checkpoint, and cannot become %s", row.flag, before or "not set", value)
    end
    options[key] = value or before or row.default
  end
  options.out = options.out or options.resume
  for key, row in pairs(ROWS) do
    if row.needs and given[key] and not is_needed(row, options) then
      core.raise("--%s does nothing without --%s", row.flag, table.concat(row.needs, " or --"))
    end
  end
  return options
end

---The options as a checkpoint remembers them.
---@param options table<string, any>
---@return table<string, any>
function flags.remembered(options)
  local kept = {}
  for key, row in pairs(ROWS) do
    local value = not row.once and options[key] or nil
    kept[key] = value and row.path and anchored(key, value) or value
  end
  return kept
end

return flags
