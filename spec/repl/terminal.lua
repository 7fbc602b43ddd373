-- Runs the taper command on a pseudo-terminal of its own.
local ffi = require "ffi"
local support = require "spec.support"

ffi.cdef [[
int terminal_open(int flags) __asm__("posix_openpt");
int terminal_unlock(int master) __asm__("unlockpt");
const char *terminal_name(int master) __asm__("ptsname");
int terminal_poll(void *descriptors, unsigned long count, int milliseconds) __asm__("poll");
long terminal_read(int master, void *bytes, size_t count) __asm__("read");
long terminal_write(int master, const char *bytes, size_t count) __asm__("write");
int terminal_close(int master) __asm__("close");
]]

local C = ffi.C
local READ_WRITE, NO_CONTROL, CLOSE_ON_EXEC, READABLE, PATIENCE_MS = 0x2, 0x100, 0x80000, 1, 30000
local Awaited = ffi.typeof("struct { int descriptor; short events, result; }")

local Terminal = {}
Terminal.__index = Terminal

function Terminal.start(words, history)
  local master = C.terminal_open(READ_WRITE + NO_CONTROL + CLOSE_ON_EXEC)
  assert(master >= 0 and C.terminal_unlock(master) == 0, "no pseudo-terminal")
  local command = "TERM=xterm EDITRC=/dev/null TAPER_HISTORY=%q setsid -wc %q %s <>%s >&0 2>&0; echo $?"
  local device = ffi.string(C.terminal_name(master))
  local process = io.popen(command:format(history or "", support.command, words or "", device))
  return setmetatable({ master = master, process = process, unread = "" }, Terminal)
end

function Terminal:type(keys) assert(C.terminal_write(self.master, keys, #keys) == #keys) end

-- Whether `wanted` appears before the terminal has been silent for that long.
function Terminal:shows(wanted, milliseconds)
  local bytes = ffi.new("char[4096]")
  while not self.unread:find(wanted, 1, true) do
    local ready = C.terminal_poll(Awaited(self.master, READABLE), 1, milliseconds) > 0
    local count = ready and C.terminal_read(self.master, bytes, 4096) or 0
    if count <= 0 then return false end
    self.unread = self.unread .. ffi.string(bytes, count):gsub("\r", "")
  end
  return true
end

-- Waits for `wanted`, and gives what was shown before it.
function Terminal:expect(wanted)
  if not self:shows(wanted, PATIENCE_MS) then
    error(("expected %q, but the terminal shows %q"):format(wanted, self.unread), 2)
  end
  local first, last = self.unread:find(wanted, 1, true)
  local before = self.unread:sub(1, first - 1)
  self.unread = self.unread:sub(last + 1)
  return before
end

-- Types keys and Enter at the prompt, and gives the answer.
function Terminal:ask(keys)
  self:type(keys .. "\r")
  self:expect("\n")
  return (self:expect("taper> "):gsub("\n$", ""))
end

-- Waits for the command to end, and gives its exit status.
function Terminal:wait()
  self.status = self.status or tonumber(self.process:read("*a"))
  return self.status
end

function Terminal:close()
  C.terminal_close(self.master)
  self.process:close()
end

return Terminal
