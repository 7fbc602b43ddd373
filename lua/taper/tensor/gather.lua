-- Reading and writing at positions held in tensors. Such positions count from 0.
local core = require "taper.core"
local dims = require "taper.tensor.layout"
local handle = require "taper.tensor.handle"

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

---A copy with `source` added at `index` along `dim`.
---@param dim integer
---@param index taper.Tensor
---@param source taper.Operand
---@return taper.Tensor
function Tensor:scatter_add(dim, index, source) return scatter("scatter_add", self, dim, index, source, true) end
