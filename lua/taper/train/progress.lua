-- A run as the user watches it: a bar on a terminal, plain lines in a pipe.
local core = require "taper.internal.core"
local utf8 = require "taper.internal.utf8"

local C = core.C

local REDRAW_SECONDS, LINE_SECONDS, LINES = 0.1, 30, 20

---@class taper.train.Progress
---@field steps integer
---@field shown_at number
---@field bar string what the last line of the terminal shows
local Progress = {}
Progress.__index = Progress

---@param steps integer
---@return taper.train.Progress
function Progress.new(steps) return setmetatable({ steps = steps, shown_at = -math.huge, bar = "" }, Progress) end

local function scaled(number, base, units)
  local power = math.max(0, math.min(#units - 1, math.floor(math.log(number) / math.log(base))))
  number = number / base ^ power
  return (number < 100 and power > 0 and "%.1f%s" or "%.0f%s"):format(number, units[power + 1])
end

---A count such as "1.2M".
---@param number number
---@return string
function Progress.count(number) return scaled(number, 1000, { "", "k", "M", "G" }) end

local function duration(seconds)
  local minutes = math.floor(seconds / 60)
  if minutes < 60 then return ("%d:%02d"):format(minutes, seconds % 60) end
  return ("%d:%02d:%02d"):format(minutes / 60, minutes % 60, seconds % 60)
end

local function figures(record, steps)
  local parts = { ("step %" .. #tostring(steps) .. "d/%d  loss %.4f"):format(record.step, steps, record.loss) }
  if record.tokens_per_s then parts[#parts + 1] = Progress.count(record.tokens_per_s) .. " tokens/s" end
  if record.ms and not record.tokens_per_s then parts[#parts + 1] = ("%.1f ms/step"):format(record.ms) end
  parts[#parts + 1] = scaled(record.peak_bytes, 1024, { " B", " KiB", " MiB", " GiB" })
  if record.ms then parts[#parts + 1] = duration((steps - record.step) * record.ms / 1000) .. " left" end
  return table.concat(parts, "  ")
end

---@package
function Progress:write(text)
  io.stdout:write(self.bar ~= "" and "\r\27[K" or "", text)
  io.stdout:flush()
end

---Prints lines above the bar. Control codes, which a sample may hold, do not reach the terminal.
---@param text string
function Progress:note(text)
  text = utf8.repair(text):gsub("[%z\1-\8\11-\31\127]", "?"):gsub("\194[\128-\159]", "?")
  self:write(text .. "\n" .. self.bar)
end

---@param record taper.train.Record
function Progress:show(record)
  local now, columns, step, steps = C.tp_clock(), C.tp_terminal_columns(1), record.step, self.steps
  local plain = columns == 0 or os.getenv("TERM") == "dumb"
  local due = step == steps or now - self.shown_at >= (plain and LINE_SECONDS or REDRAW_SECONDS)
  if not (due or plain and step % math.ceil(steps / LINES) == 0) then return end
  self.shown_at = now
  local text = figures(record, steps)
  if plain then return self:write(text .. "\n") end
  local width = math.min(30, columns - #text - 3)
  local filled = math.floor(width * step / steps)
  local bar = width >= 5 and ("█"):rep(filled) .. ("░"):rep(width - filled) .. "  " .. text or text:sub(1, columns - 1)
  self:write(bar)
  self.bar = bar
end

---Leaves the bar where it is, and the cursor below it.
function Progress:close()
  if self.bar ~= "" then io.stdout:write("\n") end
  self.bar = ""
  io.stdout:flush()
end

return Progress
