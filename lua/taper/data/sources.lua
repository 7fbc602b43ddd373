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
local RECORDS = { parquet = true, jsonl = true, ndjson = true }

---The split that a word in a file's name gives, or else one in the nearest folder's.
local function split_of(relative)
  local folder, name = file.split(relative)
  for word in name:lower():gmatch("%a+") do
    if SPLITS[word] then return SPLITS[word] end
  end
  return folder ~= "" and split_of(folder:sub(1, -2)) or nil
end

-- Subsets often hold the same text twice, as raw and cleaned, or whole and sampled.
local function refuse_subsets(path)
  local card = fs.kind(path .. "/README.md") == "file" and fs.read(path .. "/README.md", 2 ^ 22) or ""
  local names = {}
  for name in (card:match("^\239?\187?\191?%-%-%-(.-)\n%-%-%-") or ""):gmatch("config_name:%s*['\"]?([^%s'\"]+)") do
    if not names[name] then names[#names + 1], names[name] = name, true end
  end
  if #names < 2 then return end
  file.refuse(path, "the dataset has %d subsets, so name the folder of one, or its files by a glob: %s", #names,
    table.concat(names, ", "))
end

---The data among a folder's files if they are a dataset: the tables if there is Parquet; else all but the README and
---its like, if those are all JSON Lines, or all named for a split.
local function dataset_files(path, files, skip)
  local data, tables, others, has_parquet, has_train, all_named = {}, {}, {}, false, false, true
  for _, each in ipairs(files) do
    local extension, split = sources.extension(each), split_of(each:sub(skip + 1))
    if RECORDS[extension] or not sources.is_about(each) then
      data[#data + 1] = each
      table.insert(RECORDS[extension] and tables or others, each)
      has_parquet, has_train = has_parquet or extension == "parquet", has_train or split == "train"
      all_named = all_named and split ~= nil
    end
  end
  if has_parquet and others[1] then
    core.warn("left out %d of the files in %s, which are not tables, such as %s", #others, path, others[1])
  end
  return (has_parquet or tables[1] and not others[1]) and tables or all_named and has_train and data or nil
end

---@class taper.Source
---@field path string as it was given
---@field is_file boolean it names one file
---@field files string[] all that it stands for
---@field data string[] those without what describes a dataset
---@field train string[] the training split, or else the split that there is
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
  local data = not is_file and dataset_files(path, files, skip)
  if not data then return source end
  refuse_subsets(path)
  local splits = { train = {}, validation = {}, test = {} }
  for _, each in ipairs(data) do
    table.insert(splits[split_of(each:sub(skip + 1)) or "train"], each)
  end
  source.data, source.train = data, splits.validation[1] and splits.validation or splits.test
  if splits.train[1] then source.train, source.validation = splits.train, splits.validation end
  return source
end

return sources
