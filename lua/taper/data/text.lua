-- Documents from text files, JSON Lines and folders of them.
local arguments = require "taper.arguments"
local core = require "taper.core"
local encoding = require "taper.data.encoding"
local fs = require "taper.fs"
local gzip = require "taper.data.gzip"
local json = require "taper.json"

local raise = core.raise

local text = {}

local function has_text(record, field) return type(record) == "table" and type(record[field]) == "string" end

local function text_of(record, field, place, ...)
  if has_text(record, field) then return encoding.unify_lines(record[field]) end
  local keys = type(record) == "table" and not json.is_array(record) and arguments.sorted_keys(record) or {}
  local hint = #keys > 0 and ("; set the field to one of %s"):format(table.concat(keys, ", ")) or ""
  raise("%s: the record has no string in the field %q%s", place:format(...), field, hint)
end

local function add_lines(documents, content, path, field)
  local number = 0
  for line in content:gmatch("([^\n]*)\n?") do
    number = number + 1
    if line:find("%S") then
      local record, why = json.parse(line)
      if why then raise("%s:%d: invalid JSON (JSON Lines has one record a line): %s", path, number, why) end
      documents[#documents + 1] = text_of(record, field, "%s:%d", path, number)
    end
  end
end

-- JSON is known by its content too, since such files are called .json, .txt or nothing at all. Other JSON in a folder,
-- such as that of a source tree, is text like any other.
local function add_file(documents, content, path, field, named)
  local extension = path:lower():gsub("%.gz$", ""):match("%.(%w+)$")
  local must = extension == "jsonl" or extension == "ndjson" or extension == "json" and named
  if must or content:find("^%s*[%[{]") then
    local whole = json.parse(content)
    local records = json.is_array(whole) and whole or { whole }
    if whole ~= nil and (must or has_text(records[1], field)) then
      for i, record in ipairs(records) do
        documents[#documents + 1] = text_of(record, field, "%s: record %d", path, i)
      end
      return
    elseif must or has_text(json.parse(content:match("%S[^\n]*")), field) then
      return add_lines(documents, content, path, field)
    end
  end
  documents[#documents + 1] = content
end

---@class taper.TextOptions
---@field field? string the field of JSON records that holds the text; "text" by default
---@field encoding? string for files that are not UTF-8 and have no byte order mark, such as "latin1" or "shift_jis"

---The documents at a path, as UTF-8 with "\n" line ends: one for each text file or JSON record. Files may be gzipped.
---A folder is read in sorted order, without hidden files; its binary files are left out with a warning.
---@param path string
---@param options? taper.TextOptions
---@return string[]
function text.documents(path, options)
  local settings = arguments.options("documents", options, { field = "text", encoding = arguments.OPTIONAL })
  local documents, skipped, named = {}, {}, fs.kind(path) ~= "folder"
  for _, file in ipairs(named and { path } or fs.files(path)) do
    local content, why = encoding.decode(gzip.read(file), file, settings.encoding)
    if content then
      add_file(documents, content, file, settings.field, named)
    else
      skipped[#skipped + 1] = ("%s: %s"):format(file, why)
    end
  end
  if #skipped > 0 and #documents == 0 then raise("%s", skipped[1]) end
  if #skipped > 0 then core.warn("left out %d of the files in %s, such as %s", #skipped, path, skipped[1]) end
  return documents
end

return text
