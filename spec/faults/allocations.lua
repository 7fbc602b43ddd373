-- Fails each of the core's host allocations in a training step in turn: that one alone, and then it and all after it.
-- The step must give the bits of an undisturbed one or say that memory ran out; the next step, from the same state,
-- must give those bits; and no more host blocks or tensor memory may be left than an undisturbed run leaves.
local argparse = require "argparse"
local ffi = require "ffi"
local core = require "taper.internal.core"
local tp = require "taper"
local trainers = require "spec.faults.trainers"
local tree = require "taper.tensor.tree"

local C = core.C

ffi.cdef "int fork(void); int waitpid(int pid, int *status, int options); void _exit(int status);"

local parser = argparse("taper spec/faults/allocations.lua")
parser:argument("trainer", "A name from trainers.lua")
parser:argument("step", "The first eager step, the first compiled one, or a replay")
  :choices({ "eager", "trace", "replay" })
parser:option("--device", "Where to train", "cpu")
parser:option("--first", "The first allocation to fail", "0"):convert(tonumber)
parser:option("--stride", "Fail only one in so many", "1"):convert(tonumber)
parser:flag("--fork", "Run each trial in a copy of the process, which has to load its kernels; CPU only")
local options = parser:parse()

local FOR_GOOD = 2 ^ 62
local new_run = trainers[options.trainer] or parser:error("no such trainer")

local function heap()
  local stats = ffi.new("tp_heap_stats")
  C.tp_heap_counts(stats)
  return { requests = tonumber(stats.requests), refused = tonumber(stats.refused), blocks = tonumber(stats.blocks) }
end

local function state_of(run)
  local state = { random = { stream = tp.random_state() } }
  for name, part in pairs(run.parts) do
    state[name] = part:state_dict()
  end
  return state
end

---Checksums of the state, by name.
local function fingerprint(run, loss)
  local state, sums = state_of(run), {}
  state.step = { loss = loss }
  for part, dict in pairs(state) do
    for name, x in pairs(dict) do
      local bytes = x:tobytes()
      sums[part .. "." .. name] = C.tp_crc32c(bytes, #bytes)
    end
  end
  return sums
end

---A run that is ready for the step, with a copy of its state. A twin gives that of a new run, since asking makes some.
local function prepare()
  local twin = options.step ~= "replay" and new_run()
  local run = new_run()
  if options.step ~= "eager" then run.step = tp.compile(run.step) end
  for _ = 1, twin and 0 or 2 do
    run.step()
  end
  run.start = tree.map(state_of(twin or run), function(x) return x:clone() end)
  return run
end

local function two_steps(run, after, count)
  collectgarbage("stop") -- or the count of allocations would depend on when it ran
  local before = heap()
  C.tp_heap_fail(after, count)
  local ok, result = pcall(run.step)
  C.tp_heap_fail(0, 0)
  local outcome = { requests = heap().requests - before.requests, refused = heap().refused - before.refused }
  outcome.error, outcome.step = not ok and result or nil, ok and fingerprint(run, result) or nil
  run.parts.optimizer:zero_grad()
  for name, part in pairs(run.parts) do
    part:load_state_dict(run.start[name])
  end
  tp.random_state():copy_(run.start.random.stream)
  outcome.next_step = fingerprint(run, run.step())
  return outcome
end

local prepared

local function trial(after, count)
  local ok, outcome = pcall(two_steps, prepared or prepare(), after, count)
  if not ok then return { fault = "the next step raised: " .. outcome } end
  prepared = nil
  tp.empty_cache()
  outcome.blocks, outcome.bytes = heap().blocks, tp.memory().live
  return outcome
end

---A trial in a copy of this process, so that each starts with the same kernels loaded, and a crash is one fault.
local function forked_trial(after, count)
  if not prepared then
    prepared = prepare()
    core.collect()
  end
  local channel, status = assert(io.tmpfile()), ffi.new("int[1]")
  local child = ffi.C.fork()
  if child == 0 then
    channel:write(tp.json.encode(trial(after, count)))
    channel:flush()
    ffi.C._exit(0)
  end
  assert(child > 0 and ffi.C.waitpid(child, status, 0) == child, "cannot start a process")
  channel:seek("set")
  local text = channel:read("*a")
  channel:close()
  return status[0] == 0 and tp.json.decode(text) or { fault = "the process ended with status " .. status[0] }
end

---A cache may grow in a trial, but only a leak grows again when the trial is repeated.
local function trial_in_place(after, count)
  local outcome
  for _ = 1, 2 do
    local blocks, bytes = heap().blocks, tp.memory().live
    outcome = trial(after, count)
    if outcome.fault then return outcome end
    outcome.blocks, outcome.bytes = outcome.blocks - blocks, outcome.bytes - bytes
    if outcome.blocks <= 0 and outcome.bytes <= 0 then break end
  end
  return outcome
end

local function fault_in(outcome, expected)
  if outcome.fault then return outcome.fault end
  if outcome.error and not outcome.error:find("out of [host ]*memory") then return "it raised: " .. outcome.error end
  for _, which in ipairs({ "step", "next_step" }) do
    for name, sum in pairs(outcome[which] and expected[which] or {}) do
      if outcome[which][name] ~= sum then return ("the %s left a wrong %s"):format(which:gsub("_", " "), name) end
    end
  end
  local blocks, bytes = outcome.blocks - expected.blocks, outcome.bytes - expected.bytes
  if blocks > 0 or bytes > 0 then return ("it leaked %d host blocks and %d bytes of tensors"):format(blocks, bytes) end
end

jit.off() -- machine code would keep closures, and so their tensors, alive
tp.set_default_device(options.device)
tp.deterministic(true)
C.tp_heap_watch(true)

local run_trial = options.fork and forked_trial or trial_in_place
run_trial(0, 0) -- fills the kernel cache
local expected, tried, raised, faults = run_trial(0, 0), 0, 0, 0
assert(expected.step, expected.fault or expected.error)
for after = options.first, expected.requests - 1, options.stride do
  for _, count in ipairs({ 1, FOR_GOOD }) do
    local outcome = run_trial(after, count)
    local fault = fault_in(outcome, expected)
    if fault then print(("allocation %d, failing %s: %s"):format(after, count == 1 and "once" or "for good", fault)) end
    raised, faults = raised + (outcome.error and 1 or 0), faults + (fault and 1 or 0)
    if count == 1 and outcome.refused ~= 0 then tried = tried + 1 end
  end
end
print(("%d of %d allocations failed, in two ways each: %d errors, %d faults"):format(tried, expected.requests, raised,
  faults))
os.exit(faults == 0)
