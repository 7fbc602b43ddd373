-- Reading by position, writing all or nothing, and errors that name the file.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local utf8 = require "taper.internal.utf8"

local C = core.C

local file = {}

---Text from outside as a message shows it: on one line, without control codes, and at most `limit` bytes of it.
---@param text any
---@param limit? integer
---@return string
function file.printable(text, limit)
  text, limit = type(text) == "table" and "a list or an object" or tostring(text), limit or 200
  local shown = utf8.printable(text:sub(1, limit))
  return #text > limit and shown .. "..." or shown
end

---Raises an error about the file at `path`.
---@param path string
---@param format string
---@param ... any
function file.refuse(path, format, ...)
  core.raise("%s: %s", file.printable(path, 4096), file.printable(format:format(...), 1000))
end

---Calls `fn(...)`, and raises its error as one about the file at `path`.
---@param path string
---@param fn function
---@param ... any
---@return any
function file.blame(path, fn, ...)
  local ok, result = pcall(fn, ...)
  if ok then return result end
  local message, caller = tostring(result), (core.caller() or "") .. ": "
  file.refuse(path, "%s", message:sub(1, #caller) == caller and message:sub(#caller + 1) or message)
end

---@param op string
---@param path any
---@return string path
function file.path(op, path)
  if type(path) ~= "string" or path == "" or path:find("\0", 1, true) then
    core.raise("%s: expected a path, got %s", op, arguments.describe(path))
  end
  return path
end

---The folder of a path, with its closing slash or empty, and the name in it.
---@param path string
---@return string, string
function file.split(path)
  local name = path:reverse():match("^[^/]*"):reverse()
  return path:sub(1, #path - #name), name
end

---Makes `path` a symbolic link to `target`.
---@param path string
---@param target string
function file.link(path, target) file.blame(path, core.check, C.tp_link_make, path, target) end

---An open file.
---@class taper.File
---@field path string
---@field size integer when it was opened
---@field private pointer? ffi.cdata*
local File = {}
File.__index = File

---@param format string
---@param ... any
function File:refuse(format, ...) file.refuse(self.path, format, ...) end

---@param offset integer
---@param count integer
---@return string
function File:read(offset, count)
  if offset + count > self.size then
    self:refuse("the file is cut short: it has %d bytes, and at least %d are needed", self.size, offset + count)
  end
  local bytes = ffi.new("char[?]", count)
  file.blame(self.path, core.check, C.tp_file_read, self.pointer, offset, bytes, count)
  return ffi.string(bytes, count)
end

---How a file holds elements, and the dtype that they load as.
---@class taper.Encoding
---@field dtype taper.Dtype
---@field width integer in bytes
---@field is_unsigned? boolean
---@field big_endian? boolean

---@param offset integer
---@param encoding taper.Encoding
---@param shape integer[]
---@param device string
---@return taper.Tensor
function File:read_tensor(offset, encoding, shape, device)
  local rank, sizes = arguments.sizes("load", shape)
  local form = ffi.new("tp_encoding", encoding)
  local dtype, place = arguments.dtype("load", encoding.dtype), arguments.device("load", device)
  local read = C.tp_file_read_tensor
  return file.blame(self.path, handle.make, read, self.pointer, offset, form, rank, sizes, dtype, place)
end

---Appends bytes, or a tensor's elements.
---@param data string|taper.Tensor
function File:write(data)
  if type(data) == "string" then
    return file.blame(self.path, core.check, C.tp_file_write, self.pointer, data, #data)
  end
  file.blame(self.path, core.check, C.tp_file_write_tensor, self.pointer, handle.pointer("save", data))
end

---Makes the next write start at the beginning, over what is there.
function File:rewind() file.blame(self.path, core.check, C.tp_file_rewind, self.pointer) end

---Waits for the disk, then gives a file from file.create its name.
function File:commit() file.blame(self.path, core.check, C.tp_file_commit, self.pointer) end

---Closes the file. One from file.create is discarded unless it was committed.
function File:close()
  C.tp_file_close(self.pointer)
  self.pointer = nil
end

local function opened(path, open)
  local pointer = file.blame(path, core.pointer, open, path)
  return setmetatable({ path = path, pointer = pointer, size = tonumber(C.tp_file_size(pointer)) }, File)
end

local function closing(open_file, fn)
  return core.finally(function() open_file:close() end, fn, open_file)
end

---Calls `fn` with the file open to read, and gives its results.
---@param path string
---@param fn fun(source: taper.File): ...
---@return any ...
function file.reading(path, fn) return closing(opened(path, C.tp_file_open), fn) end

---Starts a file that replaces `path` when it is committed. The caller closes it.
---@param path string
---@return taper.File
function file.create(path) return opened(path, C.tp_file_create) end

---Calls `fn` to write a file, which replaces `path` only if all goes well.
---@param path string
---@param fn fun(target: taper.File)
function file.writing(path, fn)
  closing(file.create(path), function(target)
    fn(target)
    target:commit()
  end)
end

---The most bytes of JSON in a file or a header.
file.MOST_JSON = 100000000

---Replaces a file all at once.
---@param path string
---@param text string
function file.write(path, text)
  file.writing(path, function(target) target:write(text) end)
end

---All the bytes, up to the limit of a JSON file.
---@return string
function File:read_all()
  if self.size > file.MOST_JSON then self:refuse("it has %d bytes, and the limit is %d", self.size, file.MOST_JSON) end
  return self:read(0, self.size)
end

---The bytes of a file of settings, which has the limit of a JSON file.
---@param path string
---@return string
function file.read(path) return file.reading(path, File.read_all) end

---Refuses a file that is a well-known stand-in for the one wanted, such as what a failed download leaves.
---@param source taper.File
function file.refuse_impostor(source)
  local start = source:read(0, math.min(source.size, 64))
  for _, known in ipairs({
    { "^$", "the file is empty" },
    { "^version https://git%-lfs", "it is a Git LFS pointer, not the data; run git lfs pull" },
    { "^PK\3\4", "it is a zip archive, such as .npz or a PyTorch pickle; unpack it or convert it to safetensors" },
    { "^\31\139\8", "it is compressed with gzip; unpack it first" },
    { "^%s*<[!%a?]", "it is a web page, probably from a failed download" },
  }) do
    if start:find(known[1]) then source:refuse("%s", known[2]) end
  end
end

return file
