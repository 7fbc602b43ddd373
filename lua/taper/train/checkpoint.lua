-- All the state of a run in one safetensors file, so that one rename replaces it and loading runs no code.
--
-- Tensors are named "model.", "optimizer.", "precision." or "random." and then as in that part's state dict. The
-- metadata key "checkpoint" holds JSON: the version, the step, the data's position, the text of the run's Lua files,
-- and the caller's own notes. Version 2, which only a sharded run writes, adds a list of files with the tensors that
-- each rank owned: see shares.lua.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local dist = require "taper.dist"
local elements = require "taper.io.elements"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local ranks_of = require("taper.internal.shares").ranks
local save = require("taper.io").save
local shards = require "taper.io.shards"
local shares = require "taper.train.shares"
local sources = require "taper.train.sources"
local tp = require "taper.tensor"

local raise = core.raise

local checkpoint = {}

local WHOLE, VERSION = 1, 2
local PARTS = { "model", "optimizer", "precision" } -- in this order: loading weights resets their 8-bit scales

---@class taper.train.Header
---@field version integer
---@field step integer
---@field skipped integer
---@field precision string
---@field phase? integer which of the precisions in that word was in use, from the second on
---@field sources? table<string, string> by role
---@field data table
---@field shares? string[] in version 2
---@field notes? table

---@param folder string
---@return string
function checkpoint.path(folder) return folder .. "/checkpoint.safetensors" end

local function streams(device) return { cpu = tp.random_state("cpu"), device = tp.random_state(device) } end

---Replaces the folder's checkpoint. Every rank must call it; the first writes, unless the model is sharded.
---@param folder string
---@param parts table the model, optimizer, precision and data, and their device
---@param header table the fields of a header, but for the version and the data
function checkpoint.save(folder, parts, header)
  local tensors, own = {}, streams(parts.device)
  tensors["random.cpu"] = dist.all_gather(own.cpu)
  tensors["random.device"] = dist.all_gather(own.device)
  local sharded = ranks_of(parts.model:parameters())
  if dist.rank() > 0 and not sharded then return end
  for _, part in ipairs(PARTS) do
    for name, x in pairs(parts[part]:state_dict()) do
      tensors[part .. "." .. name] = x
    end
  end
  local whole = arguments.merged(header, { version = sharded and VERSION or WHOLE, data = parts.data:state_dict() })
  whole.precision = header.precision or parts.precision.name
  if sharded then whole.shares, tensors = shares.write(folder, parts, tensors, header.step) end
  if dist.rank() > 0 then return end
  save(checkpoint.path(folder), tensors, { metadata = { checkpoint = json.encode(whole) } })
  shares.remove_others(folder, whole.shares)
end

---Calls `visit` for each tensor of the checkpoint's own file, and gives the header.
local function scan(folder, visit)
  local path = checkpoint.path(folder)
  if not fs.kind(path) then raise("there is no checkpoint to resume in %s", folder) end
  local text = (shards.each(path, visit) or {}).checkpoint
  local header = text and json.decode(text, { name = path })
  if type(header) ~= "table" or type(header.version) ~= "number" then raise("%s: it is not a checkpoint", path) end
  if header.version > VERSION then
    raise("%s: it has format version %d, and this Taper reads up to %d; use a newer one", path, header.version, VERSION)
  end
  local counted = elements.is_count(header.step) and elements.is_count(header.skipped)
  local listed = header.version <= WHOLE and header.shares == nil or shares.is_list(header.shares)
  if not (counted and listed) or type(header.data) ~= "table" then raise("%s: its header is damaged", path) end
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
    if #rows ~= ranks and rank == 0 then
      core.warn("the checkpoint is of %d ranks, not %d; random streams differ", #rows, ranks)
    end
    if rank < #rows and (name == "device" or device ~= "cpu") then stream:copy_(rows[rank + 1]) end
  end
end

---The header, and the state dict of each part that `wanted` has a key for, without the names that `filter` refuses.
local function read_parts(folder, wanted, filter)
  local function visit(stored)
    local x
    for _, name in ipairs(stored.names) do
      local part, rest = name:match("^(%a+)%.(.+)$")
      if wanted[part] and filter(name) then
        x = x or stored.read("cpu")
        wanted[part][rest] = x
      end
    end
  end
  local header = scan(folder, visit)
  shares.each(folder, header, visit)
  return header, wanted
end

---Loads only the weights.
---@param folder string
---@param model taper.nn.Module
function checkpoint.restore_model(folder, model)
  tp.scope(function()
    local _, dicts = read_parts(folder, { model = {} }, shares.filter({ model = model }))
    file.blame(checkpoint.path(folder), model.load_state_dict, model, dicts.model)
  end)
end

---Loads only the parameters that a recipe's functions learned, if the folder has a checkpoint with any.
---@param folder string
---@param recipe? taper.amp.Recipe
function checkpoint.restore_learned(folder, recipe)
  if not (recipe and fs.kind(checkpoint.path(folder))) then return end
  tp.scope(function()
    local learned = {}
    scan(folder, function(stored)
      local key = stored.names[1]:match("^precision%.recipe%.(.+)$")
      if key and recipe:learns(key) then learned[key] = stored.read("cpu") end
    end)
    if next(learned) then file.blame(checkpoint.path(folder), recipe.load_state_dict, recipe, learned) end
  end)
end

---Refuses a change since the checkpoint, or if changes are allowed, reports it.
local function changed(allowed, format, ...)
  if allowed then return core.warn("since the checkpoint, " .. format, ...) end
  raise(format .. "; to go on all the same, add --allow-changes (the option allow_changes)", ...)
end

---Whether the saved state of the precision belongs to the one that is in use now.
local function compare_definitions(header, now, paths, allowed)
  local same, saved = header.precision == now.precision, type(header.sources) == "table" and header.sources or {}
  if not same then changed(allowed, "it was trained in %s, not %s", header.precision, now.precision) end
  for _, role in ipairs(arguments.sorted_keys(now.sources or {})) do
    local before, is_recipe = saved[role], role:find("^recipe")
    if type(before) == "string" and before ~= now.sources[role] and (same or not is_recipe) then
      changed(allowed, "the %s file %s has changed: %s", role:match("^%S*"), paths[role],
        sources.difference(before, now.sources[role]))
      same = same and not is_recipe
    end
  end
  return same and header.phase == now.phase
end

local function restore_data(loader, state, allowed)
  local loaded, why = pcall(loader.load_state_dict, loader, state)
  if loaded then return end
  if not allowed then error(why, 0) end
  loader:load_state_dict(state, { allow_changes = true })
  changed(true, "the data has changed")
end

---Loads a folder's checkpoint into the parts of a run. In another precision, the scales start afresh.
---@param folder string
---@param parts table as for checkpoint.save
---@param now? table the header that the run would save
---@param settings? {allow_changes?: boolean, sources?: table<string, string>}
---@return taper.train.Header
function checkpoint.restore(folder, parts, now, settings)
  now, settings = now or { precision = parts.precision.name }, settings or {}
  local header, dicts = read_parts(folder, { model = {}, optimizer = {}, precision = {}, random = {} },
    shares.filter(parts))
  file.blame(checkpoint.path(folder), function()
    local same_precision = compare_definitions(header, now, settings.sources, settings.allow_changes)
    restore_data(parts.data, header.data, settings.allow_changes)
    for _, part in ipairs(PARTS) do
      if part ~= "precision" or same_precision then parts[part]:load_state_dict(dicts[part]) end
    end
    restore_streams(dicts.random, parts.device)
  end)
  return header
end

return checkpoint
