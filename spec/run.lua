-- usage: taper spec/run.lua [PATH...] [BUSTED OPTION...]
-- Runs busted in this process, or with JOBS=N each file in a process of its own, N at a time.
-- spec/browser, spec/cross and spec/mpi need more than Taper, so they run only when named.
local fs = require "taper.io.fs"
local support = require "spec.support"

local APART = { "spec/browser/", "spec/cross/", "spec/mpi/" }
local COUNTS = "\n*(%d+) passed, (%d+) failed, (%d+) skipped\n$"

local function belongs(file, root)
  for _, folder in ipairs(APART) do
    if file:find(folder, 1, true) and not (root .. "/"):find(folder, 1, true) then return false end
  end
  return file == root or file:find("_spec%.lua$")
end

local function run_here(files, options)
  _G.arg = { [0] = arg[0], "--ignore-lua", "--output=spec/report.lua", unpack(options) }
  for _, file in ipairs(files) do
    table.insert(arg, file)
  end
  require("busted.runner")({ standalone = false })
end

-- A process that dies, or fails without a failed spec, counts as one failure.
local function run_apart(files, options, jobs)
  local folder, totals, faults = support.folder(), { 0, 0, 0 }, {}
  for i, file in ipairs(files) do
    local command = support.join({ support.command, arg[0], file, unpack(options) })
    fs.write(("%s/%d"):format(folder, i), ('JOBS= %s >"$0.log" 2>&1 </dev/null; echo %d $?\n'):format(command, i))
  end
  local finished = assert(io.popen(("seq %d | xargs -P %d -I @ sh %s/@"):format(#files, jobs, support.quote(folder))))
  local unfinished = #files
  for index, status in finished:lines("*n", "*n") do
    local output = fs.read(("%s/%d.log"):format(folder, index))
    local counts = { output:match(COUNTS) }
    if not counts[1] or status ~= 0 and counts[2] == "0" then
      counts[2], output = 1, ("%s\nFAILED %s ended with status %d\n"):format(output, files[index], status)
    end
    for i = 1, 3 do
      totals[i] = totals[i] + (counts[i] or 0)
    end
    local summary, details = output:gsub(COUNTS, "\n"):match("^(.-\n)(\nFAILED .*)$")
    io.write(summary or (output:gsub(COUNTS, "\n")))
    io.flush()
    faults[#faults + 1], unfinished = details, unfinished - 1
  end
  support.clean_up()
  totals[2] = totals[2] + unfinished
  print(("%s\n%d passed, %d failed, %d skipped"):format(table.concat(faults), unpack(totals)))
  os.exit(totals[2] == 0)
end

local roots, options, files = {}, {}, {}
for _, word in ipairs(arg) do
  table.insert((options[1] or word:find("^%-")) and options or roots, word)
end
for _, root in ipairs(roots[1] and roots or { "spec" }) do
  for _, file in ipairs(fs.files(root)) do
    if belongs(file, root) then files[#files + 1] = file end
  end
end
assert(files[1], "there are no specs in " .. table.concat(roots, " "))

local jobs = tonumber(os.getenv("JOBS") or "")
if jobs then run_apart(files, options, jobs) else run_here(files, options) end
