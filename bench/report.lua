-- Results as rows with ratios and verdicts, and rows as a table.
local text = require "taper.internal.text"

local report = {}

---The peer's mode with the least of `field`, and that figure.
local function best(peers, field)
  local chosen
  for mode, figures in pairs(peers) do
    if not chosen or figures[field] < peers[chosen][field] then chosen = mode end
  end
  return chosen, chosen and peers[chosen][field]
end

local function against_peer(name, unit, result, field)
  local row = { name = name, unit = unit, taper = result.taper[field] }
  row.mode, row.pytorch = best(result.peers, field)
  row.speedup = row.pytorch and row.pytorch / row.taper
  return row
end

local function time_row(case, result, results)
  local row = against_peer(case.name, "ms", result, "ms")
  if case.copy_share then
    row.copy_share = result.taper.bytes / (row.taper / 1e3) / result.bandwidth
    row.figure = ("%.0f%% of copy"):format(math.floor(100 * row.copy_share))
    row.target, row.met = ("%.0f%% of copy"):format(100 * case.copy_share), row.copy_share >= case.copy_share
  elseif case.over_launch_ms then
    local excess = row.taper - result.taper.empty_ms
    row.figure = ("launch %+.2f us"):format(1e3 * excess)
    row.target, row.met = ("launch %+.2f us"):format(1e3 * case.over_launch_ms), excess <= case.over_launch_ms
  elseif case.near then
    local name, most = unpack(case.near)
    local other = (results[name] or {}).taper
    row.figure = other and ("%.2fx %s's time"):format(row.taper / other.ms, name)
    row.target, row.met = ("%gx %s's time"):format(most, name), other and row.taper < most * other.ms
  elseif case.over then
    local name, most = unpack(case.over)
    local other = (results[name] or {}).taper
    row.figure = other and ("%s %+.1f ms"):format(name, row.taper - other.ms)
    if most then row.target, row.met = ("%s %+g ms"):format(name, most), other and row.taper - other.ms <= most end
  elseif case.speedup then
    row.target, row.met = ("%gx"):format(case.speedup), row.speedup and row.speedup >= case.speedup
  end
  if case.beats then
    local rival = (results[case.beats] or {}).taper
    row.target = ("%s, faster than %s"):format(row.target, case.beats)
    row.met = row.met and rival and row.taper < rival.ms
  end
  return row
end

local function peak_row(case, result, results)
  local name, _, most = unpack(case.near)
  local row, other = { name = case.name .. "_memory", unit = "bytes", taper = result.taper.peak_bytes }, results[name]
  other = other and other.taper and other.taper.peak_bytes
  row.figure = other and ("%.2fx %s's"):format(row.taper / other, name)
  row.target, row.met = ("%gx %s's"):format(most, name), other and row.taper <= most * other
  return row
end

local function rows_of(case, result, results)
  if result.problem then return { name = case.name, problem = result.problem, met = false } end
  if case.kind == "startup" then
    local function start(caches, field)
      local target, met = ("%g s"):format(case[field]), result[field] <= case[field]
      return { name = "startup_" .. caches, unit = "ms", taper = 1e3 * result[field], target = target, met = met }
    end
    return start("cold", "cold_s"), start("warm", "warm_s")
  end
  if case.near and case.near[3] then return time_row(case, result, results), peak_row(case, result, results) end
  if not case.memory then return time_row(case, result, results) end
  local memory = against_peer(case.name .. "_memory", "bytes", result, "peak_bytes")
  memory.speedup, memory.target = nil, ("%gx"):format(case.memory)
  memory.met = memory.pytorch and memory.taper <= case.memory * memory.pytorch
  memory.figure = memory.pytorch and ("%.2fx"):format(memory.taper / memory.pytorch)
  return time_row(case, result, results), memory
end

---The geometric mean of some rows' speed-ups. It has a verdict only if all its cases have one.
local function mean_row(mean, members)
  local logs, count = 0, 0
  for _, member in ipairs(members) do
    if member.speedup then
      logs, count = logs + math.log(member.speedup), count + 1
    end
  end
  local row = { name = mean.name, figure = ("%d of %d cases"):format(count, mean.count) }
  row.speedup, row.target = count > 0 and math.exp(logs / count) or nil, ("%gx"):format(mean.speedup)
  if count == mean.count then row.met = row.speedup >= mean.speedup end
  return row
end

---A row has `name`, `unit`, `taper`, `pytorch` and its `mode`, `speedup`, `target`, and `met` if that can be told; or
---the `problem` that kept one side from being timed.
function report.rows(cases, results)
  local rows, members = {}, {}
  for i, case in ipairs(cases) do
    for _, row in ipairs({ rows_of(case, results[case.name], results) }) do
      rows[#rows + 1], row.problem = row, row.problem or results[case.name].peer_problem
      if case.aim and row.target then row.target = "aim: " .. row.target end
    end
    members[#members + 1] = case.mean and rows[#rows]
    if members[1] and (cases[i + 1] or {}).mean ~= case.mean then
      rows[#rows + 1], members = members[2] and mean_row(case.mean, members), {}
    end
  end
  return rows
end

local function amount(value, unit)
  return not value and "" or unit == "bytes" and text.bytes(value) or text.time(value / 1e3)
end

---One line, to show progress.
function report.summary(rows)
  local parts = {}
  for i, row in ipairs(rows) do
    local peer = row.pytorch and ", PyTorch " .. amount(row.pytorch, row.unit) or ""
    local note = row.problem and row.problem:match("[^\n]*") or row.figure
    parts[i] = ("%s: %s%s%s"):format(row.name, amount(row.taper, row.unit), peer, note and " (" .. note .. ")" or "")
  end
  return table.concat(parts, "; ")
end

---The table, and after it each problem.
function report.text(rows)
  local cells, problems = { { "case", "Taper", "PyTorch", "its mode", "speed-up", "also", "target", "" } }, {}
  for i, row in ipairs(rows) do
    local verdict = row.problem and "FAILED" or row.met and "met" or row.met == false and "missed" or ""
    cells[i + 1] = { row.name, amount(row.taper, row.unit), amount(row.pytorch, row.unit), row.mode or "",
      row.speedup and ("%.2fx"):format(row.speedup) or "", row.figure or "", row.target or "", verdict }
    if row.problem then problems[#problems + 1] = ("\n\n%s: %s"):format(row.name, row.problem) end
  end
  return text.grid("lrrlrlll", cells) .. table.concat(problems)
end

return report
