-- tp.bench: how long a call takes, and how near that is to the device's ceilings.
local arguments = require "taper.internal.arguments"
local ceilings = require "taper.probe.ceilings"
local common = require "taper.probe.common"
local core = require "taper.internal.core"
local stats = require "taper.internal.stats"
local text = require "taper.internal.text"
local timer = require "taper.probe.timer"
local tp = require "taper.tensor"

local C, OPTIONAL = core.C, arguments.OPTIONAL

---@class taper.BenchOptions
---@field cold? boolean push everything out of the last cache (a GPU's L2) before each call
---@field seconds? number how long to measure for; 0.25 by default
---@field repeats? integer a count of calls to measure instead
---@field warmup? integer calls before measuring; 3 by default
---@field bytes? number the traffic to credit a call with; by default what its launches read and write
---@field flops? number likewise; by default those of its products and attention
---@field dtype? taper.Dtype whose ceiling the flops are held against; by default each product's own
---@field ceilings? boolean false skips measuring the ceilings, and gives no shares

local OPTIONS = { cold = false, seconds = OPTIONAL, repeats = OPTIONAL, warmup = 3, bytes = OPTIONAL, flops = OPTIONAL,
  dtype = arguments.optional("string"), ceilings = true }
local SECONDS = 0.25

---A timing. All times are seconds.
---@class taper.Timing
---@field device string
---@field cold boolean
---@field median number
---@field low number the 10th percentile
---@field high number the 90th percentile
---@field spread number (high - low) / median
---@field samples number[] sorted
---@field host number the median time that the host spent in a call
---@field launches integer
---@field bytes number
---@field flops number
---@field gb_per_s number
---@field tflop_per_s number
---@field bandwidth_share? number of a plain copy's
---@field flops_share? number of a large product's in the same dtype
local Timing = {}

local function rate(amount, unit, share, ceiling)
  return text.figure(amount) .. " " .. unit .. (share and (" (%.0f%% of %s)"):format(100 * share, ceiling) or "")
end

function Timing:__tostring()
  local lines = { ("%s on %s (10%% to 90%%: %s to %s; %s, %s cache)"):format(text.time(self.median), self.device,
    text.time(self.low), text.time(self.high), text.count(#self.samples, "call"), self.cold and "cold" or "warm") }
  local rates = {}
  if self.bytes > 0 then rates[1] = rate(self.gb_per_s, "GB/s", self.bandwidth_share, "a copy") end
  if self.flops > 0 then rates[#rates + 1] = rate(self.tflop_per_s, "TFLOP/s", self.flops_share, "a large product") end
  if #rates > 0 then lines[2] = table.concat(rates, ", ") end
  if self.device ~= "cpu" and self.host > self.median then
    lines[#lines + 1] = ("the host needs %s a call, so it would set the pace of a loop"):format(text.time(self.host))
  end
  return table.concat(lines, "\n")
end

---The device that a call works on (a GPU, if any), its bytes, and its flops by dtype.
local function survey(launches, options)
  local device, bytes, flops, dtype = launches[1] and "cpu" or tp.get_default_device(), 0, {}, "float32"
  for _, launch in ipairs(launches) do
    if launch.device ~= "cpu" then device = launch.device end
    bytes, dtype = bytes + launch.bytes, launch.dtype or dtype
    local against = options.dtype or dtype
    if launch.flops > 0 then flops[against] = (flops[against] or 0) + launch.flops end
  end
  if options.flops then flops = { [options.dtype or dtype] = options.flops } end
  return device, options.bytes or bytes, flops
end

---A function that fills the last cache with other data. It reads, since written lines would have to go back to memory
---during the timed call.
local function evictor(device)
  local bytes = 2 * tonumber(C.tp_last_cache_bytes(arguments.device("bench", device)))
  local other = tp.ones({ math.ceil(bytes / 4) }, { device = device })
  return function() common.call(other.sum, { other, n = 1 }) end
end

local function measure(device, call, options)
  local evict, host = options.cold and evictor(device), 0
  local function before()
    if evict then evict() end
    common.head_start(device, host)
  end
  local count = options.repeats
  if options.warmup > 1 or not count then
    local trial, hosts = timer.sample(device, math.max(options.warmup - 1, 1), call, before)
    host = hosts[1]
    local each = device == "cpu" and trial[1] or trial[1] + 1.5 * host
    count = count or math.min(math.max(math.ceil((options.seconds or SECONDS) / each), 5), evict and 50 or 1000)
  end
  return timer.sample(device, count, call, before)
end

local function run(fn, args, options)
  local launches = common.watch(fn, args)
  local device, bytes, flops = survey(launches, options)
  local samples, hosts = measure(device, function() common.call(fn, args) end, options)
  local median, low, high = stats.quantile(samples, 0.5), stats.quantile(samples, 0.1), stats.quantile(samples, 0.9)
  local timing = { device = device, cold = options.cold, median = median, low = low, high = high, samples = samples,
    spread = (high - low) / median, host = stats.quantile(hosts, 0.5), launches = #launches, bytes = bytes, flops = 0 }
  for dtype, count in pairs(flops) do
    timing.flops = timing.flops + count
    if options.ceilings then
      timing.flops_share = (timing.flops_share or 0) + count / median / ceilings.flops(dtype, device)
    end
  end
  timing.gb_per_s, timing.tflop_per_s = bytes / median / 1e9, timing.flops / median / 1e12
  if options.ceilings and bytes > 0 then timing.bandwidth_share = bytes / median / ceilings.bandwidth(device) end
  return setmetatable(timing, Timing)
end

---Times `fn(...)`, eager or compiled: the median and spread by the device's own clock, and its traffic and arithmetic
---as shares of what the device was measured to do. `fn` really runs, many times. A taper.BenchOptions may come last.
---@param fn function|table
---@param ... any
---@return taper.Timing
local function bench(fn, ...)
  local args, options = common.split("bench", OPTIONS, fn, ...)
  arguments.positive("bench", "warmup", options.warmup)
  if options.repeats then arguments.positive("bench", "repeats", options.repeats) end
  if options.repeats and options.seconds then core.raise("bench: give repeats or seconds, not both") end
  if options.dtype then arguments.dtype("bench", options.dtype) end
  for _, name in ipairs({ "seconds", "bytes", "flops" }) do
    if options[name] then arguments.positive_number("bench", name, options[name]) end
  end
  return tp.scope(run, fn, args, options)
end

return bench
