-- The files of a run: keeping them apart from its inputs, and from other runs.
local Journal = require "taper.train.journal"
local Outputs = require "taper.io.outputs"
local checkpoint = require "taper.train.checkpoint"
local core = require "taper.internal.core"
local dist = require "taper.dist"
local fs = require "taper.io.fs"
local shares = require "taper.train.shares"

local files = {}

---The files that a run with these options writes.
---@param options {log?: string, tensorboard?: string, out?: string}
---@param more? taper.Output[] for a command, which also saves a model: its other outputs
---@return taper.Outputs
function files.outputs(options, more)
  local prefix, names = more and "--" or "", { "^checkpoint%.safetensors$", shares.NAME }
  if more then names = { "^run%.json$", names[1], names[2], unpack(Outputs.MODEL) } end
  local function has_run() return fs.kind(checkpoint.path(options.out)) ~= nil end
  return Outputs.new({
    { option = prefix .. "log", path = options.log, is_earlier = Journal.is_log },
    { option = prefix .. "tensorboard", path = options.tensorboard, names = { "tfevents" }, is_earlier = fs.kind },
    { option = prefix .. "out", path = options.out, names = names, is_earlier = has_run },
    unpack(more or {}),
  })
end

---Refuses now a path that could not be written when the work is done.
---@param path string
---@param out? string a folder that will be there by then
function files.check_writable(path, out)
  local folder = path:match("^(.*)/") or "."
  local will_exist = out and folder == out:gsub("/+$", "")
  if not will_exist and fs.kind(folder .. "/") ~= "folder" then
    core.raise("cannot write %s: there is no folder %s/", path, folder)
  end
  if fs.kind(path) == "folder" then core.raise("cannot write %s: it is a folder", path) end
end

---Refuses fit's options if the run would write over a file that it reads.
---@param settings table
function files.spare_inputs(settings)
  local outputs = files.outputs({ log = settings.log, out = settings.out })
  outputs:spare("data", settings.data.files)
  outputs:spare("validation", settings.validation and settings.validation.files)
  for role, path in pairs(settings.sources) do
    outputs:spare("the " .. role, path)
  end
  if settings.resume then files.outputs({ log = settings.log }):spare("resume", checkpoint.path(settings.resume)) end
end

---Refuses a folder that holds the checkpoint of another run.
---@param settings {out?: string, resume?: string}
function files.spare_checkpoint(settings)
  local path = settings.out and checkpoint.path(settings.out)
  if path and fs.kind(path) and not fs.same(path, settings.resume and checkpoint.path(settings.resume)) then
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
