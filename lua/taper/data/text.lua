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

-- Text that was cut by UTF-16 units, as JavaScript and Java cut it, ends in half a character.
local function without_halves(source)
  -- A byte that JSON forbids stands for "\u" in the escapes that must stay: backslashes and whole pairs.
  source = source:gsub("\\\\", "\001005c"):gsub("\\u([dD][89abAB]%x%x)\\u([dD][c-fC-F]%x%x)", "\1%1\1%2")
  return (source:gsub("\\u[dD][89a-fA-F]%x%x", "\\ufffd"):gsub("\1", "\\u"))
end

local NOT_FINITE = { NaN = "null", Infinity = "null", ["-Infinity"] = "null" }

-- Python writes these words for numbers. With quotes and backslashes spelled as codes, every quote bounds a string.
local function without_infinities(source)
  source = source:gsub("\\(.)", { ['"'] = "\\u0022", ["\\"] = "\\u005c" })
  local function mend(bare, quoted) return bare:gsub("%-?%a+", NOT_FINITE) .. quoted end
  return (source:gsub('([^"]*)("?[^"]*"?)', mend))
end

-- What scraped records often hold, and jansson refuses.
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

local function add_records(documents, path, field, ...)
  local before, lacking, first_place, first = #documents, 0, nil, nil
  for place, record in ... do
    if has_text(record, field) then
      documents[#documents + 1] = encoding.unify_lines(record[field])
    else
      lacking, first_place, first = lacking + 1, first_place or place, first or record
    end
  end
  if lacking == 0 then return end
  if #documents > before then
    return core.warn("%s: left out %d records with no string in the field %q, such as number %d", path, lacking, field,
      first_place)
  end
  local keys = type(first) == "table" and not json.is_array(first) and arguments.sorted_keys(first) or {}
  local hint = #keys > 0 and ("; set the field to one of %s"):format(file.printable(table.concat(keys, ", "))) or ""
  raise("%s: no record has a string in the field %q%s", path, field, hint)
end

-- JSON is known by its content too, since such files are called .json, .txt or nothing at all. Other JSON in a folder,
-- such as that of a source tree, is text like any other.
local function add_file(documents, content, path, field, named)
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
  for _, each in ipairs(named and { path } or fs.files(path)) do
    local content, why = encoding.decode(gzip.read(each), each, settings.encoding)
    if content then
      add_file(documents, content, each, settings.field, named)
    else
      skipped[#skipped + 1] = ("%s: %s"):format(each, why)
    end
  end
  if #skipped > 0 and #documents == 0 then raise("%s", skipped[1]) end
  if #skipped > 0 then core.warn("left out %d of the files in %s, such as %s", #skipped, path, skipped[1]) end
  return documents
end

return text
