-- Gives workers the machine one at a time, in order as far as they are ready. The others compile meanwhile.
local Process = require "bench.process"

local turns = {}

---How many workers may wait with their model on the GPU.
local MOST_AHEAD = 3

---@class bench.Turn
---@field start fun(): table starts the worker, and gives its process
---@field quiet? integer the host's time counts, so it waits until nothing compiles but this many that are `light`
---@field light? boolean its worker compiles on few cores, and yields them to others
---@field first? boolean its worker may use the GPU as it prepares, so that is done before any turn
---@field holds? boolean its worker holds a model on the GPU while it waits, so it is started shortly before
---@field large? boolean it takes over half of the GPU's memory, so it waits until others have left
---@field alone? boolean its start is timed, so it is started when nothing else can run
---@field process? table

---@class bench.Machine
---@field cores integer
---@field has_room fun(): boolean whether a large turn would fit now

local function count(pending, test)
  local found = 0
  for _, turn in ipairs(pending) do
    if turn.process and test(turn) then found = found + 1 end
  end
  return found
end

local function compiling(turn) return turn.process:compiling() end
local function compiling_hard(turn) return not turn.light and compiling(turn) end
local function using_gpu(turn) return turn.first and compiling(turn) end
local function holding(turn) return turn.holds end
local function holding_much(turn) return turn.holds and turn.large end

local function may_start(turn, pending, machine)
  if turn.alone or turn.first then return turn.first end
  if not turn.holds then return count(pending, compiling) < machine.cores + MOST_AHEAD end
  if count(pending, holding) >= MOST_AHEAD then return false end
  return not turn.large or count(pending, holding_much) == 0 and machine.has_room()
end

local function start_some(pending, machine)
  for _, turn in ipairs(pending) do
    if not turn.process and may_start(turn, pending, machine) then turn.process = turn.start() end
  end
end

---The position of the first turn that can be taken now.
local function first_ready(pending, machine)
  if count(pending, using_gpu) > 0 then return nil end
  local busy = count(pending, compiling_hard) > 0 and math.huge or count(pending, compiling)
  for i, turn in ipairs(pending) do
    local ready = turn.process and not compiling(turn) and busy <= (turn.quiet or math.huge)
    if ready and (turn.holds or not turn.large or machine.has_room()) then return i end
  end
end

---Calls `take(turn)` for each turn, once its process is ready or has failed. `meanwhile()` is called before the first.
---@param list bench.Turn[]
---@param machine bench.Machine
---@param meanwhile fun()
---@param take fun(turn: bench.Turn)
function turns.take_all(list, machine, meanwhile, take)
  local pending = { unpack(list) }
  start_some(pending, machine)
  meanwhile()
  while pending[1] do
    local at = first_ready(pending, machine)
    if not (at and pending[at].quiet) then start_some(pending, machine) end
    if not at and count(pending, compiling) == 0 and not first_ready(pending, machine) then
      at = 1 -- waiting would make no more room or quiet
      pending[1].process = pending[1].process or pending[1].start()
    end
    if at then take(table.remove(pending, at)) else Process.pause() end
  end
end

return turns
