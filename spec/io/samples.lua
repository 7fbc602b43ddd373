-- Tensors and hand-made files for the specs of the readers.
local ffi = require "ffi"
local tp = require "taper"

local samples = {}

samples.DTYPES = { "float64", "float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool", "e4m3", "e5m2" }

---Values that every dtype holds exactly.
function samples.matrix(dtype) return tp.tensor({ { 0, 1, 2 }, { 3, 4, 6 } }):to(dtype) end

function samples.pack(ctype, list)
  return ffi.string(ffi.new(ctype .. "[?]", #list, list), #list * ffi.sizeof(ctype))
end

function samples.safetensors(header, data) return samples.pack("uint64_t", { #header }) .. header .. (data or "") end

function samples.entry(name, dtype, shape, first, after)
  return ('"%s":{"dtype":"%s","shape":%s,"data_offsets":[%d,%d]}'):format(name, dtype, shape, first, after)
end

function samples.npy(header, data, version)
  version = version or 1
  local length = samples.pack(version == 1 and "uint16_t" or "uint32_t", { #header + 1 })
  return "\147NUMPY" .. string.char(version, 0) .. length .. header .. "\n" .. (data or "")
end

function samples.npy_header(descr, shape, order)
  return ("{'descr': '%s', 'fortran_order': %s, 'shape': %s, }"):format(descr, order or "False", shape)
end

---Checks that `fn(...)` raises an error that holds `text`, and gives the error.
function samples.refuses(text, fn, ...)
  local ok, message = pcall(fn, ...)
  assert(not ok, "there was no error, but one with this was expected: " .. text)
  assert(message:find(text, 1, true), ("expected an error with %q, got: %s"):format(text, message))
  return message
end

return samples
