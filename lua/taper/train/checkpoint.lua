-- All the state of a run in one safetensors file, so that one rename replaces it and loading runs no code.
--
-- Tensors are named "model.", "optimizer.", "precision." or "random." and then as in that part's state dict. The
-- metadata key "checkpoint" holds JSON: the version, the step, the data's position, and the caller's own notes.
local core = require "taper.internal.core"
local dist = require "taper.dist"
local elements = require "taper.io.elements"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local save = require("taper.io").save
local shards = require "taper.io.shards"
local tp = require "taper.tensor"

local raise = core.raise

local checkpoint = {}

local VERSION = 1
local PARTS = { "model", "optimizer", "precision" } -- in this order: loading weights resets their 8-bit scales

---@class taper.train.Header
---@field version integer
---@field step integer
---@field skipped integer
---@field precision string
---@field data table
---@field notes? table

---@param folder string
---@return string
function checkpoint.path(folder) return folder .. "/checkpoint.safetensors" end

local function streams(device) return { cpu = tp.random_state("cpu"), device = tp.random_state(device) } end

---Replaces the folder's checkpoint. Every rank must call it; the first writes.
---@param folder string
---@param parts table the model, optimizer, precision and data, and their device
---@param header {step: integer, skipped: integer, notes: table?}
function checkpoint.save(folder, parts, header)
  local tensors, own = {}, streams(parts.device)
  tensors["random.cpu"] = dist.all_gather(own.cpu)
  tensors["random.device"] = dist.all_gather(own.device)
  if dist.rank() > 0 then return end
  for _, part in ipairs(PARTS) do
    for name, x in pairs(parts[part]:state_dict()) do
      tensors[part .. "." .. name] = x
    end
  end
  local whole = { version = VERSION, step = header.step, skipped = header.skipped, notes = header.notes }
  whole.precision, whole.data = parts.precision.name, parts.data:state_dict()
  save(checkpoint.path(folder), tensors, { metadata = { checkpoint = json.encode(whole) } })
end

---Calls `take(names, read)` for each tensor, where `read(device)` loads it, and gives the header.
local function scan(folder, take)
  local path = checkpoint.path(folder)
  if not fs.kind(path) then raise("there is no checkpoint to resume in %s", folder) end
  local text = (shards.each(path, take) or {}).checkpoint
  local header = text and json.decode(text, { name = path })
  if type(header) ~= "table" or type(header.version) ~= "number" then raise("%s: it is not a checkpoint", path) end
  if header.version > VERSION then
    raise("%s: it has format version %d, and this Taper reads up to %d; use a newer one", path, header.version, VERSION)
  end
  if not (elements.is_count(header.step) and elements.is_count(header.skipped)) or type(header.data) ~= "table" then
    raise("%s: its header is damaged", path)
  end
  return header
end

---What a folder's checkpoint says about itself, without its tensors.
---@param folder string
---@return taper.train.Header
function checkpoint.header(folder)
  return scan(folder, function() end)
end

local function restore_streams(saved, device)
  local rank, ranks = dist.rank(), dist.size()
  for name, stream in pairs(streams(device)) do
    local rows = saved[name] or raise("the random state is missing")
    if #rows ~= ranks then core.warn("the checkpoint is of %d ranks, not %d; random streams differ", #rows, ranks) end
    if rank < #rows and (name == "device" or device ~= "cpu") then stream:copy_(rows[rank + 1]) end
  end
end

---Loads a folder's checkpoint into the parts of a run.
---@param folder string
---@param parts table as for checkpoint.save
---@param allow_changes boolean go on even if the data is not what it was
---@return taper.train.Header
function checkpoint.restore(folder, parts, allow_changes)
  local dicts = { model = {}, optimizer = {}, precision = {}, random = {} }
  local header = scan(folder, function(names, read)
    local x = read("cpu")
    for _, name in ipairs(names) do
      local part, rest = name:match("^(%a+)%.(.+)$")
      if dicts[part] then dicts[part][rest] = x end
    end
  end)
  file.blame(checkpoint.path(folder), function()
    if header.precision ~= parts.precision.name then
      raise("it was trained in %s, not %s", header.precision, parts.precision.name)
    end
    parts.data:load_state_dict(header.data, allow_changes and { allow_changes = true } or nil)
    for _, part in ipairs(PARTS) do
      parts[part]:load_state_dict(dicts[part])
    end
    restore_streams(dicts.random, parts.device)
  end)
  return header
end

return checkpoint
