-- Runs cases. Each needs the figures of a few workers, and cases share the workers that they have in common.
local Process = require "bench.process"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local merged = require("taper.internal.arguments").merged
local report = require "bench.report"
local training = require "bench.training"
local tp = require "taper"
local turns = require "bench.turns"

local HERE = debug.getinfo(1, "S").source:match("^@(.*)/run%.lua$")
local TAPER = assert(package.searchpath("libtaper", package.cpath)):gsub("lib/libtaper%.so$", "bin/taper")
local ADAMW = { lr = 3e-4, betas = { 0.9, 0.95 }, weight_decay = 0.1 }
local LARGE_BYTES, CORES_PER_STRAGGLER = 48 * 2 ^ 30, 8
local NO_TURN = "the run ended before its turn"

local Run = {}
Run.__index = Run

local function output_of(command)
  local pipe = assert(io.popen(command))
  local line = pipe:read()
  pipe:close()
  return line
end

function Run:say(format, ...)
  io.stderr:write(("[%3.0f s] "):format(core.C.tp_clock() - self.started), format:format(...), "\n")
end

-- ---- Workers ----

---Taper's caches start empty, so that nothing tuned or compiled earlier takes part.
function Run:taper_command(caches)
  caches = self.folder .. "/" .. (caches or "caches")
  local variables = { "TAPER_CACHE_DIR=" .. caches .. "/taper", "CUDA_CACHE_PATH=" .. caches .. "/cuda" }
  return { "env", variables[1], variables[2], TAPER, HERE .. "/worker.lua" }
end

---The peers compile side by side, so each gets few processes to do it with.
function Run:peer_command()
  return { "nice", "-n", "19", "env", "TORCHINDUCTOR_COMPILE_THREADS=3", self.python, HERE .. "/peers/worker.py" }
end

---How many peers may still compile during a turn in which the host's time counts.
function Run:quiet(case) return case.device == "cpu" and 0 or math.floor(self.threads / CORES_PER_STRAGGLER) end

---The turn of this key, which is made of `turn` if there is none yet. Once taken, it has `figures` or a `problem`.
function Run:turn(key, turn, command, job)
  if self.turns[key] then return self.turns[key] end
  local folder = ("%s/%d"):format(self.folder, #self.turns + 1)
  function turn.start() return Process.start(command, folder, job) end
  turn.problem, self.turns[key], self.turns[#self.turns + 1] = NO_TURN, turn, turn
  return turn
end

-- Each kind of case asks for its turns, and gives the function that makes its result of what they have found.
local KINDS = {}

-- ---- Training ----

function Run:training_job(case, precision, mode)
  local stem = ("%s/%s-%s-%s"):format(self.folder, case.model, case.preset, case.device)
  local job = { kind = "training", model = case.model, preset = case.preset, device = case.device, mode = mode,
    precision = precision, variant = case.variant, optimizer = case.optimizer, threads = self.threads,
    weights = stem .. ".safetensors", batches = stem .. "-batches.safetensors", clip = 1,
    adamw = merged(ADAMW, { lr = case.lr }) }
  self.configs[stem] = self.configs[stem] or tp.scope(training.write_batches, job)
  tp.empty_cache()
  job.config = self.configs[stem]
  if mode then self.weights[stem] = job end
  return job
end

local function key_of(case, ...)
  return table.concat({ case.model, case.preset, case.device, case.optimizer or "adamw", ... }, " ")
end

---What is wrong with Taper's first losses, or nil.
local function fault_in(losses, wanted, tolerance)
  local fell = losses[#losses] < losses[1]
  if not fell then return ("the loss went from %g to %g"):format(losses[1], losses[#losses]) end
  for step, loss in ipairs(wanted or {}) do
    local near = math.abs(losses[step] - loss) <= tolerance * loss
    if not near then return ("the loss of step %d is %.4f, and PyTorch's %.4f"):format(step, losses[step], loss) end
  end
end

---Taper's time counts only if its losses are right.
local function training_result(case, own, peers)
  local result, wanted = { peers = {} }, nil
  for mode, peer in pairs(peers) do
    result.peers[mode], wanted = peer.figures, peer.figures and peer.figures.losses or wanted
    if peer.problem then result.peer_problem = ("PyTorch, %s: %s"):format(mode, peer.problem) end
  end
  result.losses = own.figures and own.figures.losses
  result.problem = own.problem or fault_in(result.losses, wanted, case.tolerance)
  result.taper = not result.problem and own.figures or nil
  return result
end

---A step that is one long CUDA graph needs nothing of the host, so it may take its turn while others compile.
function KINDS.training(self, case)
  local quiet, peers = (case.short or case.device == "cpu") and self:quiet(case) or nil, {}
  local own = self:turn(key_of(case, case.precision, case.variant),
    { name = case.name, quiet = quiet, holds = not quiet, large = case.large },
    self:taper_command(), self:training_job(case, case.precision))
  for _, mode in ipairs(self.python and case.peer and case.peer.modes or {}) do
    local name = ("%s in PyTorch, %s"):format(case.name, mode)
    peers[mode] = self:turn(key_of(case, case.peer.precision, mode),
      { name = name, quiet = quiet or mode ~= "graph" and self:quiet(case) or nil, light = true, large = case.large },
      self:peer_command(), self:training_job(case, case.peer.precision, mode))
  end
  return function() return training_result(case, own, peers) end
end

function KINDS.startup(self, case)
  local job, starts = self:training_job(case, case.precision), {}
  job.at_once = true
  for _, field in ipairs({ "cold_s", "warm_s" }) do
    starts[field] = self:turn(field, { name = case.name, alone = true }, self:taper_command("startup"), job)
  end
  return function()
    local result = {}
    for field, turn in pairs(starts) do
      result.problem = result.problem or turn.problem or fault_in(turn.figures.losses)
      result[field] = turn.figures and turn.figures.first_step_at - turn.process.started
    end
    return result
  end
end

-- ---- Kernels ----

local function listed_result(name, own, peer)
  if own.problem then return { problem = own.problem } end
  local result = { taper = own.figures[name], peers = {}, bandwidth = own.bandwidth }
  for mode, ms in pairs(peer.figures and peer.figures.ms[name] or {}) do
    result.peers[mode] = { ms = ms }
  end
  result.problem, result.peer_problem = result.taper.problem, peer.problem and "PyTorch: " .. peer.problem
  return result
end

---Any other kind is a file of its name, and perhaps one in peers/. One worker times all its cases on a device.
local function listed(self, case)
  local name, peer = ("%s on %s"):format(case.list or case.kind, case.device), {}
  local job = self.lists[name] or { kind = case.kind, device = case.device, threads = self.threads, names = {} }
  self.lists[name], job.names[#job.names + 1] = job, case.name
  local own = self:turn(name, { name = name, quiet = self:quiet(case), first = true, copy_on = case.device },
    self:taper_command(), job)
  if self.python and fs.kind(("%s/peers/%s.py"):format(HERE, case.kind)) then
    name = name .. " in PyTorch"
    peer = self:turn(name, { name = name, quiet = self:quiet(case), light = true }, self:peer_command(), job)
  end
  return function() return listed_result(case.name, own, peer) end
end

-- ---- The whole ----

function Run:take(turn)
  local began = core.C.tp_clock()
  turn.figures, turn.problem = turn.process:time()
  self.setting.pytorch = self.setting.pytorch or (turn.figures or {}).pytorch
  turn.bandwidth = turn.copy_on and tp.probe.bandwidth(turn.copy_on)
  tp.empty_cache()
  local step = turn.figures and turn.figures.peak_bytes and turn.figures
  local found = step and ("%.4g ms a step, in %.3g GiB"):format(step.ms, step.peak_bytes / 2 ^ 30)
  found = turn.problem or found or "done"
  self:say("%s took %.0f s: %s", turn.name, core.C.tp_clock() - began, found)
end

local function is_complete(result) return not ((result.problem or "") .. (result.peer_problem or "")):find(NO_TURN) end

function Run:all(cases, publish)
  local makers, results = {}, {}
  for _, case in ipairs(cases) do
    makers[case] = (KINDS[case.kind] or listed)(self, case)
  end
  local function write_weights()
    for _, job in pairs(self.weights) do
      tp.scope(training.write_weights, job)
      tp.empty_cache()
    end
  end
  local machine = { cores = self.threads }
  function machine.has_room() return tp.cuda.properties().free_bytes >= LARGE_BYTES end
  turns.take_all(self.turns, machine, write_weights, function(turn)
    self:take(turn)
    for _, case in ipairs(cases) do
      local was_complete = results[case.name] and is_complete(results[case.name])
      results[case.name] = makers[case]()
      if is_complete(results[case.name]) and not was_complete then
        self:say("  %s", report.summary(report.rows({ case }, results)))
      end
    end
    publish(results, self.setting)
  end)
end

---After each turn, calls `publish(results, setting)` with the result of each case so far, by its name, and with
---what was learnt of the setting. With no `python` there are no peers.
return function(cases, python, publish)
  local run = setmetatable({ turns = {}, lists = {}, configs = {}, weights = {} }, Run)
  run.python, run.folder, run.started = python, output_of("mktemp -d"), core.C.tp_clock()
  run.threads = tonumber(os.getenv("TAPER_THREADS") or "") or tonumber(output_of("env -u OMP_NUM_THREADS nproc"))
  run.setting = { threads = run.threads }
  local device = tp.get_default_device()
  core.finally(function()
    for _, turn in ipairs(run.turns) do
      if turn.process then turn.process:close() end
    end
    fs.remove(run.folder)
    tp.set_default_device(device)
  end, run.all, run, cases, publish)
end
