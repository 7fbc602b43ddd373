-- Documents from text files, JSON records and Parquet tables.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local encoding = require "taper.data.encoding"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local parquet = require "taper.data.parquet"
local records = require "taper.data.records"
local sources = require "taper.data.sources"
local stream = require "taper.data.stream"

local raise = core.raise

local text = {}

-- ---- Blocks of clean text ----

-- Byte order marks, each with the bytes that surround an ASCII character. UTF-32's begin like UTF-16's.
local WIDE = {
  { "\255\254\0\0", "", "\0\0\0", "UTF32LE" }, { "\0\0\254\255", "\0\0\0", "", "UTF32BE" },
  { "\255\254", "", "\0", "UTF16LE" }, { "\254\255", "\0", "", "UTF16BE" }, { "\239\187\191", "", "" },
}

---The byte order mark that later blocks need, and the bytes before and after an ASCII character.
local function layout(head, name)
  for _, wide in ipairs(WIDE) do
    if head:sub(1, #wide[1]) == wide[1] then return wide[1], wide[2], wide[3] end
  end
  name = (name or ""):upper():gsub("%W", ""):gsub("^UTF%d%d$", "%0LE")
  for _, wide in ipairs(WIDE) do
    if name == wide[4] then return "", wide[2], wide[3] end
  end
  return "", "", ""
end

---The length up to the last line end, or else the last space or comma, which cuts no character in two.
local function whole_length(bytes, before, after)
  for _, ascii in ipairs({ "\n", " ", "," }) do
    local unit = before .. ascii .. after
    for at = #bytes - #bytes % #unit, #unit, -#unit do
      if bytes:byte(at - #after) == ascii:byte() and bytes:sub(at - #unit + 1, at) == unit then return at end
    end
  end
end

---Calls `visit(text, whether more follows, bytes of the file read)` for each block of a file, which is all of it
---unless `settings.block` gives a size. Gives the reason if the file is not text.
local function each_block(path, settings, visit)
  return stream.reading(path, function(read)
    local size, rest, done, mark, before, after = settings.block or math.huge, "", 0, "", nil, nil
    repeat
      local bytes, offset = read(size)
      local more, prefix = #bytes == size, mark
      if done == 0 then mark, before, after = layout(bytes, settings.encoding) end
      bytes = rest .. bytes
      local length = more and whole_length(bytes, before, after) or #bytes
      local place = done == 0 and path or ("%s from byte %d"):format(path, done)
      local content, why = encoding.decode(prefix .. bytes:sub(1, length), place, settings.encoding)
      if not content then return done == 0 and why or raise("%s: %s", place, why) end
      if more and length == #bytes and not content:find("^[\n ,]", -1) then
        file.refuse(place, "%d bytes have no line end, space or comma, so they cannot be read in parts", length)
      end
      rest, done = bytes:sub(length + 1), done + length
      visit(content, more, offset)
    until not more
  end)
end

-- ---- Files ----

local function has_text(record, field) return type(record) == "table" and type(record[field]) == "string" end

---Like records.lines, for records that are parsed already.
local function whole(list)
  return function(_, visit)
    return function()
      for place, record in ipairs(list) do
        visit(record, place)
      end
    end
  end
end

-- How to read a file's records, from its first block; nil for plain text. Records are recognised by their content too,
-- since such files have any name. Other JSON in a folder, such as that of a source tree, is text like any other.
local function framing(content, more, path, field, named)
  if content:find("^version https://git%-lfs") then
    file.refuse(path, "it is a Git LFS pointer, not the data; run git lfs pull")
  end
  local extension = sources.extension(path)
  local must = extension == "jsonl" or extension == "ndjson" or extension == "json" and named
  if not (must or content:find("^%s*[%[{]")) then return nil end
  local is_array = content:find("^%s*%[")
  if more and is_array then
    local first = nil
    pcall(records.array(path, function(record) first = first or record end), content, true) -- text may start with [
    return (must or has_text(first, field)) and records.array or nil
  elseif not more then
    local value, why, line = records.parse(content)
    local list = json.is_array(value) and value or { value }
    if not why and (must or has_text(list[1], field)) then return whole(list) end
    if must and is_array then raise("%s:%d: invalid JSON: %s", path, line, why) end
  end
  return (must or has_text(records.parse(content:match("%S[^\n]*")), field)) and records.lines or nil
end

---Hands a file's documents to `visit`. Gives the reason if the file is not text.
local function read_file(path, settings, named, found, visit)
  local field, size = settings.field, (fs.stat(path) or { size = 0 }).size
  local kept, lacking, first_place, advice, done = 0, 0, nil, nil, 0
  local function row(value, place)
    if type(value) == "string" then
      kept = kept + 1
      return visit(encoding.unify_lines(value), false, done)
    end
    lacking, first_place = lacking + 1, first_place or place
  end
  local function record(value, place)
    if has_text(value, field) then return row(value[field], place) end
    advice = advice or records.advice(value, field)
    row(nil, place)
  end

  local feed = nil ---@type function|false|nil
  if parquet.is(path) then
    found.records = true
    advice = parquet.each(path, field, function(value, share)
      done = share * size
      row(value, kept + lacking + 1)
    end)
  else
    local why = each_block(path, settings, function(content, more, offset)
      done = offset
      if feed == nil then
        local frame = framing(content, more, path, field, named)
        feed = frame and frame(path, record) or false
      end
      if feed then feed(content, more) else visit(content, more, done) end
    end)
    if why then return why end
    found.decoded, found.records = true, found.records or feed ~= false
  end
  if lacking > 0 and kept == 0 then raise("%s: no record has a string in the field %q%s", path, field, advice) end
  if lacking > 0 then
    core.warn("%s: left out %d records with no string in the field %q, such as number %d", path, lacking, field,
      first_place)
  end
end

---@class taper.TextOptions
---@field field? string the field of JSON records, or the column of a table, that holds the text; "text" by default
---@field encoding? string for files that are not UTF-8 and have no byte order mark, such as "latin1" or "shift_jis"
---@field exclude? fun(path: string): boolean leaves files of a folder out

text.DEFAULTS = { field = "text", encoding = arguments.optional("string"), exclude = arguments.optional("function") }

---Calls `visit` with each document of some files, the file's number, and how many of its bytes are read. With
---`settings.block`, a longer text comes in parts, and `more` is true of all but the last.
---@param source taper.Source
---@param files string[] some of the source's
---@param settings {field: string, encoding?: string, block?: integer}
---@param found {records?: boolean, decoded?: boolean} notes whether any file held records, or text in some encoding
---@param visit fun(document: string, more: boolean, number: integer, bytes: number)
function text.each(source, files, settings, found, visit)
  local skipped, has_data = {}, false
  for number, path in ipairs(files) do
    local is_data = not sources.is_about(path)
    local why = read_file(path, settings, source.is_file, found, function(document, more, bytes)
      has_data = has_data or is_data and document ~= ""
      visit(document, more, number, bytes)
    end)
    if why then
      skipped[#skipped + 1] = ("%s: %s"):format(path, why)
      local is_table = path:find("%.arrow$") or path:find("%.jsonl?%.%w+$") or path:find("%.parquet%.%w+$")
      if is_table then raise("%s", skipped[#skipped]) end
    end
  end
  if #skipped > 0 and not has_data then raise("%s", skipped[1]) end
  if #skipped > 0 then core.warn("left out %d of the files in %s, such as %s", #skipped, source.path, skipped[1]) end
end

---Refuses a field or an encoding that no file took.
---@param path string
---@param settings {field: string, encoding?: string}
---@param found {records?: boolean, decoded?: boolean}
function text.check_used(path, settings, found)
  if settings.field ~= "text" and not found.records then
    raise("%s holds no JSON records with a string in the field %q", path, settings.field)
  end
  if settings.encoding and not found.decoded then raise("%s holds no text file, so it takes no encoding", path) end
end

---The documents at a path or a glob, as UTF-8 with "\n" line ends: one for each text file, JSON record or Parquet row.
---Files may be compressed with gzip or zstd. A folder is read in sorted order, without hidden files; its binary files
---are left out with a warning, unless they are the data itself.
---@param path string
---@param options? taper.TextOptions
---@return string[]
function text.documents(path, options)
  local settings, documents, found = arguments.options("documents", options, text.DEFAULTS), {}, {}
  if sources.mixture(path) then raise("documents: a list cannot hold the weights of a mixture; read each source") end
  local source = sources.find(path, settings.exclude)
  text.each(source, source.data, settings, found, function(document) documents[#documents + 1] = document end)
  text.check_used(path, settings, found)
  return documents
end

return text
