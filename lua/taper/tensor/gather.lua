-- Reading and writing at positions held in tensors. Such positions count from 0.
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local dims = require "taper.tensor.layout"
local handle = require "taper.tensor.handle"
local scope = require "taper.tensor.scope"

local C, make, pointer = core.C, handle.make, handle.pointer

---@class taper.Tensor
local Tensor = handle.Tensor

---The elements at `index` along `dim`; the result has the index's shape.
---@param dim integer
---@param index taper.Tensor
---@return taper.Tensor
function Tensor:gather(dim, index)
  return make(C.tp_gather, pointer("gather", self), dims.one("gather", self, dim), pointer("gather", index))
end

local function scatter(op, x, dim, index, source, add)
  return make(C.tp_scatter, pointer(op, x), dims.one(op, x, dim), pointer(op, index), handle.operand(op, source), add)
end

---A copy with `source` written at `index` along `dim`.
---@param dim integer
---@param index taper.Tensor
---@param source taper.Operand
---@return taper.Tensor
function Tensor:scatter(dim, index, source) return scatter("scatter", self, dim, index, source, false) end
composite.in_place("scatter")

---A copy with `source` added at `index` along `dim`.
---@param dim integer
---@param index taper.Tensor
---@param source taper.Operand
---@return taper.Tensor
function Tensor:scatter_add(dim, index, source) return scatter("scatter_add", self, dim, index, source, true) end
composite.in_place("scatter_add")

-- ---- Whole slices ----

---A vector of positions along `dim`, repeated over x's other dimensions.
local function expand_index(op, x, dim, index)
  dim = dims.position(op, x, dim)
  handle.peek(op, index)
  if index:dim() > 1 then
    core.raise("%s: the index must be a vector, not shape %s", op, arguments.shape_text(index))
  end
  local shape, lone = dims.spliced(x:shape(), dim, dim, { index:numel() }), {}
  for d = 1, #shape do
    lone[d] = d == dim and shape[d] or 1
  end
  return index:view(lone):expand(shape)
end

---The slices at the positions in the vector `index` along `dim`.
---@param dim integer
---@param index taper.Tensor
---@return taper.Tensor
function Tensor:index_select(dim, index) return self:gather(dim, expand_index("index_select", self, dim, index)) end

local function scatter_slices(op, x, dim, index, source, add)
  index = expand_index(op, x, dim, index)
  handle.peek(op, source)
  if arguments.shape_text(source) ~= arguments.shape_text(index) then
    core.raise("%s: the source must have shape %s, not %s",
      op, arguments.shape_text(index), arguments.shape_text(source))
  end
  return scatter(op, x, dim, index, source, add)
end

---A copy with the slices of `source` added at the positions in the vector `index` along `dim`.
---@param dim integer
---@param index taper.Tensor
---@param source taper.Tensor
---@return taper.Tensor
function Tensor:index_add(dim, index, source) return scatter_slices("index_add", self, dim, index, source, true) end
composite.in_place("index_add")

---A copy with the slices of `source` written at the positions in the vector `index` along `dim`.
---@param dim integer
---@param index taper.Tensor
---@param source taper.Tensor
---@return taper.Tensor
function Tensor:index_copy(dim, index, source) return scatter_slices("index_copy", self, dim, index, source, false) end
composite.in_place("index_copy")

---A copy with the slices at the positions in the vector `index` along `dim` set to `value`.
---@param dim integer
---@param index taper.Tensor
---@param value number|boolean
---@return taper.Tensor
function Tensor:index_fill(dim, index, value)
  return scatter("index_fill", self, dim, expand_index("index_fill", self, dim, index), value, false)
end
composite.in_place("index_fill")

---For each position, int64 zeros with a 1 at that position, along a new last dimension of size `classes`.
---@param classes integer
---@return taper.Tensor
function Tensor:one_hot(classes)
  arguments.integer("one_hot", "the number of classes", classes)
  return scope.fuse(function()
    local checked = make(C.tp_check_index, pointer("one_hot", self), classes):unsqueeze(-1)
    return checked:eq(make(C.tp_iota, classes, arguments.device("one_hot", self:device()))):long()
  end)
end
