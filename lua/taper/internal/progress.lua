-- The progress of long work: a bar on a terminal, and about twenty plain lines in a pipe or a file.
local core = require "taper.internal.core"
local utf8 = require "taper.internal.utf8"

local C = core.C

local REDRAW_SECONDS, LINE_SECONDS, LINES = 0.1, 30, 20
local WIDEST_BAR, NARROWEST_BAR = 30, 5

---@class taper.Progress
---@field total number
---@field private stream file*
---@field private shown_at number
---@field private part integer the twentieth of the work that was last shown
---@field private bar string what the terminal's last line shows
local Progress = {}
Progress.__index = Progress

---@param stream file* io.stdout or io.stderr
---@param total number of steps, bytes or anything else
---@return taper.Progress
function Progress.new(stream, total)
  return setmetatable({ stream = stream, total = total, shown_at = -math.huge, part = 0, bar = "" }, Progress)
end

---@private
function Progress:write(text)
  self.stream:write(self.bar ~= "" and "\r\27[K" or "", text)
  self.stream:flush()
end

---Prints lines above the bar. Control codes, which users' text may hold, do not reach the terminal.
---@param text string
function Progress:note(text)
  text = utf8.replace_controls(text, function(code) return code ~= 9 and code ~= 10 and "?" or nil end)
  self:write(text .. "\n" .. self.bar)
end

---Says how much is done. It is cheap to call often: `describe(...)` gives the line's text only when one is due.
---@param done number
---@param describe fun(...): string
---@param ... any
function Progress:show(done, describe, ...)
  local now, columns = C.tp_clock(), C.tp_terminal_columns(self.stream == io.stderr and 2 or 1)
  local plain = columns == 0 or os.getenv("TERM") == "dumb"
  local part = math.floor(done / math.ceil(self.total / LINES))
  local due = done == self.total or now - self.shown_at >= (plain and LINE_SECONDS or REDRAW_SECONDS)
  if not (due or plain and part > self.part) then return end
  self.shown_at, self.part = now, part
  local text = utf8.printable(describe(...))
  if plain then return self:write(text .. "\n") end
  local width = math.min(WIDEST_BAR, columns - #text - 3)
  local filled = math.floor(width * math.min(done / self.total, 1))
  local bar = width >= NARROWEST_BAR and ("█"):rep(filled) .. ("░"):rep(width - filled) .. "  " .. text
    or utf8.repair(text:sub(1, columns - 1))
  self:write(bar)
  self.bar = bar
end

---Leaves the bar where it is, and the cursor below it.
function Progress:close()
  if self.bar ~= "" then self.stream:write("\n") end
  self.bar = ""
  self.stream:flush()
end

return Progress
