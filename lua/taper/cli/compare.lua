-- taper compare: trains the same model in several precisions, and shows how they differ.
local Outputs = require "taper.io.outputs"
local argparse = require "argparse"
local command = require "taper.train.command"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local report = require "taper.lab.report"
local summary = require "taper.lab.summary"
local tp = require "taper"
local utf8 = require "taper.internal.utf8"

local LEFT_OUT = { "precision", "log", "log_every", "tensorboard", "sample", "sample_every", "prompt", "monitor", "out",
  "save_every", "resume", "allow_changes", "stop_at" }

local function count(text)
  if text:find("^[1-9]%d*$") then return tonumber(text) end
  return nil, ("expected a whole number of at least 1, got '%s'"):format(text)
end

local function parse(args)
  local parser = argparse("taper compare", "Trains one model in several precisions, from the same seed and batches.")
  parser:help_max_width(100):usage("Usage: taper compare --data PATH [--precision A,B,...] [OPTION...]")
  parser:group("Comparing",
    parser:option("--precision", "names or .lua recipes, the baseline first", "bf16,fp16,fp8,hif8"):argname("A,B,..."),
    parser:option("--seeds", "runs of each, with seeds counting up from --seed", "1", count):argname("N"),
    parser:option("--html", "where the page goes", "compare.html"):argname("FILE"),
    parser:option("--json", "also write every run's results"):argname("FILE"))
  local without = {}
  for _, key in ipairs(LEFT_OUT) do
    without[key] = true
  end
  command.options(parser, without)
  return parser:parse(args)
end

local function has_mark(pattern)
  return function(path) return fs.read(path, 512):find(pattern) ~= nil end
end

---Whatever would stop the comparison at its end stops it now.
local function plan(options)
  local trials = {}
  for name in (options.precision .. ","):gmatch("([^,]*),") do
    trials[#trials + 1] = { precision = tp.precision.setup(name).name, given = name, runs = {} }
  end
  for _, path in ipairs({ options.html, options.json }) do
    local folder = path:match("^(.*/)") or "."
    if fs.kind(folder) ~= "folder" then core.raise("cannot write %s: there is no folder %s", path, folder) end
    if fs.kind(path) == "folder" then core.raise("cannot write %s: it is a folder", path) end
  end
  options.outputs = Outputs.new({
    { option = "--html", path = options.html, is_earlier = has_mark("<title>Precisions compared") },
    { option = "--json", path = options.json, is_earlier = has_mark('^%[%s*{%s*"given"') },
  })
  for _, trial in ipairs(trials) do
    if trial.given:find("%.lua$") then options.outputs:spare("--precision", trial.given) end
  end
  return trials
end

local function train(options, precision, seed)
  local own = { precision = precision, seed = seed, monitor = seed == (options.seed or 0), quiet = true }
  tp.empty_cache()
  tp.reset_peak_memory()
  return command.run(setmetatable(own, { __index = options }))
end

local function hardware(options)
  local device = options.device or tp.device_count("cuda") > 0 and "cuda" or "cpu"
  return device == "cpu" and "the CPU" or tp.cuda.properties(device).name
end

return function(args)
  local options = parse(args)
  local trials, first = plan(options), options.seed or 0
  for _, trial in ipairs(trials) do
    for i = 1, options.seeds do
      local run = train(options, trial.given, first + i - 1)
      local loss = run.val_loss and ("validation loss %.4f"):format(run.val_loss) or "done"
      local line = ("%s, seed %d: %s"):format(trial.precision, first + i - 1, loss)
      if not options.quiet then io.stderr:write(utf8.printable(line), "\n") end
      trial.runs[i] = run
    end
  end
  print(summary.tabulate(trials))
  fs.write(options.html, report.page(trials, "taper compare " .. table.concat(args, " "), hardware(options)))
  if options.json then json.save(options.json, trials) end
  local page = utf8.printable(options.html)
  if not options.quiet then print("\nLoss curves and each layer's histograms are in " .. page) end
  return 0
end
