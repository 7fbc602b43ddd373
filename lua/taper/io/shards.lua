-- Tensors in one safetensors file or in several. NAME.safetensors stands for either, and the one file goes first.
local arguments = require "taper.internal.arguments"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local json_file = require "taper.io.json_file"
local safetensors = require "taper.io.safetensors"

local shards = {}

local INDEX = ".index.json"

---The shard of each tensor, and the set of shards.
local function read_index(path)
  local map, set = json_file.read(path).weight_map, {}
  if type(map) ~= "table" then file.refuse(path, "it has no weight_map, so it is not an index of shards") end
  for name, shard in pairs(map) do
    if type(shard) ~= "string" or not shard:find("^[^/%z]+%.safetensors$") then
      file.refuse(path, 'the shard of "%s" must be a .safetensors file in the same folder, not %s', name, shard)
    end
    set[shard] = true
  end
  return map, set
end

---The names of the files that an index refers to.
---@param path string
---@return string[]
function shards.list(path) return arguments.sorted_keys((select(2, read_index(path)))) end

---Like safetensors.each, for one file, an index, or the name that an index stands for.
---@param path string
---@param visit fun(stored: taper.StoredTensor)
---@return table<string, string> metadata
function shards.each(path, visit)
  if not fs.kind(path) and fs.kind(path .. INDEX) then path = path .. INDEX end
  if not path:find("%.json$") then return safetensors.each(path, visit) end
  local map, set = read_index(path)
  local metadata, holder = {}, {}
  for _, shard in ipairs(arguments.sorted_keys(set)) do
    local own = safetensors.each(file.split(path) .. shard, function(stored)
      for _, name in ipairs(stored.names) do
        if holder[name] then file.refuse(path, 'tensor "%s" is in both %s and %s', name, holder[name], shard) end
        holder[name] = shard
      end
      visit(stored)
    end)
    for key, value in pairs(own) do
      metadata[key] = value
    end
  end
  for _, name in ipairs(arguments.sorted_keys(map)) do
    if not holder[name] then file.refuse(path, 'tensor "%s" is missing from %s', name, map[name]) end
  end
  return metadata
end

---Tables of tensors of at most `limit` bytes each, unless one tensor is larger. Tied tensors stay together.
local function divide(tensors, limit)
  local names, tied = safetensors.untie(tensors)
  local parts, part_of, filled, total = { {} }, {}, 0, 0
  for _, name in ipairs(names) do
    local bytes = tensors[name]:numel() * tensors[name]:element_size()
    if filled > 0 and filled + bytes > limit then
      parts[#parts + 1], filled = {}, 0
    end
    parts[#parts][name], part_of[name], filled, total = tensors[name], #parts, filled + bytes, total + bytes
  end
  for alias, name in pairs(tied) do
    parts[part_of[name]][alias] = tensors[alias]
  end
  return parts, total
end

---The shards that an earlier save to `path` left. Other files that the index names are not ours to remove.
local function earlier_shards(path)
  local ok, _, set = pcall(read_index, path .. INDEX)
  local prefix, own = select(2, file.split(path)):gsub("%.safetensors$", "") .. "-", {}
  for shard in pairs(ok and set or {}) do
    own[shard] = shard:sub(1, #prefix) == prefix or nil
  end
  return own
end

local function remove(folder, set)
  for shard in pairs(set) do
    os.remove(folder .. shard)
  end
end

---Processes that write the shards together, each its own tensors: see dist/team.lua.
---@class taper.Team
---@field leads fun(): boolean
---@field sum fun(count: integer): integer, integer
---@field each fun(write: function)

---@type taper.Team
local ALONE = {
  leads = function() return true end,
  sum = function(count) return 0, count end,
  each = function(write) write() end,
}

---Makes the index from the shards themselves, which shows that this process can see them all.
local function write_index(path, files, total)
  local map = {}
  for _, shard in ipairs(files) do
    safetensors.each(file.split(path) .. shard, function(stored) map[stored.names[1]] = shard end)
  end
  json.save(path .. INDEX, { metadata = { total_size = total }, weight_map = map })
end

---Replaces what `path` stood for in one step: new shards never take the old ones' names, and the index comes last.
---@param path string
---@param tensors table<string, taper.Tensor>
---@param metadata table<string, string>
---@param limit number bytes of data in a shard
---@param team? taper.Team
function shards.write(path, tensors, metadata, limit, team)
  local parts, bytes = divide(tensors, limit)
  local folder, name = file.split(path)
  local earlier, files, written = earlier_shards(path), {}, {}
  if #parts == 1 and not team then
    safetensors.write(path, tensors, metadata)
    os.remove(path .. INDEX)
    return remove(folder, earlier)
  end
  team = team or ALONE
  local before, count = team.sum(#parts)
  local _, total = team.sum(bytes)
  for i = 1, count do
    local stem = ("%s-%05d-of-%05d"):format(name:gsub("%.safetensors$", ""), i, count)
    files[i] = stem .. (earlier[stem .. ".safetensors"] and "-b" or "") .. ".safetensors"
  end
  local ok, why = pcall(function()
    team.each(function()
      for i, part in ipairs(parts) do
        safetensors.write(folder .. files[before + i], part, metadata)
        written[files[before + i]] = true
      end
    end)
    team.each(function() return team.leads() and write_index(path, files, total) end)
  end)
  remove(folder, ok and earlier or written)
  if not ok then error(why, 0) end
  os.remove(path)
end

return shards
