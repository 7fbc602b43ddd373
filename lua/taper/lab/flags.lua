-- The options of `taper train`, and how what is typed, what a checkpoint remembers and the defaults combine.
local arguments = require "taper.internal.arguments"
local checkpoint = require "taper.train.checkpoint"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local phases = require "taper.train.phases"
local report = require "taper.lab.report"
local sources = require "taper.data.sources"
local tp = require "taper.tensor"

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
flags.COUNT, flags.WHOLE, flags.AMOUNT, flags.FRACTION = COUNT, WHOLE, AMOUNT, FRACTION

-- A `fixed` option defines the run, so a resumed run cannot change it. One that is `once` is not remembered. An option
-- without a word for its value is a switch. One that `needs` others does nothing unless one of those is set. One that
-- is `code` may name Lua files.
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
    { "model NAME", "tiny (the default), small, gpt2, llama-tiny, llama-small, llama-124m, modern, "
      .. "experts-tiny, experts-small, experts-500m, or a .lua file", fixed = true, code = true },
    { "init MODEL", "fine-tune this Hugging Face folder, model name or run's folder", fixed = true, path = true },
    { "lora RANK", "freeze that model, which may be packed, and train adapters of this rank", COUNT, fixed = true,
      needs = { "init" } },
    { "lora-alpha X", "their change is multiplied by this over the rank; by default the rank", AMOUNT, fixed = true,
      needs = { "lora" } },
    { "layers N", "instead of the model's own", COUNT, fixed = true },
    { "width N", "likewise", COUNT, fixed = true },
    { "heads N", "likewise", COUNT, fixed = true },
    { "vocab N", "likewise; by default the data decides", COUNT, fixed = true },
    { "dropout X", "0 by default", FRACTION, fixed = true },
    { "recompute", "recompute each block in backward, to save memory" },
  },
  { "Training",
    { "steps N", "steps in all", COUNT, default = 1000 },
    { "precision NAME", "fp32 (the default on a CPU), bf16 (on a GPU), fp16, fp8, hif8, mxfp8, mxfp4, nvfp4, hif4, "
      .. "int8, ..., or a recipe's .lua file; A+B@0.9 switches from A to B at 90% of the steps", code = true },
    { "optimizer NAME", "adamw, muon, sgd, or a .lua file", default = "adamw", fixed = true, code = true },
    { "state-format NAME", "keep the optimiser's moments in a format, such as mxfp8", fixed = true },
    { "no-master", "keep the weights in bfloat16 alone, and round their updates stochastically", fixed = true },
    { "device D", "cpu, cuda or cuda:N; by default the GPU if there is one", once = true },
    { "seed S", "of the weights, the order of the data, and dropout", WHOLE, default = 0, fixed = true },
    { "batch N", "sequences in a batch, on each rank", COUNT },
    { "length N", "tokens in a sequence", COUNT, fixed = true },
    { "documents", "keep attention within documents, and count positions from the start of each", fixed = true },
    { "accumulate N", "batches in a step", COUNT, default = 1 },
    { "lr X", "the highest learning rate", AMOUNT, fixed = true },
    { "warmup N", "steps that the rate rises over", WHOLE },
    { "schedule NAME", "cosine, linear or constant", choices = { "cosine", "linear", "constant" }, default = "cosine" },
    { "weight-decay X", "on matrices; 0.1 by default, and 0 for sgd", AMOUNT, fixed = true },
    { "clip X", "the limit on the gradient's norm, or 0 for none", AMOUNT, default = 1 },
    { "balance-loss X", "the weight of the experts' balancing loss; 0.01 for their presets, else 0", AMOUNT },
    { "router-z-loss X", "and of their routers' z loss; 0.001 for those presets, else 0", AMOUNT },
    { "bias-rate X", "how far a step moves the bias of experts that have one; 0 by default", AMOUNT },
    { "deterministic", "give the same bits on every run on a GPU, as a CPU always does" },
  },
  { "Several ranks",
    { "shard WHAT", "split the gradients and the optimiser's state over the ranks, or the weights as well",
      choices = { "none", "optimizer", "weights" } },
    { "gradient-dtype D", "what gradients travel in; float32 by default", choices = { "float32", "bfloat16" } },
  },
  { "Watching",
    { "log FILE", "write a line of JSON for each step", path = true, output = true },
    { "log-every N", "steps between those lines", COUNT, default = 1, needs = { "log", "tensorboard" } },
    { "tensorboard DIR", "write event files", path = true, output = true },
    { "html FILE", "keep a page with the curves up to date", path = true, output = true },
    { "eval-every N", "steps between validations; there is always one at the end", COUNT, default = 500 },
    { "eval-batches N", "batches in a validation", COUNT, default = 20 },
    { "sample N", "print a sample of N tokens at the end", WHOLE, default = 0 },
    { "sample-every N", "and at these intervals", COUNT, needs = { "sample" } },
    { "prompt TEXT", "what samples start from", needs = { "sample" } },
    { "monitor", "show each layer's range, underflow and clipping at validations" },
    { "monitor-every N", "or at these intervals", COUNT, needs = { "monitor" } },
    { "anomaly", "stop at the first op that gives inf or NaN, and name it", once = true },
    { "quiet", "print nothing", once = true },
  },
  { "Checkpoints",
    { "out DIR", "save a checkpoint here at the end or on a signal, and then the model", once = true },
    { "save-every N", "and at these intervals", COUNT, default = 1000, needs = { "out" } },
    { "resume DIR", "go on from that folder's checkpoint, with the options that it remembers", once = true },
    { "allow-changes", "resume even with other data, another precision, or an edited .lua file", once = true,
      needs = { "resume" } },
    { "stop-at N", "end early at this step, as an interruption would", COUNT, once = true },
  },
}

---A list of options under a heading: each is {"flag WORD", help, converter}, with the fields above.
---@alias taper.lab.Group table

---Gives each option its `flag`, `value` and `key`, and returns them by key.
local function keyed(groups)
  local rows = {}
  for _, group in ipairs(groups) do
    for i = 2, #group do
      local row = group[i]
      row.flag, row.value = row[1]:match("^(%S+) ?(.*)")
      row.key = (row.flag:gsub("-", "_"))
      rows[row.key] = row
    end
  end
  return rows
end

local ROWS = keyed(GROUPS)

---The groups of a command: its `own`, and then those options of `taper train` that `keep(key, heading)` picks.
---@param own taper.lab.Group
---@param keep fun(key: string, heading: string): any
---@return taper.lab.Group[]
function flags.groups(own, keep)
  local groups, taken = { own }, keyed({ own })
  for _, group in ipairs(GROUPS) do
    ---@type any[]
    local kept = { group[1] }
    for i = 2, #group do
      if not taken[group[i].key] and keep(group[i].key, group[1]) then kept[#kept + 1] = group[i] end
    end
    if kept[2] then groups[#groups + 1] = kept end
  end
  return groups
end

---An option's converter for argparse, which would not say which option a message is about.
local function converter(row)
  return row[3] and function(text)
    local value, why = row[3](text)
    return value, why and ("--%s: %s"):format(row.flag, why)
  end
end

---Adds options to an argparse parser: those of `taper train` by default.
---@param parser table
---@param groups? taper.lab.Group[]
function flags.declare(parser, groups)
  keyed(groups or GROUPS)
  for _, group in ipairs(groups or GROUPS) do
    local made = {}
    for i = 2, #group do
      local row = group[i]
      local help = row.default and ("%s (default: %s)"):format(row[2], row.default) or row[2]
      made[i - 1] = parser[row.value == "" and "flag" or "option"](parser, "--" .. row.flag, help)
      if row.value ~= "" then made[i - 1]({ argname = row.value, convert = converter(row), choices = row.choices }) end
      if row.repeated then made[i - 1]:count("*") end
    end
    parser:group(group[1], unpack(made))
  end
end

---An option's key as it is typed: "--weight-decay".
---@param key string
---@return string
function flags.spelled(key) return "--" .. key:gsub("_", "-") end

-- ---- Values ----

local function is_among(value, choices)
  for _, choice in ipairs(choices) do
    if choice == value then return true end
  end
  return false
end

---Why a value does not suit an option, if so.
local function objection(row, value)
  local kind = row[3] and "number" or row.value == "" and "boolean" or "string"
  if type(value) ~= kind then return ("expected a %s, got %s"):format(kind, arguments.describe(value)) end
  if row.choices and not is_among(value, row.choices) then
    return ("expected one of %s, got '%s'"):format(table.concat(row.choices, ", "), value)
  end
  return row[3] and select(2, row[3](value))
end

---The options of a command's Lua function, checked as its parser checks them. A `list` is checked by the command.
---@param op string
---@param given? table<string, any>
---@param groups? taper.lab.Group[] those of `taper train` by default
---@return table<string, any>
function flags.check(op, given, groups)
  local rows, known = keyed(groups or GROUPS), {}
  for key in pairs(rows) do
    known[key] = arguments.OPTIONAL
  end
  given = arguments.options(op, given, known)
  for key, value in pairs(given) do
    local why = not rows[key].list and objection(rows[key], value)
    if why then core.raise("%s: option %s: %s", op, key, why) end
    given[key] = value or nil
  end
  return given
end

---The value that a text, or a Lua value, gives one of the options of `taper train`.
---@param key string
---@param value any
---@return any
function flags.convert(key, value)
  local row = ROWS[key]
  if type(value) == "string" and row[3] then value = tonumber(value) or value end
  if row.value == "" and (value == "true" or value == "false") then value = value == "true" end
  local why = objection(row, value)
  if why then core.raise("%s: %s", flags.spelled(key), why) end
  return value
end

---The values of an option that takes several: a list, or a text with commas.
---@param values string|any[]
---@return any[]
function flags.list(values)
  local list = {}
  if type(values) ~= "string" then
    return { unpack(values, 1, arguments.list("lab", "the values of an option", values)) }
  end
  for value in (values .. ","):gmatch("([^,]*),") do
    list[#list + 1] = value
  end
  return list
end

---Whether the value of --model or --optimizer names a file.
---@param value any
---@return boolean
function flags.is_file(value) return type(value) == "string" and value:find("%.lua$") ~= nil end

---What a user's Lua file returns.
---@param path string
---@return any
function flags.run_file(path)
  local chunk, why = loadfile(path, "t")
  if not chunk then core.raise("%s", why) end
  return chunk --[[@as function]]()
end

-- ---- Resuming ----

---Makes a path absolute, since a run may be resumed from another folder. A model's name on the hub stays as it is.
local function anchored(key, value)
  if key == "data" and os.getenv("PWD") then return sources.absolute(value, os.getenv("PWD") --[[@as string]]) end
  local is_name = (key == "init" or key == "tokenizer") and not fs.kind(value)
  return (is_name or value:find("^/") or not os.getenv("PWD")) and value or os.getenv("PWD") .. "/" .. value
end

---The options that a folder's checkpoint remembers. It may be damaged or come from elsewhere, so each value is checked
---as a typed one is, and an output is kept only if it still exists.
---@param folder string
---@return table<string, any>
function flags.recall(folder)
  local notes, options = checkpoint.header(folder).notes, {}
  if type(notes) ~= "table" or type(notes.options) ~= "table" then
    core.raise("the checkpoint in %s was made by a script; resume it with that script", folder)
  end
  for key, row in pairs(ROWS) do
    local value = not row.once and notes.options[key] or nil
    if value and objection(row, value) then
      core.raise("%s: the option --%s is damaged", checkpoint.path(folder), row.flag)
    end
    if value and (not row.output or fs.kind(value)) then options[key] = value end
  end
  if options.html and not report.is_page(options.html) then options.html = nil end
  options.optimizer = options.optimizer or "adamw" -- the first release had no other
  return options
end

local function check_resumed(row, value, before, given)
  if row.code and value == nil and before and phases.files(before)[1] then
    core.raise("a checkpoint never runs code by itself, so give --%s %s again", row.flag, file.printable(before))
  end
  if value == nil or (row.path and anchored(row.key, value) or value) == before then return end
  if row.key == "precision" and not given.allow_changes then
    core.raise("--precision is %s in the checkpoint; add --allow-changes to go on in %s", before, value)
  end
  -- A Lua file may have moved. The checkpoint has its text to compare.
  if row.fixed and not (row.code and flags.is_file(value) and flags.is_file(before)) then
    core.raise("--%s is %s in the checkpoint, and cannot become %s", row.flag, before or "not set", value)
  end
end

local function is_needed(row, options)
  for _, key in ipairs(row.needs) do
    if options[key] and options[key] ~= 0 then return true end
  end
  return false
end

---The device that is asked for, or else a GPU if there is one.
---@param device? string
---@return string
function flags.device(device) return device or tp.device_count("cuda") > 0 and "cuda" or "cpu" end

---The options in force: those given, else those of the checkpoint to resume, else the defaults.
---@param given table<string, any>
---@return table<string, any>
function flags.resolve(given)
  local saved, options = given.resume and flags.recall(given.resume) or {}, {}
  for _, key in ipairs(arguments.sorted_keys(ROWS)) do
    if given.resume then check_resumed(ROWS[key], given[key], saved[key], given) end
    options[key] = given[key] or saved[key] or ROWS[key].default
  end
  options.out, options.device = options.out or options.resume, flags.device(options.device)
  options.model = options.model or not options.init and "tiny" or nil
  options.precision = options.precision or options.device == "cpu" and "fp32" or "bf16"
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
