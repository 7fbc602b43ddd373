-- tp.hadamard: the orthonormal Hadamard transform of each run of neighbours, which spreads outliers over the run.
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local scope = require "taper.tensor.scope"

local C, raise = core.C, core.raise

local hadamard = {}

---Sums and differences of the runs (..., size). Past the core's longest, it is a transform of transforms.
local function butterflies(runs)
  local size, longest = runs:size(-1), C.TP_LONGEST_RUN
  if size <= longest then return handle.make(C.tp_hadamard, handle.pointer("hadamard", runs)) end
  local inner = butterflies(runs:reshape({ runs:numel() / size, size / longest, longest }))
  return butterflies(inner:transpose(2, 3)):transpose(2, 3):reshape(runs:shape())
end

local function transform(x, size, signs)
  local runs = composite.widen(x:reshape({ x:numel() / size, size }))
  local y = butterflies(signs and runs * signs:to(runs:dtype()) or runs) * size ^ -0.5
  return y:to(x:dtype()):view(x:shape())
end

---The transform along the last dimension, whose length `size` divides.
---@nodoc
---@param x taper.Tensor
---@param size integer
---@param signs? taper.Tensor (size)
---@return taper.Tensor
function hadamard.along_rows(x, size, signs) return modes.with("exact", true, transform, x, size, signs) end

---@nodoc
---@param op string
---@param size any
---@return integer
function hadamard.check_size(op, size)
  if math.frexp(arguments.positive(op, "the Hadamard size", size)) ~= 0.5 then
    raise("%s: the Hadamard size must be a power of two, not %d", op, size)
  end
  return size
end

local function signs_for(x, size, signs)
  if type(signs) == "table" then signs = create.tensor(signs, { dtype = "float32", device = x:device() }) end
  if signs and (signs:dim() ~= 1 or #signs ~= size) then
    raise("hadamard: the signs must have shape (%d), not %s", size, arguments.shape_text(signs))
  end
  return signs
end

local OPTIONS = { size = arguments.optional("number"), signs = arguments.optional("tensor", "table"), dim = -1 }

---Multiplies each run of `size` elements along `dim` by `signs`, and then by Sylvester's Hadamard matrix over
---sqrt(size). Sums are in float32 or wider, and the result has x's dtype. A ragged last run is padded with zeros, and
---the result keeps the padding.
---@param x taper.Tensor
---@param options? {size?: integer, signs?: taper.Tensor|number[], dim?: integer} size is a power of two: by default the
---count of the signs, or else the whole dimension
---@return taper.Tensor
function hadamard.hadamard(x, options)
  local op = "hadamard"
  handle.peek(op, x)
  options = arguments.options(op, options, OPTIONS)
  if not x:is_floating_point() then raise("hadamard: expected a floating tensor, not %s", x:dtype()) end
  local dim = arguments.position(op, "dimension", options.dim, x:dim())
  local size = hadamard.check_size(op, options.size or options.signs and #options.signs or x:size(dim))
  local signs = signs_for(x, size, options.signs)
  return scope.fuse(function()
    local moved = x:movedim(dim, -1)
    if x:size(dim) % size ~= 0 then moved = moved:pad({ 0, -x:size(dim) % size }) end
    return hadamard.along_rows(moved, size, signs):movedim(-1, dim):contiguous()
  end)
end

return hadamard
