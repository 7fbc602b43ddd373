-- taper bench: time Taper against PyTorch on this machine.
local argparse = require "argparse"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local tp = require "taper"

local CHECKOUT = debug.getinfo(1, "S").source:match("^@(.*)/taper/cli/bench%.lua$") .. "/.."

local function parse(args, cases)
  local names = {}
  for i, case in ipairs(cases) do
    names[i] = case.name
  end
  local parser = argparse("taper bench", "Checks and times Taper and PyTorch on the same machine, in one run.")
  parser:help_max_width(100)
  parser:argument("case", "All by default; without a GPU, those that need none. The groups are training, workloads, "
    .. "recipes, large, shapes, generation, attention, linalg and kernels. The cases: "
    .. table.concat(names, ", ") .. "."):args("*")
  parser:option("--python", "A Python that has torch and safetensors.", os.getenv("PYTHON") or "python3")
  parser:flag("--no-peer", "Time Taper alone. A training case then checks only that its loss falls.")
  parser:option("--json", "Write the rows, every measurement and the versions to this file, as they come.")
  return parser:parse(args), names
end

local function is_named(case, name)
  return (" %s %s "):format(case.name, case.group or case.kind):find(" " .. name .. " ", 1, true)
end

---In the order asked for.
local function chosen_cases(cases, asked, names)
  local has_gpu, why = tp.cuda.is_available()
  local chosen, seen = {}, {}
  for _, name in ipairs(asked[1] and asked or names) do
    local known = false
    for _, case in ipairs(cases) do
      if is_named(case, name) then
        local runs = has_gpu or case.device == "cpu"
        if asked[1] and not runs then core.raise("%s needs a GPU: %s", case.name, why) end
        chosen[#chosen + 1] = runs and not seen[case] and case or nil
        known, seen[case] = true, true
      end
    end
    if not known then core.raise("unknown case %q (known: %s)", name, table.concat(names, ", ")) end
  end
  if not has_gpu and #asked == 0 then core.warn("the cases that need a GPU are left out: %s", why) end
  return chosen
end

local function describe(setting)
  setting.taper = require "taper.internal.version"
  setting.processor = fs.read("/proc/cpuinfo", 4096):match("model name%s*: ([^\n]*)") or jit.arch
  local lines = { ("%s, %d threads"):format(setting.processor, setting.threads), "Taper " .. setting.taper }
  if setting.pytorch then lines[2] = lines[2] .. ", PyTorch " .. setting.pytorch end
  if tp.cuda.is_available() then
    setting.gpu = tp.cuda.properties().name
    lines[1] = setting.gpu .. "; " .. lines[1]
    for _, library in ipairs({ "driver", "nvrtc", "cublaslt", "cudnn" }) do
      setting[library] = tp.cuda.version(library)
      lines[2] = ("%s, %s %s"):format(lines[2], library, setting[library] or "missing")
    end
  end
  return table.concat(lines, "\n")
end

---@param args string[]
---@return integer status 1 if a case failed or gave a wrong result; a missed target is only reported
return function(args)
  if not fs.kind(CHECKOUT .. "/bench/cases.lua") then
    core.raise("the benchmarks are not installed; run make bench in a checkout of Taper")
  end
  package.path = CHECKOUT .. "/?.lua;" .. package.path
  local all, report = require "bench.cases", require "bench.report"
  local options, names = parse(args, all)
  local cases = chosen_cases(all, options.case, names)
  local rows, heading
  require("bench.run")(cases, not options.no_peer and options.python or nil, function(results, setting)
    rows, heading = report.rows(cases, results), describe(setting)
    if options.json then json.save(options.json, { format = 1, setting = setting, rows = rows, cases = results }) end
  end)
  print(heading .. "\n\n" .. report.text(rows))
  for _, row in ipairs(rows) do
    if row.problem then return 1 end
  end
  return 0
end
