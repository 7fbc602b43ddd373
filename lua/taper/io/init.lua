-- tp.save and tp.load.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local npy = require "taper.io.npy"
local shards = require "taper.io.shards"
local utf8 = require "taper.internal.utf8"

local raise, describe = core.raise, arguments.describe

local files = {}

local function is_text(value) return type(value) == "string" and utf8.repair(value) == value end
local function is_key(value) return is_text(value) and not value:find("%z") end

local function check_tensors(tensors)
  if type(tensors) ~= "table" then
    raise("save: safetensors holds a table of tensors by name, not %s; .npy holds one tensor", describe(tensors))
  end
  for name, x in pairs(tensors) do
    if not is_key(name) or name == "__metadata__" then
      raise("save: %s cannot be a tensor's name, which is UTF-8 text", describe(name))
    end
    if not handle.is_tensor(x) then
      local hint = getmetatable(tensors) and "; for a module, save its state_dict()" or ""
      raise("save: %s is %s, not a tensor%s", describe(name), describe(x), hint)
    end
  end
end

local function check_metadata(metadata)
  for key, value in pairs(metadata) do
    if not is_key(key) or not is_text(value) then
      raise("save: metadata maps UTF-8 strings to UTF-8 strings, not %s to %s", describe(key), describe(value))
    end
  end
  if metadata.taper then raise('save: the metadata key "taper" is reserved') end
end

---Writes a table of named tensors to a .safetensors path, or one tensor to a .npy path. The old file stays whole until
---the new one is. Tied tensors are written once. With `max_shard_size` in bytes, larger sets
---become shards and an index, as Hugging Face lays them out.
---@param path string
---@param value table<string, taper.Tensor>|taper.Tensor
---@param options? {metadata?: table<string, string>, max_shard_size?: integer}
function files.save(path, value, options)
  if file.path("save", path):lower():find("%.npy$") then
    if options ~= nil and (type(options) ~= "table" or next(options)) then
      raise("save: an npy file takes no options")
    end
    if not handle.is_tensor(value) then raise("save: an npy file holds one tensor, not %s", describe(value)) end
    return npy.write(path, value --[[@as taper.Tensor]])
  end
  if not path:find("%.safetensors$") then
    raise("save: the path must end in .safetensors or .npy, unlike %s", describe(path))
  end
  options = arguments.options("save", options, { metadata = {}, max_shard_size = math.huge })
  arguments.positive_number("save", "max_shard_size", math.min(2 ^ 53, options.max_shard_size))
  check_tensors(value)
  check_metadata(options.metadata)
  shards.write(path, value --[[@as table]], options.metadata, options.max_shard_size)
end

---@class taper.FileOptions
---@field device? string
---@field dtype? taper.Dtype what an npy file's untyped elements are
---@field metadata? boolean also return the strings that a safetensors file holds

---Reads an npy file as a tensor, or safetensors (one file, or shards by their index) as a table of tensors.
---Tensors that were tied come back as one.
---@param path string
---@param options? taper.FileOptions
---@return any value
---@return table<string, string>? metadata
function files.load(path, options)
  local defaults = { device = modes.get("device"), dtype = arguments.OPTIONAL, metadata = false }
  options = arguments.options("load", options, defaults)
  arguments.device("load", options.device)
  local dtype = options.dtype and arguments.dtype_names[arguments.dtype("load", options.dtype)]
  if file.path("load", path):lower():find("%.npy$") or fs.kind(path) and file.reading(path, npy.recognizes) then
    local x = file.reading(path, function(source) return npy.read(source, options.device, dtype) end)
    if options.metadata then return x, {} end
    return x
  end
  if dtype then raise("load: the option dtype is for npy files; safetensors names each tensor's own") end
  local tensors = {}
  local metadata = shards.each(path, function(stored)
    local x = stored.read(options.device)
    for _, name in ipairs(stored.names) do
      tensors[name] = x
    end
  end)
  if options.metadata then return tensors, metadata end
  return tensors
end

return arguments.strict(files)
