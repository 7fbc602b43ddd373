-- The checkpoint of a sharded run. Each rank writes what it owns to a file that is named for the step. Only then is
-- the checkpoint's own file replaced, which lists them, so a save that is cut short leaves the one before whole.
--
-- Delayed scales follow each rank's own batches. So rank 0's state of the precision goes in the checkpoint's own file,
-- and any other rank's in its share, with "own." before each name.
local dist = require "taper.dist"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local registry = require "taper.internal.shares"
local save = require("taper.io").save
local shards = require "taper.io.shards"
local team = require "taper.dist.team"

local shares = {}

---A Lua pattern for the names of the ranks' files.
shares.NAME = "^checkpoint%-%d+%-rank%-%d+%-of%-%d+%.safetensors$"

local function file_of(step, rank)
  return ("checkpoint-%d-rank-%d-of-%d.safetensors"):format(step, rank, dist.size())
end

---A function from the name of a checkpoint's tensor to the share of the parameter that it belongs to, if any.
local function share_finder(parts)
  local by_name, stepped = {}, parts.optimizer and parts.optimizer:parameters() or {}
  for _, named in ipairs(parts.model:named_parameters()) do
    by_name["model." .. named[1]] = named[2]
  end
  return function(name)
    return registry.of[by_name[name] or stepped[tonumber(name:match("^optimizer%.state%.(%d+)%."))]]
  end
end

---Writes this rank's share, waits for the others', and gives the files' names and the tensors that no rank owns.
---@param folder string
---@param parts table as for checkpoint.save
---@param tensors table<string, taper.Tensor> the state that this rank has
---@param step integer
---@return string[], table<string, taper.Tensor>
function shares.write(folder, parts, tensors, step)
  local share_of, own, common, names = share_finder(parts), {}, {}, {}
  for name, x in pairs(tensors) do
    local share = share_of(name)
    if not share then common[name] = x elseif share.mine then own[name] = x end
    if name:find("^precision%.") and not team.leads() then own["own." .. name] = x end
  end
  -- Away from its owner, a parameter has missed every step.
  common["optimizer.missed"] = dist.all_reduce(common["optimizer.missed"], { op = "min" })
  for rank = 0, dist.size() - 1 do
    names[rank + 1] = file_of(step, rank)
  end
  team.each(function() save(folder .. "/" .. names[dist.rank() + 1], own) end)
  for _, name in ipairs(team.leads() and names or {}) do
    if not fs.kind(folder .. "/" .. name) then
      file.refuse(folder, "rank 0 cannot see %s; a sharded run needs a folder that all its ranks share", name)
    end
  end
  return names, common
end

---Removes the ranks' files that are not among `names`.
---@param folder string
---@param names? string[]
function shares.remove_others(folder, names)
  local listed = {}
  for _, name in ipairs(names or {}) do
    listed[name] = true
  end
  for _, name in ipairs(fs.list(folder)) do
    if name:find(shares.NAME) and not listed[name] then fs.remove(folder .. "/" .. name) end
  end
end

---Whether a header's list of the ranks' files is one.
---@param names any
---@return boolean
function shares.is_list(names)
  for _, name in pairs(type(names) == "table" and names or {}) do
    if type(name) ~= "string" or not name:find(shares.NAME) then return false end
  end
  return type(names) == "table" and names[1] ~= nil
end

---Calls `visit` for each tensor of the ranks' files. If as many ranks saved them, this one's own state comes too.
---@param folder string
---@param header taper.train.Header
---@param visit fun(stored: taper.StoredTensor)
function shares.each(folder, header, visit)
  for _, name in ipairs(header.shares or {}) do
    if not fs.kind(folder .. "/" .. name) then file.refuse(folder, "a part of its checkpoint is missing: %s", name) end
    local mine = name == file_of(header.step, dist.rank())
    shards.each(folder .. "/" .. name, function(stored)
      for i = 1, mine and #stored.names or 0 do
        stored.names[i] = stored.names[i]:gsub("^own%.", "")
      end
      visit(stored)
    end)
  end
end

---A function that says whether this rank loads the tensor of that name.
---@param parts {model: taper.nn.Module, optimizer?: taper.optim.Optimizer}
---@return fun(name: string): boolean
function shares.filter(parts)
  local share_of = share_finder(parts)
  return function(name)
    local share = share_of(name)
    return not share or share.mine or not (share.split or name:find("^optimizer%."))
  end
end

return shares
