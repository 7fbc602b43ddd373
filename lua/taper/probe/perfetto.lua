-- Launches in the Trace Event format: for each device, a track of kernels and one of nested layers.
local json = require "taper.io.json"

local LAYERS, KERNELS = 1, 2

---Whole nanoseconds, the format's finest step, so that rounding cannot make neighbours overlap.
local function nanoseconds(seconds) return math.floor(1e9 * seconds + 0.5) end

local function add_track(events, pid, device)
  events[#events + 1] = { ph = "M", name = "process_name", pid = pid, args = { name = device } }
  events[#events + 1] = { ph = "M", name = "thread_name", pid = pid, tid = LAYERS, args = { name = "layers" } }
  events[#events + 1] = { ph = "M", name = "thread_name", pid = pid, tid = KERNELS, args = { name = "kernels" } }
  return { pid = pid, open = {}, now = 0 }
end

---Ends the open layers that `place` is not inside, and begins the rest of its path.
local function move_to(events, track, place, start)
  local path = {}
  for last in (place .. "."):gmatch("[^.]()%.") do
    path[#path + 1] = place:sub(1, last - 1)
  end
  while track.open[#track.open] ~= path[#track.open] do
    local name = table.remove(track.open)
    events[#events + 1] = { ph = "E", name = name, pid = track.pid, tid = LAYERS, ts = track.now / 1e3 }
  end
  for depth = #track.open + 1, #path do
    track.open[depth] = path[depth]
    events[#events + 1] = { ph = "B", name = path[depth], pid = track.pid, tid = LAYERS, ts = start / 1e3 }
  end
end

---@param launches taper.Launch[]
---@return table
return function(launches)
  local events, tracks = json.array({}), {}
  for _, launch in ipairs(launches) do
    if not tracks[launch.device] then
      tracks[#tracks + 1] = add_track(events, #tracks + 1, launch.device)
      tracks[launch.device] = tracks[#tracks]
    end
    local track = tracks[launch.device]
    local start = math.max(nanoseconds(launch.start), track.now)
    move_to(events, track, launch.place, start)
    track.now = math.max(nanoseconds(launch.start + launch.seconds), start)
    local args = { layer = launch.place, ops = table.concat(launch.ops, " "), shape = launch.shape,
      bytes = launch.bytes, flops = launch.flops }
    events[#events + 1] = { ph = "X", name = launch.name, cat = launch.kind, pid = track.pid, tid = KERNELS,
      ts = start / 1e3, dur = (track.now - start) / 1e3, args = args }
  end
  for _, track in ipairs(tracks) do
    move_to(events, track, "", track.now)
  end
  return { traceEvents = events, displayTimeUnit = "ns" }
end
