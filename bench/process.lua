-- A worker process. It reads job.json from its folder, compiles, and makes the file `ready`.
-- Given a line on its input, it then checks, measures and writes timed.json; at the end of its input it only leaves.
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
  return not fs.kind(self.folder .. "/status") and not fs.kind(self.folder .. "/ready")
end

---Lets the worker measure, and waits until it has left. Gives its figures, or nil and the end of its log.
function Process:time()
  self.input:write("go\n")
  self.input:flush()
  while not fs.kind(self.folder .. "/status") do
    Process.pause()
  end
  self:close()
  if fs.kind(self.folder .. "/timed.json") then return json.load(self.folder .. "/timed.json") end
  return nil, "the worker failed:\n" .. fs.read(self.folder .. "/log"):sub(-2000)
end

---Dismisses the worker, and waits until it has left.
function Process:close()
  if self.input then self.input:close() end
  self.input = nil
end

return Process
