-- JSON objects from users' files, with errors that name the file.
local file = require "taper.io.file"
local json = require "taper.io.json"

local json_file = {}

---The JSON object in `text`, which comes from the file at `path`.
---@param path string
---@param text string
---@param options? table as for json.parse; by default the last of equal keys counts, as in Python
---@return table
function json_file.decode(path, text, options)
  if text:find("^\255\254") or text:find("^\254\255") then file.refuse(path, "it is UTF-16; save it as UTF-8") end
  text = text:gsub("^\239\187\191", "")
  if not text:find("^%s*{") then file.refuse(path, 'expected a JSON object, found "%s"', file.printable(text, 40)) end
  local object, why, line = json.parse(text, options)
  return object or file.refuse(path, "invalid JSON on line %d: %s", line, why)
end

---The JSON object in a file, and its text.
---@param path string
---@param options? table as for json.parse
---@return table, string
function json_file.read(path, options)
  return file.reading(path, function(source)
    file.refuse_impostor(source)
    local text = source:read_all()
    return json_file.decode(path, text, options), text
  end)
end

return json_file
