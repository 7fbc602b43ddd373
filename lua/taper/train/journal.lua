-- Where the records of a run go: the terminal, a JSON Lines log and TensorBoard.
local Progress = require "taper.internal.progress"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local dist = require "taper.dist"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local text = require "taper.internal.text"

---@class taper.train.Journal
---@field progress? taper.Progress
---@field path? string
---@field log? file*
---@field notes? table for the first line that it writes
---@field cut? boolean the log ends in part of a line
---@field events? table
---@field write_error? string the first reason that a record was not written
local Journal = {}
Journal.__index = Journal

---Whether a file is empty or starts as the log of a run does.
---@param path string
---@return boolean
function Journal.is_log(path)
  local stream = fs.open(path)
  local line = stream:read("*l")
  stream:close()
  local record = line and json.parse(line)
  return not line or type(record) == "table" and type(record.step) == "number" and record.peak_bytes ~= nil
end

---How much of a log a resumed run keeps. It repeats the steps after its checkpoint, so their lines go, and so does a
---last line that a kill cut short.
local function kept_bytes(path, resumed_at)
  local kept = 0
  for line in fs.read(path):gmatch("\n*[^\n]+\n?") do
    local record, whole = json.parse(line), line:byte(-1) == 10
    local step = type(record) == "table" and tonumber(record.step)
    if kept == 0 and not step and (whole or line:sub(1, 1) ~= "{") then
      core.raise("%s is not the log of a run; name another file", path)
    end
    if not whole or step and step > resumed_at then break end
    kept = kept + #line
  end
  return kept
end

local function open_log(path, resumed_at)
  if resumed_at == 0 or fs.kind(path) ~= "file" then return fs.open(path, "wb") end
  fs.truncate(path, kept_bytes(path, resumed_at))
  return fs.open(path, "ab")
end

---Only the first rank's journal says or writes anything.
---@param settings table fit's options
---@param resumed_at integer
---@return taper.train.Journal
function Journal.open(settings, resumed_at)
  local self = setmetatable({ path = settings.log, notes = settings.notes }, Journal)
  if dist.rank() > 0 then return self end
  self.progress = not settings.quiet and Progress.new(io.stdout, settings.steps) or nil
  self.log = settings.log and open_log(settings.log, resumed_at)
  self.events = settings.tensorboard and require("taper.io.tensorboard").open(settings.tensorboard)
  return self
end

---@param format string
---@param ... any
function Journal:note(format, ...)
  if self.progress then self.progress:note(format:format(...)) end
end

local function describe(record, steps)
  local parts = { ("step %" .. #tostring(steps) .. "d/%d  loss %.4f"):format(record.step, steps, record.loss) }
  if record.tokens_per_s then parts[#parts + 1] = text.short(record.tokens_per_s) .. " tokens/s" end
  if record.ms and not record.tokens_per_s then parts[#parts + 1] = ("%.1f ms/step"):format(record.ms) end
  parts[#parts + 1] = text.bytes(record.peak_bytes)
  if record.ms then parts[#parts + 1] = text.clock((steps - record.step) * record.ms / 1000) .. " left" end
  return table.concat(parts, "  ")
end

local function report_loss(self, format, ...)
  self.write_error = self.write_error or format:format(...)
  core.warn(format, ...)
end

-- After a line that a full disk cut short, the next one starts on a line of its own.
local function add_line(self, record)
  if self.notes then record, self.notes = arguments.merged(record, { notes = self.notes }), nil end
  local size = self.log:seek("end")
  local unwritten = fs.attempt(self.log, "write", self.cut and "\n" or "", json.encode(record), "\n")
  local unflushed = fs.attempt(self.log, "flush")
  local fault = unwritten or unflushed
  self.cut = fault and (self.cut or self.log:seek("end") ~= size)
  if fault then report_loss(self, "the log %s is losing lines: %s", self.path, fs.cause(fault)) end
end

local MONITORED = { "snr", "flushed", "clipped", "amax" }

-- TensorBoard shows text as Markdown, in which an indented block stays as it is.
local function add_events(events, record)
  for name, value in pairs(record) do
    if type(value) == "number" and name ~= "step" then events:add_scalar(name, value, record.step) end
    if type(value) == "string" then
      events:add_text(name, "    " .. value:gsub("\r\n?", "\n"):gsub("\n", "\n    "), record.step)
    end
  end
  for path, load in pairs(record.load or {}) do
    for expert, tokens in ipairs(load) do
      events:add_scalar(("load/%s/%d"):format(path, expert), tokens, record.step)
    end
  end
  for _, row in ipairs(record.monitor or {}) do
    local operand = (row.product and row.product .. "/" or "") .. row.operand
    for _, figure in ipairs(MONITORED) do
      local tag = ("%s/%s/%s"):format(figure, row.layer, operand)
      if math.abs(row[figure]) < math.huge then events:add_scalar(tag, row[figure], record.step) end
    end
  end
  events:flush()
end

---A full disk costs lines of the logs, with a warning, but not the run.
---@param record taper.train.Record
---@param logged boolean whether the files get it too
function Journal:add(record, logged)
  if self.progress then self.progress:show(record.step, describe, record, self.progress.total) end
  if record.val_loss then self:note("step %d: validation loss %.4f", record.step, record.val_loss) end
  if record.sample then self:note("step %d: sample\n%s\n", record.step, record.sample) end
  if logged and self.log then add_line(self, record) end
  if logged and self.events then
    local written, why = pcall(add_events, self.events, record)
    if written then return end
    report_loss(self, "TensorBoard gets no more of this run: %s", why) -- its readers stop at a broken record
    pcall(self.events.close, self.events)
    self.events = nil
  end
end

---Ends the bar and closes the files.
function Journal:close()
  if self.progress then self.progress:close() end
  local fault = self.log and fs.attempt(self.log, "close")
  if fault and not self.write_error then report_loss(self, "the log %s lost lines: %s", self.path, fs.cause(fault)) end
  if self.events then self.events:close() end
end

return Journal
