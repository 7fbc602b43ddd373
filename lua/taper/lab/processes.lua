-- Further Lua processes that end with this one.
local ffi = require "ffi"
local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local signals = require "taper.train.signals"

ffi.cdef [[
int tp_spawn(int *pid, const char *file, void *actions, void *attributes, const char **words, const char **environment)
  asm("posix_spawnp");
int tp_wait(int pid, int *status, int options) asm("waitpid");
int tp_kill(int pid, int signal) asm("kill");
int tp_sleep(unsigned microseconds) asm("usleep");
extern const char **tp_environment asm("environ");
]]
local SIGTERM, WNOHANG = 15, 1

local processes = {}

-- The kernel sends a child SIGTERM when its parent dies, even of SIGKILL (PR_SET_PDEATHSIG).
local PROLOGUE = [[
package.path, package.cpath = %q, %q
local ffi = require "ffi"
ffi.cdef 'int tp_prctl(int option, unsigned long value) asm("prctl");'
ffi.C.tp_prctl(1, 15)
local done, why = pcall(function() %s end)
if not done and not tostring(why):find("interrupted$") then io.stderr:write("taper: ", tostring(why), "\n") end
os.exit(done and 0 or 1)]]

---The words that started this interpreter, with any loader that it runs under.
local function interpreter(words)
  local first = #words + 1
  for word in fs.read("/proc/self/cmdline"):gmatch("%Z+") do
    words[#words + 1] = word
    if word:find("luajit[^/]*$") then return words end
  end
  words[first] = "luajit"
  return { unpack(words, 1, first) }
end

---Starts a process that runs Lua code, and gives its id.
---@param code string
---@param threads integer that it may use on the CPU
---@return integer
function processes.start(code, threads)
  local words, pid = interpreter({ "env", "TAPER_THREADS=" .. threads }), ffi.new("int[1]")
  words[#words + 1] = "-e"
  words[#words + 1] = PROLOGUE:format(package.path, package.cpath, code)
  local list = ffi.new("const char *[?]", #words + 1, words)
  list[#words] = nil
  io.stdout:flush()
  local fault = ffi.C.tp_spawn(pid, words[1], nil, nil, list, ffi.C.tp_environment)
  if fault ~= 0 then core.raise("cannot start %s: %s", words[3], fs.cause(fault)) end
  return pid[0]
end

---Waits for processes. They are asked to stop if `stop` is set, or once this one is.
---@param pids integer[]
---@param stop boolean
function processes.wait(pids, stop)
  local asked = false
  for i, pid in ipairs(pids) do
    while ffi.C.tp_wait(pid, nil, WNOHANG) == 0 do
      if not asked and (stop or signals.pending() ~= 0) then
        asked = true
        for later = i, #pids do
          ffi.C.tp_kill(pids[later], SIGTERM)
        end
      end
      ffi.C.tp_sleep(10000)
    end
  end
end

return processes
