-- tp.profile: where the time of a call goes.
local arguments = require "taper.internal.arguments"
local common = require "taper.probe.common"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local perfetto = require "taper.probe.perfetto"
local text = require "taper.internal.text"

---@class taper.ProfileOptions
---@field warmup? integer calls before measuring; 2 by default
---@field repeats? integer calls to average over; 3 by default
---@field trace? string a file to write for Perfetto
---@field rows? integer how many rows of each table to print; 25 by default

local OPTIONS = { warmup = 2, repeats = 3, trace = arguments.optional("string"), rows = 25 }

---The launches of one kernel at one shape, or of one layer. All figures are per call.
---@class taper.ProfileRow
---@field name string
---@field shape? string
---@field seconds number
---@field share number of the profile's seconds
---@field launches number
---@field bytes number
---@field flops number

---Where the time of a call went. It prints as tables.
---@class taper.Profile
---@field seconds number in all the launches of a call
---@field kernels taper.ProfileRow[] slowest first
---@field layers taper.ProfileRow[] slowest first; a fused kernel counts for one of the layers that it serves
---@field calls taper.Launch[][] the launches of each measured call, in order
---@field package rows integer
local Profile = {}
Profile.__index = Profile

local function tally(calls, describe)
  local rows, by_key, total = {}, {}, 0
  for _, launches in ipairs(calls) do
    for _, launch in ipairs(launches) do
      local name, shape = describe(launch)
      local key = name .. "\0" .. (shape or "")
      if not by_key[key] then
        by_key[key] = { name = name, shape = shape, seconds = 0, launches = 0, bytes = 0, flops = 0 }
        rows[#rows + 1] = by_key[key]
      end
      local row = by_key[key]
      row.seconds, row.launches = row.seconds + launch.seconds, row.launches + 1
      row.bytes, row.flops, total = row.bytes + launch.bytes, row.flops + launch.flops, total + launch.seconds
    end
  end
  for _, row in ipairs(rows) do
    row.share = total > 0 and row.seconds / total or 0
    for _, field in ipairs({ "seconds", "launches", "bytes", "flops" }) do
      row[field] = row[field] / #calls
    end
  end
  table.sort(rows, function(a, b) return a.seconds > b.seconds end)
  return rows, total / #calls
end

local function kernel_of(launch)
  return launch.name, launch.shape .. " " .. (launch.schedule or launch.dtype or "")
end

local function layer_of(launch) return launch.place end

local function layers_alike(launch)
  return launch.place == "" and "(outside layers)" or launch.place:gsub("%.%d+%f[.%z]", ".*"), nil
end

local function format_rows(title, rows, most)
  local grid, rest = { { "ms", "share", "launches", "us each", "GB/s", "TFLOP/s", title } }, { seconds = 0, share = 0 }
  for i, row in ipairs(rows) do
    if i <= most then
      grid[i + 1] = { ("%.3f"):format(1e3 * row.seconds), ("%.1f%%"):format(100 * row.share),
        ("%g"):format(row.launches), text.figure(1e6 * row.seconds / row.launches),
        text.figure(row.bytes / row.seconds / 1e9), row.flops > 0 and text.figure(row.flops / row.seconds / 1e12) or "",
        row.name, row.shape }
    else
      rest.seconds, rest.share = rest.seconds + row.seconds, rest.share + row.share
    end
  end
  if #rows > most then
    grid[#grid + 1] = { ("%.3f"):format(1e3 * rest.seconds), ("%.1f%%"):format(100 * rest.share), "", "", "", "",
      ("(%d more)"):format(#rows - most) }
  end
  return text.grid("rrrrrrll", grid)
end

function Profile:__tostring()
  local launches = self.calls[#self.calls]
  if #launches == 0 then return "The call launched nothing." end
  local parts = {
    ("%s in %d launches on %s (the mean of %s)"):format(text.time(self.seconds), #launches, launches[#launches].device,
      text.count(#self.calls, "call")),
    format_rows("kernel", self.kernels, self.rows),
  }
  if #self.layers > 1 or self.layers[1].name ~= "" then
    parts[3] = format_rows("layer", tally(self.calls, layers_alike), self.rows)
  end
  return table.concat(parts, "\n\n")
end

---Writes the last measured call as a trace that ui.perfetto.dev opens.
---@param path string
function Profile:save(path) fs.write(path, json.encode(perfetto(self.calls[#self.calls]))) end

---Times each launch of `fn(...)`, eager or compiled, and adds the times up by kernel and by layer. `fn` really runs,
---five times by default. A taper.ProfileOptions may come last.
---@param fn function|table
---@param ... any
---@return taper.Profile
local function profile(fn, ...)
  local args, options = common.split("profile", OPTIONS, fn, ...)
  local warmup = arguments.integer("profile", "warmup", options.warmup)
  local repeats = arguments.positive("profile", "repeats", options.repeats)
  if warmup < 0 then core.raise("profile: warmup must be at least 0, not %d", warmup) end
  local made = setmetatable({ calls = {}, rows = arguments.positive("profile", "rows", options.rows) }, Profile)
  local launches, host = {}, 0
  for i = 1, warmup + repeats do
    if #launches > 0 then common.head_start(launches[#launches].device, host) end
    launches, host = common.watch(fn, args)
    if i > warmup then made.calls[i - warmup] = launches end
  end
  made.kernels, made.seconds = tally(made.calls, kernel_of)
  made.layers = tally(made.calls, layer_of)
  if options.trace then made:save(options.trace) end
  return made
end

arguments.strict(Profile)
return profile
