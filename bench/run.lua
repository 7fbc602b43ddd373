-- Runs cases. The peers all compile at once, and one process at a time has the GPU. A step that is one long CUDA graph
-- needs nothing of the host, so it may take its turn while peers still compile. All else waits for a quiet machine.
local Process = require "bench.process"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local report = require "bench.report"
local training = require "bench.training"
local tp = require "taper"

local HERE = debug.getinfo(1, "S").source:match("^@(.*)/run%.lua$")
local TAPER = assert(package.searchpath("libtaper", package.cpath)):gsub("lib/libtaper%.so$", "bin/taper")
local ADAMW = { lr = 3e-4, betas = { 0.9, 0.95 }, weight_decay = 0.1 }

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

function Run:start(command, job)
  local process = Process.start(command, ("%s/%d"):format(self.folder, #self.processes + 1), job)
  self.processes[#self.processes + 1] = process
  return process
end

---Its caches start empty, so that nothing tuned or compiled earlier takes part.
function Run:start_taper(job, caches)
  caches = self.folder .. "/" .. (caches or "caches")
  local variables = { "TAPER_CACHE_DIR=" .. caches .. "/taper", "CUDA_CACHE_PATH=" .. caches .. "/cuda" }
  return self:start({ "env", variables[1], variables[2], TAPER, HERE .. "/worker.lua" }, job)
end

function Run:start_peer(key, job)
  self.peers[key] = self.peers[key] or self:start({ "nice", "-n", "19", self.python, HERE .. "/peers/worker.py" }, job)
end

-- ---- Training ----

function Run:training_job(case, precision, mode)
  local stem = ("%s/%s-%s-%s"):format(self.folder, case.model, case.preset, case.device)
  local job = { kind = "training", model = case.model, preset = case.preset, device = case.device, mode = mode,
    precision = precision, variant = case.variant, optimizer = case.optimizer, threads = self.threads,
    weights = stem .. ".safetensors", batches = stem .. "-batches.safetensors", adamw = ADAMW, clip = 1 }
  self.configs[stem] = self.configs[stem] or tp.scope(training.write_batches, job)
  tp.empty_cache()
  job.config = self.configs[stem]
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

---Cases share the timing of a job that they have in common.
function Run:timed(key, process)
  if not self.timings[key] then self.timings[key] = { process:time() } end
  return unpack(self.timings[key], 1, 2)
end

---The first losses and the figures of a case's peer in a mode, or nil and the problem.
function Run:peer_figures(case, mode)
  local key = key_of(case, case.peer.precision, mode)
  return self:timed(key, self.peers[key])
end

---The same for Taper.
function Run:taper_figures(case)
  local key = key_of(case, case.precision, case.variant)
  self.workers[key] = self.workers[key] or self:start_taper(self:training_job(case, case.precision))
  local findings, problem = self.workers[key]:ready()
  if not findings then return nil, problem end
  local figures, failure = self:timed(key, self.workers[key])
  return figures and arguments.merged(figures, { losses = findings.losses }), failure
end

---Taper's time counts only if its losses are right.
function Run:training(case)
  local result, wanted = { peers = {} }, nil
  for _, mode in ipairs(self.python and case.peer and case.peer.modes or {}) do
    local figures, problem = self:peer_figures(case, mode)
    result.peers[mode], wanted = figures, figures and figures.losses or wanted
    if problem then result.peer_problem = ("PyTorch, %s: %s"):format(mode, problem) end
  end
  local figures, problem = self:taper_figures(case)
  result.losses = figures and figures.losses
  result.problem = problem or fault_in(result.losses, wanted, case.tolerance)
  result.taper = not result.problem and figures or nil
  return result
end

function Run:startup(case)
  local result = {}
  for _, field in ipairs({ "cold_s", "warm_s" }) do
    local worker = self:start_taper(self:training_job(case, case.precision), "startup")
    local findings, problem = worker:ready()
    worker:close()
    problem = problem or fault_in(findings.losses)
    if problem then return { problem = problem } end
    result[field] = findings.first_step_at - worker.started
  end
  return result
end

-- ---- Kernels ----

---One process on each side times all the cases of such a kind.
function Run:kernels(case)
  local kind, peer, problem = case.kind, nil, nil
  if self.python then peer, problem = self:timed("PyTorch's " .. kind, self.peers[kind]) end
  self.workers[kind] = self.workers[kind] or self:start_taper(self.batches[kind])
  local findings = self.workers[kind]:ready()
  local results, failure = self:timed(kind, self.workers[kind])
  if not results then return { problem = failure } end
  local result = { taper = results[case.name], peers = {}, bandwidth = findings.bandwidth }
  for mode, ms in pairs(peer and peer.ms[case.name] or {}) do
    result.peers[mode] = { ms = ms }
  end
  result.problem, result.peer_problem = result.taper.problem, problem and "PyTorch: " .. problem
  return result
end

Run.attention = Run.kernels

-- ---- The whole ----

---The peers need the weights only at their turn, so those are written while they compile.
function Run:start_peers(cases)
  local weights = {}
  for kind, job in pairs(self.batches) do
    self:start_peer(kind, job)
  end
  for _, case in ipairs(cases) do
    for _, mode in ipairs(case.peer and case.peer.modes or {}) do
      local job = self:training_job(case, case.peer.precision, mode)
      self:start_peer(key_of(case, case.peer.precision, mode), job)
      weights[job.weights] = job
    end
  end
  self:say("%d PyTorch processes are compiling", #self.processes)
  for _, job in pairs(weights) do
    tp.scope(training.write_weights, job)
    tp.empty_cache()
  end
end

---The turns that may be taken while peers compile: first the peers', which then free their memory.
function Run:early_turns(cases)
  local peers, own = {}, {}
  for _, case in ipairs(cases) do
    if case.kind == "training" and case.device ~= "cpu" and not case.short then
      own[#own + 1] = { name = case.name, take = function() return self:taper_figures(case) end }
      local peer = case.peer and self.peers[key_of(case, case.peer.precision, "graph")]
      local function take() return self:peer_figures(case, "graph") end
      peers[#peers + 1] = peer and { name = case.name .. " in PyTorch", peer = peer, take = take } or nil
    end
  end
  return table.move(own, 1, #own, #peers + 1, peers)
end

local function any_compiling(processes)
  for _, process in pairs(processes) do
    if process:compiling() then return true end
  end
end

local function take_ready(turns)
  for i, turn in ipairs(turns) do
    if not (turn.peer and turn.peer:compiling()) then return table.remove(turns, i) end
  end
end

---Keeps the GPU busy until all the peers are ready.
function Run:await_peers(cases)
  for kind in pairs(self.batches) do
    self.peers[kind]:ready() -- these use the GPU as they compile
  end
  local turns = self:early_turns(cases)
  while any_compiling(self.peers) do
    local turn = take_ready(turns)
    local figures = turn and turn.take()
    if figures then self:say("%s: %.4g ms, not yet checked", turn.name, figures.ms) end
    Process.pause()
  end
  for _, peer in pairs(self.peers) do
    self.pytorch = (peer:ready() or {}).version or self.pytorch
  end
end

function Run:all(cases)
  for _, case in ipairs(cases) do
    if self[case.kind] == Run.kernels then
      self.batches[case.kind] = self.batches[case.kind] or { kind = case.kind, names = {} }
      table.insert(self.batches[case.kind].names, case.name)
    end
  end
  if self.python then
    self:start_peers(cases)
    self:await_peers(cases)
  end
  local results = {}
  for _, case in ipairs(cases) do
    results[case.name] = self[case.kind](self, case)
    self:say("%s", report.summary(report.rows({ case }, results)))
  end
  return results, { pytorch = self.pytorch, threads = self.threads }
end

---Gives the result of each case by its name, and what was learnt of the setting. With no `python` there are no peers.
return function(cases, python)
  local run = setmetatable({ processes = {}, peers = {}, workers = {}, timings = {}, configs = {} }, Run)
  run.python, run.folder, run.started = python, output_of("mktemp -d"), core.C.tp_clock()
  run.threads = tonumber(os.getenv("TAPER_THREADS") or "") or tonumber(output_of("env -u OMP_NUM_THREADS nproc"))
  run.batches = {}
  local device = tp.get_default_device()
  return core.finally(function()
    for _, process in ipairs(run.processes) do
      process:close()
    end
    fs.remove(run.folder)
    tp.set_default_device(device)
  end, run.all, run, cases)
end
