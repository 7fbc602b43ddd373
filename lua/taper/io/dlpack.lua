-- Sharing memory with other libraries in this process, through DLPack.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"

local C = core.C

local dlpack = {}

---A pointer to a DLManagedTensorVersioned (with `legacy`, a DLManagedTensor) over the tensor's own memory, which stays
---valid until the receiver calls its deleter.
---@param x taper.Tensor
---@param options? {legacy?: boolean}
---@return ffi.cdata*
function dlpack.to_dlpack(x, options)
  local legacy = arguments.options("to_dlpack", options, { legacy = false }).legacy
  local managed = core.pointer(C.tp_to_dlpack, handle.pointer("to_dlpack", x), legacy)
  core.end_call(nil)
  return managed
end

---A tensor over the memory that such a pointer describes. Its deleter runs when the last view goes; after an error it
---is still the caller's.
---@param managed ffi.cdata*|lightuserdata
---@param options? {legacy?: boolean}
---@return taper.Tensor
function dlpack.from_dlpack(managed, options)
  local legacy = arguments.options("from_dlpack", options, { legacy = false }).legacy
  if handle.is_tensor(managed) or type(managed) ~= "cdata" and type(managed) ~= "userdata" then
    core.raise("from_dlpack: expected a pointer to a managed tensor, got %s", arguments.describe(managed))
  end
  return handle.make(C.tp_from_dlpack, ffi.cast("void *", managed), legacy)
end

return arguments.strict(dlpack)
