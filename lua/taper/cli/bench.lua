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
    .. "recipes, large, shapes, attention and kernels. The cases: " .. table.concat(names, ", ") .. "."):args("*")
  parser:option("--python", "A Python that has torch and safetensors.", os.getenv("PYTHON") or "python3")
  parser:flag("--no-peer", "Time Taper alone. A training case then checks only that its loss falls.")
  parser:option("--json", "Write the rows, every measurement and the versions to this file.")
  return parser:parse(args), names
end

local function chosen_cases(cases, asked, names)
  local has_gpu, why = tp.cuda.is_available()
  local wanted, found, chosen = {}, {}, {}
  for _, name in ipairs(asked) do
    wanted[name] = true
  end
  for _, case in ipairs(cases) do
    local runs = has_gpu or case.device == "cpu"
    local named = false
    for name in (case.name .. " " .. (case.group or case.kind)):gmatch("%S+") do
      named, found[name] = named or wanted[name], true
    end
    if named and not runs then core.raise("%s needs a GPU: %s", case.name, why) end
    if runs and (named or #asked == 0) then chosen[#chosen + 1] = case end
  end
  for _, name in ipairs(asked) do
    if not found[name] then core.raise("unknown case %q (known: %s)", name, table.concat(names, ", ")) end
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
  local results, setting = require("bench.run")(cases, not options.no_peer and options.python or nil)
  local rows = report.rows(cases, results)
  print(describe(setting) .. "\n\n" .. report.text(rows))
  if options.json then
    json.save(options.json, { format = 1, setting = setting, rows = rows, cases = results })
  end
  for _, row in ipairs(rows) do
    if row.problem then return 1 end
  end
  return 0
end
