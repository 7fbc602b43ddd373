-- The files of a run: keeping them apart from its inputs, and from other runs.
local Journal = require "taper.train.journal"
local Outputs = require "taper.io.outputs"
local checkpoint = require "taper.train.checkpoint"
local core = require "taper.internal.core"
local dist = require "taper.dist"
local fs = require "taper.io.fs"

local files = {}

---The files that a run with these options writes.
---@param options {log?: string, tensorboard?: string, out?: string}
---@param command? boolean they are a command's, which also saves the model
---@return taper.Outputs
function files.outputs(options, command)
  local prefix = command and "--" or ""
  local names = { "^checkpoint%.safetensors$", unpack(command and Outputs.MODEL or {}) }
  local function has_run() return fs.kind(checkpoint.path(options.out)) ~= nil end
  return Outputs.new({
    { option = prefix .. "log", path = options.log, is_earlier = Journal.is_log },
    { option = prefix .. "tensorboard", path = options.tensorboard, names = { "tfevents" }, is_earlier = fs.kind },
    { option = prefix .. "out", path = options.out, names = names, is_earlier = has_run },
  })
end

---Refuses fit's options if the run would write over a file that it reads.
---@param settings table
function files.spare_inputs(settings)
  local outputs = files.outputs({ log = settings.log, out = settings.out })
  outputs:spare("data", settings.data.files)
  outputs:spare("validation", settings.validation and settings.validation.files)
  if tostring(settings.precision):find("%.lua$") then outputs:spare("precision", settings.precision) end
  if settings.resume then files.outputs({ log = settings.log }):spare("resume", checkpoint.path(settings.resume)) end
end

---Refuses a folder that holds the checkpoint of another run.
---@param settings {out?: string, resume?: string}
function files.spare_checkpoint(settings)
  local present = settings.out and fs.stat(checkpoint.path(settings.out))
  local resumed = settings.resume and fs.stat(checkpoint.path(settings.resume))
  if present and not (resumed and resumed.id == present.id) then
    core.raise("%s holds a checkpoint already; resume it, remove it, or choose another folder", settings.out)
  end
end

---Calls `fn(...)` while no other process may use the run's folder or its log. The first rank holds them for all.
---@param options {log?: string, out?: string}
---@param fn function
---@param ... any
---@return any ...
function files.holding(options, fn, ...)
  local function hold_log(...)
    local folder = options.log:match("^(.+)/")
    if folder then fs.mkdir(folder) end
    if not fs.kind(options.log) then fs.open(options.log, "ab"):close() end
    return fs.holding(options.log, fn, ...)
  end
  if dist.rank() > 0 then return fn(...) end
  local inner = options.log and hold_log or fn
  if not options.out then return inner(...) end
  fs.mkdir(options.out)
  return fs.holding(options.out, inner, ...)
end

return files
