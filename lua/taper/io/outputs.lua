-- The files that a command is going to write, so that it can keep them apart from each other and from what it reads.
-- Paths are compared by the file that they reach, so links, hard links and other spellings make no difference.
local core = require "taper.internal.core"
local file = require "taper.io.file"
local fs = require "taper.io.fs"

---@class taper.Output
---@field option string what the user calls it, such as "--log"
---@field path? string a file, or with `names` a folder; nil if the option is not given
---@field names? string[] Lua patterns for the names that the command writes in that folder
---@field is_earlier? fun(path: string): boolean whether an existing file is what an earlier run wrote there

---@class taper.Outputs
---@field private list taper.Output[]
---@field private existing table<string, {output: taper.Output, path: string}> by the file's id
local Outputs = {}
Outputs.__index = Outputs

---The names that tp.models.save writes in its folder.
Outputs.MODEL = {
  "^model.*%.safetensors", "^config%.json$", "^generation_config%.json$", "^tokenizer%.json$",
  "^tokenizer_config%.json$", "^special_tokens_map%.json$", "^chat_template%.jinja$",
}

---The same place as `path`, spelled so that what exists of it can be found: "new/../a" becomes "./a".
local function reachable(path)
  local folder, name = file.split((path:gsub("(.)/+$", "%1")))
  if fs.kind(path) or name == "" or folder == "" then return path end
  folder = reachable((folder:gsub("(.)/+$", "%1")))
  if name == "." then return folder end
  if name == ".." and not fs.kind(folder) then return file.split(folder) .. "." end
  return folder .. "/" .. name
end

---A key that is equal for two paths to one place, whether or not anything is there yet.
local function identity(path)
  path = reachable(path):gsub("(.)/+$", "%1")
  local info = fs.stat(path)
  if info then return info.id end
  local folder, name = file.split(path)
  return (name == "" and "" or identity(folder == "" and "." or folder)) .. "/" .. name
end

---Whether a name matches one of the patterns.
---@param names string[]
---@param name string
---@return boolean
function Outputs.is_named(names, name)
  for _, pattern in ipairs(names) do
    if name:find(pattern) then return true end
  end
  return false
end

local function existing_files(output)
  local path, found = reachable(output.path), {}
  if not output.names then return { path } end
  for _, name in ipairs(fs.kind(path) == "folder" and fs.list(path) or {}) do
    if Outputs.is_named(output.names, name) then found[#found + 1] = path .. "/" .. name end
  end
  return found
end

---Whether `other` writes the single file of `output` too. Folders may be shared, and so may a device such as /dev/null.
local function collides(output, other)
  if output.names or fs.kind(output.path) == "other" then return false end
  local folder, name = file.split(output.path)
  if identity(output.path) == identity(other.path) then return true end
  return other.names and Outputs.is_named(other.names, name) and identity(folder .. ".") == identity(other.path)
end

---Refuses two outputs that are one file.
---@param list taper.Output[]
---@return taper.Outputs
function Outputs.new(list)
  local self = setmetatable({ list = {}, existing = {} }, Outputs)
  for _, output in ipairs(list) do
    if output.path then
      file.path(output.option, output.path)
      for _, other in ipairs(self.list) do
        if collides(output, other) or collides(other, output) then
          local path = assert(output.names and other.path or output.path)
          file.refuse(path, "both %s and %s would write it; give each its own", other.option, output.option)
        end
      end
      self.list[#self.list + 1] = output
      for _, path in ipairs(existing_files(output)) do
        local info = fs.stat(path)
        if info and info.kind == "file" then self.existing[info.id] = { output = output, path = path } end
      end
    end
  end
  return self
end

---A function for the option `exclude` of tp.data.open. It is true of what an earlier run of the command wrote, and of
---the files that standard output and standard error go to.
---@return fun(path: string): boolean
function Outputs:own()
  local streams = { [identity("/proc/self/fd/1")] = true, [identity("/proc/self/fd/2")] = true }
  return function(path)
    local id = identity(path)
    local found = self.existing[id]
    return streams[id] or found ~= nil and found.output.is_earlier ~= nil and found.output.is_earlier(found.path)
  end
end

---Refuses to go on if an output would replace an input.
---@param option string what the user calls the input
---@param input? string|string[] a file, a folder of files, or a list of files. A name that is no path is passed over
function Outputs:spare(option, input)
  if not (input and next(self.existing)) then return end
  if type(input) == "string" then input = fs.kind(input) and fs.files(input) or {} end
  for _, path in ipairs(input) do
    local found = self.existing[identity(path)]
    if found then
      core.raise("%s would write over %s, which is read for %s; choose another path", found.output.option,
        file.printable(path, 4096), option)
    end
  end
end

return Outputs
