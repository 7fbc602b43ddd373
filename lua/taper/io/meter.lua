-- A download's progress on stderr: a bar on a terminal, and otherwise one line at the start and one at the end.
local core = require "taper.internal.core"
local utf8 = require "taper.internal.utf8"

local C = core.C

local STDERR, BAR_WIDTH, LEAST_BYTES = 2, 24, 2 ^ 20

---@class taper.Meter
---@field package label string
---@field package total integer
---@field package done integer
---@field package first? integer the bytes that were there at the start
---@field package started number
---@field package drawn number
local Meter = {}
Meter.__index = Meter

local function figures(self)
  local rate = (self.done - (self.first or 0)) / math.max(C.tp_clock() - self.started, 1e-3)
  return ("%.1f of %.1f MB, %.1f MB/s"):format(self.done / 1e6, self.total / 1e6, rate / 1e6)
end

local function draw(self, columns)
  local filled = math.floor(BAR_WIDTH * math.min(self.done / self.total, 1))
  local rest = (" [%s%s] %s"):format(("#"):rep(filled), ("-"):rep(BAR_WIDTH - filled), figures(self))
  local line = self.label:sub(-math.max(columns - 1 - #rest, 1)) .. rest
  io.stderr:write("\r", line:sub(1, columns - 1), "\27[K")
  self.drawn = C.tp_clock()
end

---@package
---@param done integer
function Meter:update(done)
  self.done, self.first = done, self.first or done
  local columns = self.total >= LEAST_BYTES and C.tp_clock() - self.drawn > 0.1 and C.tp_terminal_columns(STDERR) or 0
  if columns > 0 then draw(self, columns) end
end

---@package
function Meter:finish()
  if self.total < LEAST_BYTES then return end
  local columns = C.tp_terminal_columns(STDERR)
  if columns > 0 then draw(self, columns) end
  io.stderr:write(columns > 0 and "" or self.label .. ": " .. figures(self), "\n")
end

---Calls `fn(update)`, which reports the bytes done so far. Small files pass in silence.
---@param label string
---@param total integer
---@param fn fun(update: fun(done: integer)): any
---@return any
return function(label, total, fn)
  label = utf8.printable(label)
  local self = setmetatable({ label = label, total = total, done = 0, started = C.tp_clock(), drawn = 0 }, Meter)
  if total >= LEAST_BYTES and C.tp_terminal_columns(STDERR) == 0 then io.stderr:write(label, ": downloading\n") end
  return core.finally(function() self:finish() end, fn, function(done) self:update(done) end)
end
