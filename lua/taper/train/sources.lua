-- The Lua files that define a run. A checkpoint keeps their text, only so that a resume can say what was edited.
local arguments = require "taper.internal.arguments"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local phases = require "taper.train.phases"
local utf8 = require "taper.internal.utf8"

local sources = {}

---Adds the files that the one at `path` loads by a literal name, and theirs in turn, apart from Taper's own modules.
local function add_loaded(paths, role, path)
  local code = fs.kind(path) == "file" and fs.read(path) or ""
  for call, _, name in code:gmatch("(%a+)%s*%(?%s*([\"'])([^\"'\n]+)%2") do
    local is_module = call == "require" and name:match("^[^.]*") ~= "taper"
    local loaded = is_module and package.searchpath(name, package.path)
      or (call == "dofile" or call == "loadfile") and fs.kind(name) == "file" and name
    local key = ("%s %s"):format(role, file.printable(name))
    if loaded and not paths[key] then
      paths[key] = loaded
      add_loaded(paths, role, loaded)
    end
  end
end

---The paths of a run's files by their role: those given, and the recipes that the precision names. A file that one of
---them loads has a role such as "model block.lua".
---@param given? table<string, string>
---@param precision any
---@return table<string, string>
function sources.paths(given, precision)
  local paths = {}
  for role, path in pairs(given or {}) do
    paths[role] = file.path("fit: sources", path)
  end
  for i, path in ipairs(phases.files(precision)) do
    paths[i == 1 and "recipe" or "recipe " .. i] = path
  end
  for role, path in pairs(arguments.merged(paths)) do
    add_loaded(paths, role, path)
  end
  return paths
end

---Their texts, as JSON can hold them.
---@param paths table<string, string>
---@return table<string, string>
function sources.read(paths)
  local texts = {}
  for role, path in pairs(paths) do
    texts[role] = utf8.repair(fs.read(path)):gsub("\r\n", "\n")
  end
  return texts
end

local function quoted(line)
  return line and ("`%s`"):format(file.printable(line:match("^%s*(.*)"), 100)) or "missing"
end

---The first difference between two texts that differ, in words.
---@param before string
---@param now string
---@return string
function sources.difference(before, now)
  local old_lines, new_lines = (before .. "\n"):gmatch("(.-)\n"), (now .. "\n"):gmatch("(.-)\n")
  local number, old, new = 1, old_lines(), new_lines()
  while old and old == new do
    number, old, new = number + 1, old_lines(), new_lines()
  end
  return ("line %d was %s and is now %s"):format(number, quoted(old), quoted(new))
end

return sources
