-- tp.save and tp.load with packed tensors among the plain ones. A packed NAME is stored as the tensors NAME.codes,
-- NAME.scale and so on, and its format as JSON under the metadata key "taper.packed".
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local formats = require "taper.precision.formats"
local handle = require "taper.tensor.handle"
local json = require "taper.io.json"
local pack = require "taper.precision.pack"
local plain = require "taper.io"

local files = {}

local KEY, VERSION = "taper.packed", 1

-- ---- Formats and options as plain data ----

local function stored(name, value)
  if formats.is_format(value) then return formats.built_in_name(value) or stored(name, value.definition) end
  if handle.is_tensor(value) then return value:item() end
  if type(value) == "function" then
    core.raise("save: the format of %q has functions, which a file cannot hold; save its state_dict()", name)
  end
  if value == math.huge then return 2 ^ 48 end -- JSON has no infinity, and no axis is longer than this block
  if type(value) ~= "table" then return value end
  local copy = {}
  for key, entry in pairs(value) do
    copy[key] = stored(name, entry)
  end
  return copy
end

---A format's definition or a cast's options, with any scale format in them made anew.
local function revived(settings)
  if type(settings) ~= "table" or type(settings.scale_format) ~= "table" then return settings end
  return arguments.merged(settings, { scale_format = formats.format(revived(settings.scale_format)) })
end

-- ---- Saving and loading ----

---Writes a table of named tensors, plain or packed, to a .safetensors path, or one tensor to a .npy path. The old file
---stays whole until the new one is. Tied tensors are written once. With `max_shard_size` in bytes, larger sets become
---shards and an index, as Hugging Face lays them out.
---@param path string
---@param value table<string, taper.Tensor|taper.Packed>|taper.Tensor
---@param options? {metadata?: table<string, string>, max_shard_size?: integer}
function files.save(path, value, options)
  if pack.is_packed(value) then core.raise("save: a packed tensor goes in a table, under a name, to .safetensors") end
  local tensors, notes = {}, {}
  for name, x in pairs(type(value) == "table" and not getmetatable(value) and value or {}) do
    if pack.is_packed(x) then
      local parts = x:state_dict()
      notes[name] = stored(name, { shape = x:shape(), dtype = x:dtype(), format = x.format, options = x.options })
      notes[name].parts = arguments.sorted_keys(parts)
      for part, tensor in pairs(parts) do
        local key = name .. "." .. part
        if value[key] then core.raise("save: the packed tensor %q needs the name %q, which is taken", name, key) end
        tensors[key] = tensor
      end
    else
      tensors[name] = x
    end
  end
  if not next(notes) then return plain.save(path, value, options --[[@as table?]]) end
  options = arguments.options("save", options, { metadata = {}, max_shard_size = math.huge })
  if options.metadata[KEY] then core.raise("save: the metadata key %q is reserved", KEY) end
  options.metadata = arguments.merged(options.metadata, { [KEY] = json.encode({ version = VERSION, tensors = notes }) })
  plain.save(path, tensors, options)
end

local NOTE = { shape = {}, dtype = "", format = arguments.OPTIONAL, options = {}, parts = {} }

local function gather_packed(tensors, text)
  local notes = json.decode(text)
  if notes.version ~= VERSION then
    core.raise("they have version %s, and this Taper reads version %d", tostring(notes.version), VERSION)
  end
  for name, note in pairs(arguments.options(KEY, notes, { version = VERSION, tensors = {} }).tensors) do
    local parts = {}
    note = arguments.options(name, note, NOTE)
    if tensors[name] then core.raise("%s is also a plain tensor", name) end
    for _, part in ipairs(note.parts) do
      arguments.typed(name, "a part's name", part, "string")
      parts[part], tensors[name .. "." .. part] = tensors[name .. "." .. part], nil
    end
    note.format, note.options = formats.format(revived(note.format)), revived(note.options)
    tensors[name] = pack.from_tensors(name, parts, note)
  end
end

---Reads an npy file as a tensor, or safetensors (one file, or shards by their index) as a table of tensors.
---Tensors that were tied come back as one, and packed ones packed.
---@param path string
---@param options? taper.FileOptions
---@return any value
---@return table<string, string>? metadata
function files.load(path, options)
  local wanted = arguments.options("load", options, { device = "", dtype = "", metadata = false }).metadata
  local value, metadata = plain.load(path, arguments.merged(options or {}, { metadata = true }))
  if metadata and metadata[KEY] then
    local ok, why = pcall(gather_packed, value, metadata[KEY])
    if not ok then file.refuse(path, "its packed tensors cannot be read: %s", why) end
    metadata[KEY] = nil
  end
  if wanted and metadata then return value, metadata end
  return value
end

return arguments.strict(files)
