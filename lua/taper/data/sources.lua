-- Which files a data path stands for: folders, globs, weighted mixtures, and the splits of a published dataset.
local ffi = require "ffi"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local fs = require "taper.io.fs"

ffi.cdef "int fnmatch(const char *pattern, const char *name, int flags);"
local FNM_PERIOD = 4

local sources = {}

-- ---- Mixtures ----

---The paths and weights in "PATH=WEIGHT,PATH=WEIGHT", or nil for anything else, and for a path that exists.
---@param path string
---@return string[]?, number[]?
function sources.mixture(path)
  if fs.kind(path) then return nil end
  local paths, weights = {}, {}
  local rest = (path .. ","):gsub("(..-)=([%d.eE+-]+),", function(each, weight)
    paths[#paths + 1], weights[#weights + 1] = each, tonumber(weight) or 0
    return ""
  end)
  if rest ~= "" or #paths < 2 then return nil end
  for i, weight in ipairs(weights) do
    if not (weight > 0 and weight < math.huge) then file.refuse(paths[i], "its weight must be a positive number") end
  end
  return paths, weights
end

---The same data as `path` names from inside `folder`, named from anywhere.
---@param path string
---@param folder string
---@return string
function sources.absolute(path, folder)
  local paths, weights = sources.mixture(path)
  if not (paths and weights) then return path:find("^/") and path or folder .. "/" .. path end
  for i, each in ipairs(paths) do
    paths[i] = ("%s=%.17g"):format(sources.absolute(each, folder), weights[i])
  end
  return table.concat(paths, ",")
end

-- ---- Globs ----

local function has_wildcard(text) return text:find("[*?[]") ~= nil end

---Adds what matches `pattern` below `folder`, which is empty or ends with a slash. A name that exists is no pattern.
local function expand(folder, pattern, found, seen)
  local name, rest = pattern:match("^([^/]*)/*(.*)")
  local function enter(path)
    if rest == "" then found[#found + 1] = path end
    if rest ~= "" and fs.kind(path .. "/") == "folder" then expand(path .. "/", rest, found, seen) end
  end
  if fs.kind(folder .. name) or name == "" then return enter(folder .. name) end
  if name == "**" and rest ~= "" then
    local id = assert(fs.stat(folder .. ".")).id .. rest
    if seen[id] then return end -- links may form a loop
    seen[id] = true
    expand(folder, rest, found, seen)
    name, rest = "*", pattern
  end
  for _, entry in ipairs(has_wildcard(name) and fs.list(folder .. ".") or {}) do
    if ffi.C.fnmatch(name, entry, FNM_PERIOD) == 0 then enter(folder .. entry) end
  end
end

---The files at a path or a glob, each once, and the length of the start that they share with it.
local function files_at(path)
  if fs.kind(path) then return fs.files(path), #path:gsub("/$", "") + 1 end
  local matches, files, seen = {}, {}, {}
  expand("", path, matches, {})
  if #matches == 0 then file.refuse(path, "no file matches it") end
  table.sort(matches)
  for _, match in ipairs(matches) do
    for _, each in ipairs(fs.files(match)) do
      if not seen[each] then files[#files + 1], seen[each] = each, true end
    end
  end
  return files, #file.split(path:match("^[^*?[]*"))
end

-- ---- Datasets ----

local ABOUT = { "^readme", "^licen[cs]e", "^copying", "^citation", "^changelog", "^dataset_.*json$", "^state%.json$" }

---Whether a file describes a published dataset, and is not part of it.
---@param path string
---@return boolean
function sources.is_about(path)
  local name = select(2, file.split(path)):lower()
  for _, pattern in ipairs(ABOUT) do
    if name:find(pattern) then return true end
  end
  return false
end

---A file's extension in lower case, under that of its compression.
---@param path string
---@return string?
function sources.extension(path) return path:lower():gsub("%.gz$", ""):gsub("%.zstd?$", ""):match("%.(%w+)$") end

local SPLITS = {
  train = "train", training = "train", test = "test", testing = "test",
  val = "validation", valid = "validation", validation = "validation", dev = "validation",
}
local TABLES = { parquet = true, jsonl = true, ndjson = true }

---The split that a word in a file's name gives, or else one in the nearest folder's.
local function split_of(relative)
  local folder, name = file.split(relative)
  for word in name:lower():gmatch("%a+") do
    if SPLITS[word] then return SPLITS[word] end
  end
  return folder ~= "" and split_of(folder:sub(1, -2)) or nil
end

---The YAML at the top of a dataset's README, if a folder has one.
local function card_of(path)
  local readme = fs.kind(path .. "/README.md") == "file" and fs.read(path .. "/README.md", 2 ^ 22) or ""
  return readme:match("^\239?\187?\191?%-%-%-(.-)\n%-%-%-")
end

-- Subsets often hold the same text twice, as raw and cleaned, or whole and sampled.
local function refuse_subsets(path)
  local names, seen = {}, {}
  for name in (card_of(path) or ""):gmatch("config_name:%s*['\"]?([^%s'\"]+)") do
    if not seen[name] then names[#names + 1], seen[name] = name, true end
  end
  if #names < 2 then return end
  file.refuse(path, "the dataset has %d subsets, so name the folder of one, or its files by a glob: %s", #names,
    table.concat(names, ", "))
end

---The data among some files if they are a dataset, and not just a folder of text. Beside a README and its like, a
---dataset holds only tables, or tables and a card, or mostly Parquet, or only files that are named for a split.
local function dataset_files(path, files, split)
  local tables, others, parquets, all_named, has_train = {}, {}, 0, true, false
  for _, each in ipairs(files) do
    local extension = sources.extension(each)
    if TABLES[extension] or not sources.is_about(each) then
      table.insert(TABLES[extension] and tables or others, each)
      parquets = parquets + (extension == "parquet" and 1 or 0)
      all_named, has_train = all_named and split(each), has_train or split(each) == "train"
    end
  end
  if not tables[1] then return all_named and has_train and others or nil end
  if #others > parquets and not card_of(path) then return nil end
  if others[1] then core.warn("left out %d files in %s that are not tables, such as %s", #others, path, others[1]) end
  return tables
end

---@class taper.Source
---@field path string as it was given
---@field is_file boolean it names one file
---@field files string[] all that it stands for
---@field data string[] those without what describes a dataset
---@field train string[] the training split, or all the data if no file is named for that
---@field validation string[]

---The files at a path: itself, or those below a folder or a glob that `exclude` does not pick.
---@param path string
---@param exclude? fun(path: string): boolean
---@return taper.Source
function sources.find(path, exclude)
  local kind = fs.kind(path)
  local is_file = kind ~= "folder" and (kind ~= nil or not has_wildcard(path))
  local files, found, skip = { is_file and path or nil }, {}, 0
  if not is_file then found, skip = files_at(path) end
  for _, each in ipairs(found) do
    if not (exclude and exclude(each)) then files[#files + 1] = each end
  end
  local source = { path = path, is_file = is_file, files = files, data = files, train = files, validation = {} }
  local function split(each) return split_of(each:sub(skip + 1)) end
  local data = not is_file and dataset_files(path, files, split)
  if not data then return source end
  refuse_subsets(path)
  local splits, has_train = { train = {}, validation = {}, test = {} }, false
  for _, each in ipairs(data) do
    table.insert(splits[split(each) or "train"], each)
    has_train = has_train or split(each) == "train"
  end
  source.data, source.train = data, data
  if has_train then source.train, source.validation = splits.train, splits.validation end
  return source
end

return sources
