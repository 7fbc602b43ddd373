-- Timing as peers/common.py does it.
local core = require "taper.internal.core"
local median = require("taper.internal.stats").median
local tp = require "taper"

local timing = {}

local WARMUP, REPEATS = 10, 40

local function discard(fn) fn() end

---The median time from the end of one call's work to the end of the next, with no pause between them. So the host's
---time counts whenever the device has to wait for it.
function timing.median_ms(fn, device, warmup, repeats)
  local on_gpu, stamps, times = device ~= "cpu", {}, {}
  warmup, repeats = warmup or WARMUP, repeats or REPEATS
  for i = 0, repeats do
    stamps[i] = on_gpu and tp.cuda.Event()
  end
  for i = 1 - warmup, repeats do
    tp.scope(discard, fn)
    if i >= 0 then stamps[i] = on_gpu and stamps[i]:record() or core.C.tp_clock() end
  end
  for i = 1, repeats do
    times[i] = on_gpu and stamps[i - 1]:elapsed_time(stamps[i]) or 1e3 * (stamps[i] - stamps[i - 1])
  end
  return median(times)
end

---The median wall time of `fn(make())` on an idle device, until its work is done. `make` is not timed.
function timing.fresh_ms(make, fn)
  local function once()
    local input = make()
    tp.synchronize()
    local start = core.C.tp_clock()
    fn(input)
    tp.synchronize()
    return 1e3 * (core.C.tp_clock() - start)
  end
  local times = {}
  for i = 1 - WARMUP, REPEATS do
    times[math.max(i, 1)] = tp.scope(once)
  end
  return median(times)
end

---The wall time of one of the `count` calls that `loop(count)` makes: the median of five loops, after one more.
function timing.per_call_ms(loop, count)
  local times = {}
  for i = 0, 5 do
    local start = core.C.tp_clock()
    loop(count)
    tp.synchronize()
    times[i] = 1e3 * (core.C.tp_clock() - start) / count
  end
  return median(times)
end

---The figures that `time(name)` gives for each name, or the `problem` that it raised.
function timing.each(names, time)
  local results = {}
  for _, name in ipairs(names) do
    local ok, result = pcall(tp.scope, time, name)
    results[name] = ok and result or { problem = tostring(result) }
    tp.empty_cache()
  end
  return results
end

return timing
