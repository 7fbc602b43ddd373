-- A worker process. It reads job.json from its folder, compiles, and writes ready.json.
-- Given a line on its input, it then measures and writes timed.json; at the end of its input it only leaves.
local ffi = require "ffi"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local json = require "taper.io.json"

ffi.cdef "int usleep(unsigned microseconds);"

local Process = {}
Process.__index = Process

local function quoted(words)
  local list = {}
  for i, word in ipairs(words) do
    list[i] = "'" .. word:gsub("'", [['\'']]) .. "'"
  end
  return table.concat(list, " ")
end

---Starts the words of `command`, with `folder` as the last argument.
function Process.start(command, folder, job)
  fs.mkdir(folder)
  json.save(folder .. "/job.json", job)
  -- The shell goes on reading, so that a worker's death cannot break the pipe.
  local line = 'f=%s; %s "$f" >"$f/log" 2>&1; echo $? >"$f/status"; cat >/dev/null'
  local started = core.C.tp_clock()
  local input = assert(io.popen(line:format(quoted({ folder }), quoted(command)), "w"))
  return setmetatable({ folder = folder, input = input, started = started }, Process)
end

---Waits a moment.
function Process.pause()
  ffi.C.usleep(20000)
  if core.C.tp_take_interrupt() then core.raise("interrupted") end
end

---Whether the worker has yet to become ready or to leave.
function Process:compiling()
  return not fs.kind(self.folder .. "/status") and not fs.kind(self.folder .. "/ready.json")
end

local function await(self, name)
  local path = ("%s/%s.json"):format(self.folder, name)
  while not fs.kind(self.folder .. "/status") and not fs.kind(path) do
    Process.pause()
  end
  if fs.kind(path) then return json.load(path) end
  return nil, "the worker failed:\n" .. fs.read(self.folder .. "/log"):sub(-2000)
end

---Waits until the worker is ready. Gives its findings, or nil and the end of its log.
function Process:ready() return await(self, "ready") end

---Lets a ready worker measure, and waits until it has left. Gives its figures, or nil and the end of its log.
function Process:time()
  self.input:write("go\n")
  self.input:flush()
  local figures, problem = await(self, "timed")
  self:close()
  return figures, problem
end

---Dismisses the worker, and waits until it has left.
function Process:close()
  if self.input then self.input:close() end
  self.input = nil
end

return Process
