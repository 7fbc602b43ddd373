-- Documents from text files, JSON Lines and folders of them.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local encoding = require "taper.data.encoding"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local gzip = require "taper.data.gzip"
local json = require "taper.io.json"

local raise = core.raise

local text = {}

local function has_text(record, field) return type(record) == "table" and type(record[field]) == "string" end

-- Replaces escapes of half a surrogate pair by U+FFFD. JavaScript and Java leave them when they cut text.
local function without_halves(source)
  -- A byte that JSON forbids stands for "\u" in the escapes that must stay: backslashes and whole pairs.
  source = source:gsub("\\\\", "\001005c"):gsub("\\u([dD][89abAB]%x%x)\\u([dD][c-fC-F]%x%x)", "\1%1\1%2")
  return (source:gsub("\\u[dD][89a-fA-F]%x%x", "\\ufffd"):gsub("\1", "\\u"))
end

local NOT_FINITE = { NaN = "null", Infinity = "null", ["-Infinity"] = "null" }

-- Replaces Python's NaN and Infinity by null, outside strings. Escaped quotes and backslashes are first spelled as
-- codes, so that every quote that is left starts or ends a string.
local function without_infinities(source)
  source = source:gsub("\\(.)", { ['"'] = "\\u0022", ["\\"] = "\\u005c" })
  local function mend(bare, quoted) return bare:gsub("%-?%a+", NOT_FINITE) .. quoted end
  return (source:gsub('([^"]*)("?[^"]*"?)', mend))
end

-- Parses JSON, and accepts two faults that scraped records often have and jansson refuses.
local function parse(source)
  local value, why, line = json.parse(source)
  local mendable = why and (why:find("^invalid Unicode") or why:find("^invalid token near '[NI-]"))
  if not mendable then return value, why, line end
  return json.parse(without_infinities(without_halves(source)))
end

local function each_line(content, path)
  local lines, number = content:gmatch("([^\n]*)\n?"), 0
  return function()
    for line in lines do
      number = number + 1
      if line:find("%S") then
        local record, why = parse(line)
        if why then raise("%s:%d: invalid JSON (JSON Lines has one record a line): %s", path, number, why) end
        return number, record
      end
    end
  end
end

---What a record has in place of a string in `field`, and which other fields it has.
local function advice(record, field)
  if type(record) ~= "table" or json.is_array(record) then return "" end
  local others, value = {}, record[field]
  for _, key in ipairs(arguments.sorted_keys(record)) do
    if key ~= field then others[#others + 1] = key end
  end
  local kind = value == json.null and "null" or json.is_array(value) and "a list"
    or type(value) == "table" and "an object" or "a " .. type(value)
  local found = value ~= nil and (", which holds %s"):format(kind) or ""
  if not others[1] then return found .. '; save the data as one record a line, such as {"text": "..."}' end
  return ("%s; set the field to one of %s"):format(found, file.printable(table.concat(others, ", ")))
end

local function add_records(documents, path, field, ...)
  local before, lacking, first_place, first = #documents, 0, nil, nil
  for place, record in ... do
    if has_text(record, field) then
      documents[#documents + 1] = encoding.unify_lines(record[field])
    else
      lacking, first_place, first = lacking + 1, first_place or place, first or record
    end
  end
  if lacking == 0 then return true end
  if #documents > before then
    core.warn("%s: left out %d records with no string in the field %q, such as number %d", path, lacking, field,
      first_place)
    return true
  end
  raise("%s: no record has a string in the field %q%s", path, field, advice(first, field))
end

-- Adds a file's documents, and says whether they were records. Records are recognised by their content too, since
-- such files have any name. Other JSON in a folder, such as that of a source tree, is text like any other.
local function add_file(documents, content, path, field, named)
  if content:find("^version https://git%-lfs") then
    file.refuse(path, "it is a Git LFS pointer, not the data; run git lfs pull")
  end
  local extension = path:lower():gsub("%.gz$", ""):match("%.(%w+)$")
  local must = extension == "jsonl" or extension == "ndjson" or extension == "json" and named
  if must or content:find("^%s*[%[{]") then
    local whole, why, line = parse(content)
    local records = json.is_array(whole) and whole or { whole }
    if not why and (must or has_text(records[1], field)) then
      return add_records(documents, path, field, ipairs(records))
    elseif must and content:find("^%s*%[") then
      raise("%s:%d: invalid JSON: %s", path, line, why)
    elseif must or has_text(parse(content:match("%S[^\n]*")), field) then
      return add_records(documents, path, field, each_line(content, path))
    end
  end
  documents[#documents + 1] = content
  return false
end

---@class taper.TextOptions
---@field field? string the field of JSON records that holds the text; "text" by default
---@field encoding? string for files that are not UTF-8 and have no byte order mark, such as "latin1" or "shift_jis"
---@field exclude? fun(path: string): boolean leaves files of a folder out

text.DEFAULTS = { field = "text", encoding = arguments.optional("string"), exclude = arguments.optional("function") }

---The files to read at a path: itself, or those below a folder that `exclude` does not pick.
---@param path string
---@param exclude? fun(path: string): boolean
---@return string[]
function text.files(path, exclude)
  if fs.kind(path) ~= "folder" then return { path } end
  local files = {}
  for _, each in ipairs(fs.files(path)) do
    if not (exclude and exclude(each)) then files[#files + 1] = each end
  end
  return files
end

-- The files that describe a published dataset, and are not part of it.
local ABOUT = { "^readme", "^licen[cs]e", "^copying", "^citation", "^changelog", "^dataset_.*json$", "^state%.json$" }

local function is_about(path)
  local name = select(2, file.split(path)):lower()
  for _, pattern in ipairs(ABOUT) do
    if name:find(pattern) then return true end
  end
  return false
end

---The documents in the files that text.files found at `path`.
---@param path string
---@param files string[]
---@param settings taper.TextOptions
---@return string[]
function text.read(path, files, settings)
  local documents, skipped, named = {}, {}, fs.kind(path) ~= "folder"
  local has_data, has_records, table_fault = false, false, nil
  for _, each in ipairs(files) do
    local content, why = encoding.decode(gzip.read(each), each, settings.encoding)
    if content then
      has_records = add_file(documents, content, each, settings.field, named) or has_records
      has_data = has_data or content ~= "" and not is_about(each)
    else
      skipped[#skipped + 1] = ("%s: %s"):format(each, why)
      local is_data = each:find("%.parquet$") or each:find("%.arrow$") or each:find("%.jsonl?%.%w+$")
      table_fault = table_fault or is_data and skipped[#skipped]
    end
  end
  if table_fault or #skipped > 0 and not has_data then raise("%s", table_fault or skipped[1]) end
  if #skipped > 0 then core.warn("left out %d of the files in %s, such as %s", #skipped, path, skipped[1]) end
  if settings.field ~= "text" and not has_records then
    raise("%s holds no JSON records with a string in the field %q", path, settings.field)
  end
  return documents
end

---The documents at a path, as UTF-8 with "\n" line ends: one for each text file or JSON record. Files may be gzipped.
---A folder is read in sorted order, without hidden files; its binary files are left out with a warning,
---unless they are the data itself.
---@param path string
---@param options? taper.TextOptions
---@return string[]
function text.documents(path, options)
  local settings = arguments.options("documents", options, text.DEFAULTS)
  return text.read(path, text.files(path, settings.exclude), settings)
end

return text
