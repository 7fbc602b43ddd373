-- Random changes to the bytes of a file, drawn from math.random. Some keep its outer form, to pass the first checks.
local arguments = require "taper.internal.arguments"
local json = require "taper.io.json"
local samples = require "spec.io.samples"

local damage = {}

local function pick(list) return list[math.random(#list)] end

local VALUES = json.decode [=[[
  0, 1, -1, 2, 3, 0.5, 255, 16777216, 2147483648, 9007199254740992, 4611686018427387904, 1e308, true, false, null,
  {}, [], [1], [[0, 1]], {"type": "Sequence"}, "", "%s%n", "\n\u0000", "../x", "(", "a b",
  "F32", "U64", "float16", "ByteLevel", "Split", "llama", "gpt2", "linear"
]]=]
VALUES[#VALUES + 1] = ("a"):rep(5000)
local FRAGMENTS = {
  "\0", "\255", ",", "(", ")", "'", '"', "{", "[", "-", ">", "V", "9", "99999999999", "NaN", "1e9", "True", " ",
  "\r", "\n", "\239\187\191", "\255\254", "\254\255", "\255\254\0\0", "\237\160\128", "\\ud83d", "\\", "\31\139\8",
  "\26",
}
local WORDS = { "\0\0\0\0", "\1\0\0\0", "\0\0\0\1", "\255\255\255\127", "\127\255\255\255", "\255\255\255\255" }

---Inserts, replaces or removes some bytes.
---@param text string
---@return string
function damage.bytes(text)
  local at, length = math.random(#text + 1), pick({ 0, 1, 1, 1, 2, 8, #text })
  local from = math.random(#text + 1)
  local insert = pick({ "", pick(FRAGMENTS), string.char(math.random(0, 255)), text:sub(from, from + length) })
  return text:sub(1, at - 1) .. insert .. text:sub(at + length)
end

---Replaces or removes one value, at any depth. Strings that hold JSON are entered too.
local function damage_value(value)
  local keys = type(value) == "table" and arguments.sorted_keys(value) or {}
  if type(value) == "string" and value:find("^{") and json.parse(value) then
    return json.encode(damage_value(json.parse(value)))
  end
  if #keys == 0 or math.random() < 0.15 then return json.decode(json.encode(pick(VALUES))) end
  local key = pick(keys)
  value[key] = damage_value(value[key])
  if type(key) == "string" and math.random() < 0.1 then value[key] = nil end
  return value
end

---@param text string
---@return string
function damage.json(text)
  local value = json.parse(text)
  return value and math.random() < 0.85 and json.encode(damage_value(value)) or damage.bytes(text)
end

local function damage_header(text)
  local header = json.parse(text)
  local metadata = type(header) == "table" and header.__metadata__
  if type(metadata) ~= "table" or math.random() < 0.4 then return damage.json(text) end
  local key = next(metadata) and pick(arguments.sorted_keys(metadata))
  if key then metadata[key] = damage_value(metadata[key]) end
  return json.encode(header)
end

---Mostly damages the header, and there often the metadata.
---@param bytes string
---@return string
function damage.safetensors(bytes)
  local length = #bytes >= 8 and bytes:byte(1) + 256 * bytes:byte(2)
  if not length or math.random() < 0.2 then return damage.bytes(bytes) end
  return samples.safetensors(damage_header(bytes:sub(9, 8 + length)), bytes:sub(9 + length))
end

---For a header of 32-bit numbers: often replaces one of the first four, or one of their bytes.
---@param bytes string
---@return string
function damage.words(bytes)
  if math.random() < 0.3 then return damage.bytes(bytes) end
  local insert = math.random() < 0.5 and pick(WORDS) or string.char(pick({ 0, 1, 2, 7, 9, math.random(0, 255) }))
  local at = #insert * math.random(0, 16 / #insert - 1)
  return bytes:sub(1, at) .. insert .. bytes:sub(at + #insert + 1)
end

---For JSON Lines: often damages the JSON of one line.
---@param text string
---@return string
function damage.lines(text)
  if math.random() < 0.4 then return damage.bytes(text) end
  local left = math.random(3)
  return (text:gsub("[^\n]+", function(line)
    left = left - 1
    return left == 0 and damage.json(line) or nil
  end))
end

return damage
