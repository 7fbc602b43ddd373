-- Whole JSON records from a file, for data that needs more than one field of each.
local encoding = require "taper.data.encoding"
local file = require "taper.io.file"
local json = require "taper.io.json"
local records = require "taper.data.records"
local stream = require "taper.data.stream"

local objects = {}

local HEAD_BYTES = 2 ^ 20

local function feed(path, text, more, visit)
  return (text:find("^%s*%[") and records.array or records.lines)(path, visit)(text, more)
end

---Calls `visit(record, its line or number)` for each object of JSON Lines or of an array, which may be compressed.
---@param path string
---@param name? string the encoding
---@param visit fun(record: table, place: integer)
function objects.each(path, name, visit)
  local text, why = encoding.decode(stream.read(path), path, name)
  if not text then file.refuse(path, "%s", why) end
  feed(path, text, false, function(record, place)
    if type(record) ~= "table" or json.is_array(record) then file.refuse(path, "record %d is not an object", place) end
    visit(record, place)
  end)
end

---The first record of a file, from its start alone; nil if it does not begin with one.
---@param path string
---@param name? string the encoding
---@return table?
function objects.first(path, name)
  local head, first = stream.reading(path, function(read) return (read(HEAD_BYTES)) end), nil
  if not (name or head:find("^[%z\187\191\239\254\255%s]*[%[{]")) then return nil end
  local more = #head == HEAD_BYTES
  local text = encoding.decode(more and head:match("^.*,%z*") or head, path, name)
  pcall(feed, path, text or "", more, function(record) first = first or record end)
  return type(first) == "table" and first or nil
end

return objects
