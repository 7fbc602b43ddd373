-- The IDX files of MNIST and Fashion-MNIST.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local elements = require "taper.io.elements"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local stream = require "taper.data.stream"

local raise = core.raise

local idx = {}

---An IDX file of unsigned bytes, gzipped or not, as a uint8 tensor.
---@param path string
---@param options? taper.TensorOptions
---@return taper.Tensor
function idx.read(path, options)
  local bytes = stream.read(path)
  if #bytes < 4 or bytes:sub(1, 3) ~= "\0\0\8" then raise("%s: it is not an IDX file of unsigned bytes", path) end
  local shape, header = json.array({}), 4 + 4 * bytes:byte(4)
  if #bytes < header then raise("%s: the file ends within its header", path) end
  for at = 5, header, 4 do
    local a, b, c, d = bytes:byte(at, at + 3)
    shape[#shape + 1] = ((a * 256 + b) * 256 + c) * 256 + d
  end
  local count, why = elements.count(shape)
  if not count then raise("%s: %s", path, why) end
  if #bytes - header ~= count then
    local sizes = table.concat(shape, ", ")
    raise("%s: shape (%s) needs %.0f bytes, but the file has %d", path, sizes, count, #bytes - header)
  end
  return create.frombytes(bytes:sub(header + 1), "uint8", shape, options)
end

local INSTALLED = "/usr/share/datasets/fashion-mnist"

local function part(folder, name, device)
  for _, path in ipairs({ folder .. "/" .. name .. ".gz", folder .. "/" .. name }) do
    if fs.kind(path) then return idx.read(path, { device = device }) end
  end
  raise("fashion_mnist: %s has no %s.gz; install Debian's dataset-fashion-mnist, or name its folder", folder, name)
end

---Zalando Research's Fashion-MNIST, or MNIST, as two lists {images, labels}: float32 images of shape (n, 28, 28) from 0
---to 1, and int64 labels. The folder defaults to that of Debian's dataset-fashion-mnist.
---@param folder? string
---@param options? {device?: string}
---@return taper.Tensor[] train, taper.Tensor[] test
function idx.fashion_mnist(folder, options)
  local device = arguments.options("fashion_mnist", options, { device = arguments.OPTIONAL }).device
  local function set(prefix)
    local images = part(folder or INSTALLED, prefix .. "-images-idx3-ubyte", device)
    local labels = part(folder or INSTALLED, prefix .. "-labels-idx1-ubyte", device)
    return { images:to("float32"):div_(255), labels:to("int64") }
  end
  return set("train"), set("t10k")
end

return idx
