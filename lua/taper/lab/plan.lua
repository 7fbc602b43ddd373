-- The runs of a sweep: every combination of the varied options, the precisions and the seeds.
--
-- A run's folder is named by hashes of everything that decides its result, so a later sweep finds the runs that it
-- shares with an earlier one, and never takes a result that other settings, data or code gave.
local Experiment = require "taper.lab.experiment"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local digest = require "taper.io.digest"
local flags = require "taper.lab.flags"
local json = require "taper.io.json"
local phases = require "taper.train.phases"
local provenance = require "taper.lab.provenance"

local raise, merged = core.raise, arguments.merged

local plan = {}

local MOST_RUNS = 10000

---@class taper.lab.Job
---@field name string of its folder
---@field title string for messages
---@field given table<string, any> the options of `taper train`
---@field record taper.lab.Provenance
---@field watched boolean whether it gathers layer statistics

-- ---- The grid ----

local function axis(key, values)
  local list, seen = flags.list(values), {}
  if not list[1] then raise("%s has no values to compare", flags.spelled(key)) end
  for i, value in ipairs(list) do
    list[i] = flags.convert(key, value)
    if seen[list[i]] then raise("%s has the value %s twice", flags.spelled(key), tostring(value)) end
    seen[list[i]] = true
  end
  return { key = key, values = list }
end

---`vary` is a list of "NAME=A,B", or a table from names to lists.
local function parse_axes(vary, variable, given)
  local axes, seen = {}, {}
  for _, at in ipairs(arguments.sorted_keys(arguments.typed("compare", "vary", vary or {}, "table"))) do
    local name, values = at, vary[at]
    if type(at) == "number" then name, values = tostring(values):match("^%-*([^=]+)=(.*)$") end
    if not name then raise("--vary takes NAME=A,B, such as lr=1e-3,3e-3, not %s", arguments.describe(vary[at])) end
    local key = name:gsub("-", "_")
    if not variable[key] then
      local known = table.concat(arguments.sorted_keys(variable), ", "):gsub("_", "-")
      raise("--vary: %s is not an option of training (known: %s)", arguments.describe(name), known)
    end
    if seen[key] or given[key] ~= nil or key == "seed" and given.seeds then
      raise("--vary %s: that option is given more than once", name)
    end
    axes[#axes + 1], seen[key] = axis(key, values), true
  end
  return axes
end

local function take_axis(axes, key)
  for i, each in ipairs(axes) do
    if each.key == key then return table.remove(axes, i).values end
  end
end

local function combinations(axes)
  local list = { {} }
  for _, each in ipairs(axes) do
    local longer = {}
    for _, setting in ipairs(list) do
      for _, value in ipairs(each.values) do
        longer[#longer + 1] = merged(setting, { [each.key] = value })
      end
    end
    list = longer
  end
  return list
end

---The words of the precisions and their labels. Two recipes of one name are told apart by their paths.
local function label_precisions(words)
  local list, count = {}, {}
  for i, word in ipairs(words) do
    list[i] = { word = word, label = phases.new(word, 1).name }
    count[list[i].label] = (count[list[i].label] or 0) + 1
  end
  for _, each in ipairs(list) do
    if count[each.label] > 1 then each.label = each.word end
  end
  return list
end

---@class taper.lab.Grid
---@field keys string[] the varied options
---@field settings table<string, any>[] the combinations of their values
---@field precisions {word: string, label: string}[]
---@field seeds integer[]

---@param given table<string, any> the options of tp.lab.compare
---@param variable table<string, boolean> the keys that may be varied
---@return taper.lab.Grid
function plan.grid(given, variable)
  local axes, keys = parse_axes(given.vary, variable, given), {}
  local words = take_axis(axes, "precision") or axis("precision", given.precision or "bf16,fp16,fp8,hif8").values
  local seeds = take_axis(axes, "seed") or {}
  local runs = #words * math.max(#seeds, given.seeds or 1)
  for i, each in ipairs(axes) do
    keys[i], runs = each.key, runs * #each.values
  end
  if runs > MOST_RUNS then raise("this sweep has %.0f runs, and the limit is %d", runs, MOST_RUNS) end
  for i = 1, seeds[1] and 0 or given.seeds or 1 do
    seeds[i] = (given.seed or 0) + i - 1
  end
  return { keys = keys, settings = combinations(axes), precisions = label_precisions(words), seeds = seeds }
end

-- ---- Runs ----

-- Options that change no result, and paths, for which the hashes of the files stand.
local NOT_DECISIVE = { "data", "save_every", "monitor_every", "log_every", "sample" }

local function folder_name(label, record, device)
  local options, contents = merged(record.options, { device = device:match("^%a+") }), { data = record.data }
  for _, key in ipairs(NOT_DECISIVE) do
    options[key] = nil
  end
  options.precision, options.init = label, options.init ~= nil
  options.tokenizer, options.ranks = options.tokenizer == "bytes", record.ranks
  for role, each in pairs(record.files) do
    contents[role] = each.xxh128
    if role == "model" or role == "optimizer" then options[role] = "file" end
  end
  contents.version = record.versions.taper
  local stem = label:gsub("[^%w+@.]+", "-"):gsub("^[.-]+", ""):sub(1, 40)
  local function short(value) return digest.text(json.encode(value)):sub(1, 10) end
  return ("%s-seed%d-%s-%s"):format(stem, record.options.seed, short(options), short(contents))
end

---A setting as text, such as "lr=0.001, width=64".
---@param keys string[]
---@param setting table<string, any>
---@return string
function plan.describe(keys, setting)
  local parts = {}
  for i, key in ipairs(keys) do
    parts[i] = ("%s=%s"):format(key:gsub("_", "-"), tostring(setting[key]))
  end
  return table.concat(parts, ", ")
end

---Makes one setting's experiment without training it. That finds its faults now, and its defaults and its data.
local function survey(given, shared, hashes)
  local options = flags.resolve(merged(given, { seed = 0 }))
  local experiment = Experiment.within(options, Experiment.new, options, given, shared)
  shared.outputs:spare("--data", experiment.corpus and experiment.corpus.files or given.data)
  return provenance.of(experiment, hashes), options
end

---The trials of a sweep, each with the `jobs` that make its runs.
---@param grid taper.lab.Grid
---@param base table<string, any> the options of training that all runs share
---@param shared taper.lab.Shared
---@return taper.Trial[]
function plan.trials(grid, base, shared)
  local trials, hashes = {}, {}
  for _, setting in ipairs(grid.settings) do
    local given, described = flags.check("compare", merged(base, setting)), plan.describe(grid.keys, setting)
    local surveyed, options = survey(given, shared, hashes)
    core.collect()
    for _, precision in ipairs(grid.precisions) do
      local word, jobs = precision.word, {}
      options.precision = word
      provenance.spare(shared.outputs, provenance.inputs(options))
      local files = provenance.files(options, hashes)
      for i, seed in ipairs(grid.seeds) do
        local own = { precision = word, seed = seed }
        local record = merged(surveyed, { options = merged(surveyed.options, own), files = files })
        local title = ("%s, %sseed %d"):format(precision.label, grid.keys[1] and described .. ", " or "", seed)
        local name = folder_name(phases.new(word, 1).name, record, options.device)
        jobs[i] = { name = name, title = title, given = merged(given, own), record = record, watched = i == 1 }
      end
      trials[#trials + 1] = { precision = precision.label, given = word, vary = setting, varied = grid.keys,
        jobs = jobs }
    end
  end
  return trials
end

return plan
