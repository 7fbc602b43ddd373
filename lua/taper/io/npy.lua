-- NumPy's .npy, versions 1 to 3. A dtype that NumPy cannot name goes in a comment after the header's Python literal.
local elements = require "taper.io.elements"
local file = require "taper.io.file"
local json = require "taper.io.json"

local npy = {}

local MAGIC = "\147NUMPY"
local MOST_HEADER = 10000 -- as in NumPy

---@param path string
---@param x taper.Tensor
function npy.write(path, x)
  local row = elements.of(x)
  local header = ("{'descr': '%s%s', 'fortran_order': False, 'shape': (%s%s), }"):format(
    row.width == 1 and "|" or "<",
    row.code,
    table.concat(x:shape(), ", "),
    x:dim() == 1 and "," or ""
  )
  if x:stored_dtype() == "hif8" then
    header = header .. " # taper: hif8 " .. x:dtype()
  elseif row.code:find("^V") or row.dtype == "int8" then
    header = header .. " # taper: " .. x:dtype()
  end
  header = header .. (" "):rep(-(#MAGIC + 5 + #header) % 64) .. "\n"
  file.writing(path, function(target)
    target:write(MAGIC .. string.char(1, 0, #header % 256, math.floor(#header / 256)) .. header)
    target:write(x)
  end)
end

---@param source taper.File
---@return boolean
function npy.recognizes(source) return source.size >= #MAGIC and source:read(0, #MAGIC) == MAGIC end

local function read_header(source)
  if not npy.recognizes(source) then
    file.refuse_impostor(source)
    source:refuse("it is not an npy file: it does not start with NumPy's magic string")
  end
  local major, minor = source:read(#MAGIC, 2):byte(1, 2)
  if major < 1 or major > 3 or minor ~= 0 then source:refuse("npy version %d.%d is not supported", major, minor) end
  local digits, length = source:read(8, major == 1 and 2 or 4), 0
  for i = #digits, 1, -1 do
    length = length * 256 + digits:byte(i)
  end
  if length > MOST_HEADER then source:refuse("the header claims %d bytes, and the limit is %d", length, MOST_HEADER) end
  return source:read(8 + #digits, length):gsub('"', "'"), 8 + #digits + length
end

local function field(source, header, key, pattern)
  return header:match("'" .. key .. "'%s*:%s*" .. pattern) or source:refuse("the header has no valid '%s'", key)
end

local function read_shape(source, header)
  local shape = {}
  for size in field(source, header, "shape", "%(([^)]*)%)"):gsub("%s", ""):gsub("[^,]$", "%0,"):gmatch("([^,]*),") do
    shape[#shape + 1] = tonumber(size:match("^(%d+)L?$") or "") or false -- Python 2 wrote 3L
  end
  local count, why = elements.count(json.array(shape))
  if not count then source:refuse("%s", why) end
  return shape, count
end

local function named_type(source, descr, width, name)
  local row = elements.find("dtype", name)
  if row and row.width == width then return row end
  local choices = width == 2 and '"bfloat16"' or '"e4m3" or "e5m2"'
  source:refuse("'%s' names no type; say what its %d-byte elements are: the option dtype = %s", descr, width, choices)
end

local function read_encoding(source, header, dtype)
  if header:find("'descr'%s*:%s*%[") then source:refuse("arrays of records are not supported") end
  local descr = field(source, header, "descr", "'([^']*)'")
  local order, code = descr:match("^([<>|=]?)(.*)$")
  if code == "O" then source:refuse("it holds pickled Python objects, which Taper never loads") end
  local name = dtype or header:match("# taper: (%w+)")
  local row = code == "f1" and elements.find("dtype", "e5m2") -- as ml_dtypes writes it
    or code:find("^V[12]$") and named_type(source, descr, tonumber(code:sub(2)), name)
    or code == "i1" and name == "int8" and elements.find("dtype", "int8")
    or elements.find("code", code)
  if not row then return source:refuse("the dtype '%s' is not supported", descr) end
  if dtype and dtype ~= row.dtype then source:refuse("it holds %s, not %s; convert it with :to()", row.dtype, dtype) end
  return { dtype = row.dtype, width = row.width, is_unsigned = row.is_unsigned, big_endian = order == ">" }
end

---An array in Fortran order becomes a tensor with column-major strides.
---@param source taper.File
---@param device string
---@param dtype? taper.Dtype what the elements are, where the file does not say
---@return taper.Tensor
function npy.read(source, device, dtype)
  local header, data_start = read_header(source)
  local encoding, order = read_encoding(source, header, dtype), field(source, header, "fortran_order", "(%a+)")
  if order ~= "True" and order ~= "False" then source:refuse("'fortran_order' is neither True nor False") end
  local shape, count = read_shape(source, header)
  local spare = source.size - data_start - count * encoding.width
  if spare > 0 then
    source:refuse("%d bytes follow the array; is it one of several, or is the header damaged?", spare)
  end
  local axes, stored = {}, {}
  for d = 1, #shape do
    axes[d] = order == "True" and #shape + 1 - d or d
    stored[d] = shape[axes[d]]
  end
  local x = source:read_tensor(data_start, encoding, stored, device)
  if order == "True" then x = x:permute(axes):detach() end
  local nominal = header:match("# taper: hif8 (%w+)")
  return nominal and elements.as_hif8(source, x, nominal) or x
end

return npy
