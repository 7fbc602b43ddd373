-- Where the records of a run go: the terminal, a JSON Lines log and TensorBoard.
local Progress = require "taper.train.progress"
local core = require "taper.core"
local fs = require "taper.fs"
local json = require "taper.json"

---@class taper.train.Journal
---@field progress? taper.train.Progress
---@field path? string
---@field log? file*
---@field events? table
local Journal = {}
Journal.__index = Journal

-- A resumed run repeats the steps after its checkpoint, so their lines go, with a last line that a kill cut short.
local function open_log(path, resumed_at)
  local folder = path:match("^(.+)/")
  if folder then fs.mkdir(folder) end
  if resumed_at == 0 or fs.kind(path) ~= "file" then return fs.open(path, "wb") end
  local kept = {}
  for line in fs.read(path):gmatch("[^\n]*\n?") do
    if line:byte(-1) ~= 10 then break end
    local record = json.parse(line)
    local step = type(record) == "table" and tonumber(record.step)
    if not step and not kept[1] then core.raise("%s is not the log of a run; name another file", path) end
    if not step or step <= resumed_at then kept[#kept + 1] = line end
  end
  fs.write(path, table.concat(kept))
  return fs.open(path, "ab")
end

---Only the first rank's journal says or writes anything.
---@param settings table fit's options
---@param resumed_at integer
---@return taper.train.Journal
function Journal.open(settings, resumed_at)
  local self = setmetatable({ path = settings.log }, Journal)
  if require("taper").dist.rank() > 0 then return self end
  self.progress = not settings.quiet and Progress.new(settings.steps) or nil
  self.log = settings.log and open_log(settings.log, resumed_at)
  self.events = settings.tensorboard and require("taper.io.tensorboard").open(settings.tensorboard)
  return self
end

---@param format string
---@param ... any
function Journal:note(format, ...)
  if self.progress then self.progress:note(format:format(...)) end
end

---@param record taper.train.Record
---@param logged boolean whether the files get it too
function Journal:add(record, logged)
  if self.progress then self.progress:show(record) end
  if record.val_loss then self:note("step %d: validation loss %.4f", record.step, record.val_loss) end
  if record.sample then self:note("step %d: sample\n%s\n", record.step, record.sample) end
  if logged and self.log then
    local _, unwritten = self.log:write(json.encode(record), "\n")
    local _, unflushed = self.log:flush()
    if unwritten or unflushed then core.warn("the log %s is losing lines: %s", self.path, unwritten or unflushed) end
  end
  if logged and self.events then
    for name, value in pairs(record) do
      if type(value) == "number" and name ~= "step" then self.events:add_scalar(name, value, record.step) end
      if type(value) == "string" then self.events:add_text(name, value, record.step) end
    end
    self.events:flush()
  end
end

function Journal:close()
  if self.progress then self.progress:close() end
  if self.log then self.log:close() end
  if self.events then self.events:close() end
end

return Journal
