-- One safetensors file. What the format cannot say (ties, HiF8, int8) is JSON under the metadata key "taper".
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local elements = require "taper.io.elements"
local file = require "taper.io.file"
local json = require "taper.io.json"
local json_file = require "taper.io.json_file"

local safetensors = {}

local VERSION = 1

-- ---- Writing ----

---The distinct tensors' names in sorted order, and for each other name the one that it is tied to.
---@param tensors table<string, taper.Tensor>
---@return string[], table<string, string>
function safetensors.untie(tensors)
  local names, tied, first_with = {}, {}, {}
  for _, name in ipairs(arguments.sorted_keys(tensors)) do
    local x = tensors[name]
    local layout = table.concat(x:shape(), ",") .. " " .. table.concat(x:stride(), ",")
    local place = table.concat({ x:storage_id(), x:storage_offset(), x:dtype(), x:stored_dtype(), layout }, " ")
    if first_with[place] then
      tied[name] = first_with[place]
    else
      first_with[place], names[#names + 1] = name, name
    end
  end
  return names, tied
end

local function with_notes(metadata, notes)
  local all = { format = "pt" } -- transformers asks for it
  for key, value in pairs(metadata) do
    all[key] = value
  end
  if next(notes.tied) or next(notes.hif8) or notes.int8 then all.taper = json.encode(notes) end
  return all
end

---@param path string
---@param tensors table<string, taper.Tensor>
---@param metadata table<string, string>
function safetensors.write(path, tensors, metadata)
  local names, tied = safetensors.untie(tensors)
  table.sort(names, function(a, b) -- the widest first, so that every tensor is aligned
    local wider = tensors[a]:element_size() - tensors[b]:element_size()
    return wider > 0 or wider == 0 and a < b
  end)
  local entries, hif8, int8, offset = {}, {}, nil, 0
  for _, name in ipairs(names) do
    local x = tensors[name]
    local after = offset + x:numel() * x:element_size()
    entries[name] = { dtype = elements.of(x).name, shape = json.array(x:shape()), data_offsets = { offset, after } }
    hif8[name], offset = x:stored_dtype() == "hif8" and x:dtype() or nil, after
    int8 = int8 or x:dtype() == "int8" or nil
  end
  entries.__metadata__ = with_notes(metadata, { version = VERSION, tied = tied, hif8 = hif8, int8 = int8 })
  local header = json.encode(entries)
  header = header .. (" "):rep(-#header % 8)
  if #header > file.MOST_JSON then file.refuse(path, "the header would exceed %d bytes", file.MOST_JSON) end
  file.writing(path, function(target)
    target:write(ffi.string(ffi.new("uint64_t[1]", #header), 8) .. header)
    for _, name in ipairs(names) do
      target:write(tensors[name])
    end
  end)
end

-- ---- Reading ----

local function read_header(source)
  local start = source:read(0, math.min(source.size, 9))
  local length = #start == 9 and tonumber(ffi.cast("const uint64_t *", start)[0]) or math.huge
  if length > file.MOST_JSON or not start:find("^[{%s]", 9) then
    file.refuse_impostor(source)
    if not start:find("^{", 9) then source:refuse("it is not a safetensors file: no JSON header follows 8 bytes") end
    source:refuse("the header claims %.0f bytes, and the limit is %d", length, file.MOST_JSON)
  end
  return json_file.decode(source.path, source:read(8, length), { unique_keys = true }), 8 + length
end

local function read_entry(source, name, entry)
  local function refuse(format, ...) source:refuse('tensor "%s": %s', file.printable(name), format:format(...)) end
  if type(entry) ~= "table" then refuse("its entry is not an object") end
  local encoding = elements.find("name", entry.dtype)
  if not encoding then return refuse("the dtype %s is not supported", entry.dtype) end
  local count, why = elements.count(entry.shape)
  if not count then refuse("%s", why) end
  local range = entry.data_offsets
  if type(range) ~= "table" or #range ~= 2 or not elements.is_count(range[1]) or not elements.is_count(range[2]) then
    refuse("data_offsets is not a pair of offsets")
  end
  local needed, held, shape = count * encoding.width, range[2] - range[1], table.concat(entry.shape, ", ")
  if needed ~= held then
    refuse("%s of shape (%s) takes %d bytes, but its range holds %d", entry.dtype, shape, needed, held)
  end
  return { name = name, encoding = encoding, shape = entry.shape, first = range[1], after = range[2] }
end

---The entries in the file's order. They tile the data, so the tensors never take much more memory than the file.
local function read_entries(source, header, data_bytes)
  local entries, covered = {}, 0
  for i, name in ipairs(arguments.sorted_keys(header)) do
    entries[i] = read_entry(source, name, header[name])
  end
  table.sort(entries, function(a, b) return a.first < b.first or a.first == b.first and a.after < b.after end)
  for _, entry in ipairs(entries) do
    if entry.first ~= covered then
      local fault = entry.first < covered and "overlaps the one before" or "leaves a gap"
      source:refuse('tensor "%s" %s: it starts at %d, not %d', file.printable(entry.name), fault, entry.first, covered)
    end
    covered = entry.after
  end
  if covered ~= data_bytes then
    local fault = covered > data_bytes and "the file is cut short" or "bytes follow the last tensor"
    source:refuse("%s: the header describes %d bytes of data, and there are %d", fault, covered, data_bytes)
  end
  return entries
end

local function read_metadata(source, given)
  local metadata = {}
  if given == nil then return metadata end
  for key, value in pairs(type(given) == "table" and given or { given }) do
    if type(key) ~= "string" or type(value) ~= "string" then
      source:refuse("__metadata__ must map strings to strings")
    end
    metadata[key] = value
  end
  return metadata
end

local function read_notes(source, text, header)
  local notes = text and json_file.decode(source.path, text) or { version = VERSION }
  if notes.version ~= VERSION then
    source:refuse("its Taper metadata has version %s, and this Taper reads version %d", notes.version, VERSION)
  end
  local tied, hif8 = notes.tied or {}, notes.hif8 or {}
  if type(tied) ~= "table" or type(hif8) ~= "table" then source:refuse("its Taper metadata is damaged") end
  for alias, name in pairs(tied) do
    if type(alias) ~= "string" or header[alias] or not header[name] then
      source:refuse('its Taper metadata is damaged: "%s" cannot be tied to "%s"', alias, name)
    end
  end
  return tied, hif8, notes.int8 == true
end

---A tensor in a file.
---@class taper.StoredTensor
---@field names string[] several if it was tied
---@field shape integer[]
---@field dtype taper.Dtype that its elements load as
---@field is_hif8 boolean
---@field read fun(device: string, first?: integer, count?: integer): taper.Tensor all of it, or some rows

local function stored_tensor(source, data_start, entry, names, nominal)
  local function read(device, first, count)
    local shape, offset = { unpack(entry.shape) }, data_start + entry.first
    if first then
      offset, shape[1] = offset + (first - 1) * ((entry.after - entry.first) / shape[1]), count
    end
    local x = source:read_tensor(offset, entry.encoding, shape, device)
    return nominal and elements.as_hif8(source, x, nominal) or x
  end
  return { names = names, shape = entry.shape, dtype = entry.encoding.dtype, is_hif8 = nominal ~= nil, read = read }
end

---Calls `visit` for each distinct tensor in the file's order, after checking the whole header. A tensor can be read
---during its call.
---@param path string
---@param visit fun(stored: taper.StoredTensor)
---@return table<string, string> metadata
function safetensors.each(path, visit)
  return file.reading(path, function(source)
    local header, data_start = read_header(source)
    local metadata = read_metadata(source, header.__metadata__)
    header.__metadata__ = nil
    local entries, names = read_entries(source, header, source.size - data_start), {}
    local tied, hif8, int8 = read_notes(source, metadata.taper, header)
    metadata.taper = nil
    for _, entry in ipairs(entries) do
      names[entry.name] = { entry.name }
      if int8 and entry.encoding.name == "I8" then entry.encoding = elements.find("dtype", "int8") end
    end
    for _, alias in ipairs(arguments.sorted_keys(tied)) do
      table.insert(names[tied[alias]], alias)
    end
    for _, entry in ipairs(entries) do
      visit(stored_tensor(source, data_start, entry, names[entry.name], hif8[entry.name]))
    end
    return metadata
  end)
end

return safetensors
