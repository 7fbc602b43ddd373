-- Ops that rearrange, repeat and pad, composed from views and copies.
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local dims = require "taper.tensor.layout"
local handle = require "taper.tensor.handle"
local scope = require "taper.tensor.scope"
local views = require "taper.tensor.views"

local raise = core.raise

---@class taper.Tensor
local Tensor = handle.Tensor

local shapes = {}

---The transpose of a matrix; a vector or a scalar stays as it is.
---@return taper.Tensor
function Tensor:t()
  if self:dim() > 2 then raise("t: expected at most 2 dimensions, got %d; use transpose", self:dim()) end
  return self:dim() == 2 and self:transpose(1, 2) or self
end

---Drops the dimensions of size 1 among those given, or all of them.
---@param dim? integer|integer[]
---@return taper.Tensor
function Tensor:squeeze(dim)
  local mask, shape = dims.mask("squeeze", self, dim), {}
  for d, size in ipairs(self:shape()) do
    if size ~= 1 or not dims.has(mask, d) then shape[#shape + 1] = size end
  end
  return self:view(shape)
end

---Merges the dimensions from `first` to `last`; by default all.
---@param first? integer
---@param last? integer
---@return taper.Tensor
function Tensor:flatten(first, last)
  if self:dim() == 0 then return self:view({ 1 }) end
  first, last = dims.position("flatten", self, first or 1), dims.position("flatten", self, last or -1)
  if first > last then raise("flatten: dimension %d comes after dimension %d", first, last) end
  local shape = self:shape()
  return self:reshape(dims.spliced(shape, first, last, { dims.product(shape, first, last) }))
end

---Splits one dimension into several; one size may be -1.
---@param dim integer
---@param sizes integer[]
---@return taper.Tensor
function Tensor:unflatten(dim, sizes)
  dim = dims.position("unflatten", self, dim)
  arguments.sizes("unflatten", sizes)
  local size, known, parts = self:size(dim), math.abs(dims.product(sizes)), {}
  for i, part in ipairs(sizes) do
    parts[i] = part == -1 and size / known or part
  end
  if dims.product(parts) ~= size or size % math.max(known, 1) ~= 0 then
    raise("unflatten: sizes (%s) do not make up a dimension of size %d", table.concat(sizes, ", "), size)
  end
  return self:view(dims.spliced(self:shape(), dim, dim, parts))
end

---Moves one dimension to another place, keeping the others in order.
---@param from integer
---@param to integer
---@return taper.Tensor
function Tensor:movedim(from, to)
  local order = {}
  for d = 1, self:dim() do
    order[d] = d
  end
  local moved = table.remove(order, dims.position("movedim", self, from))
  table.insert(order, dims.position("movedim", self, to), moved)
  return self:permute(order)
end

---A view with the shape of `other`.
---@param other taper.Tensor
---@return taper.Tensor
function Tensor:view_as(other) return self:view(Tensor.shape(other)) end

---Reshapes to the shape of `other`.
---@param other taper.Tensor
---@return taper.Tensor
function Tensor:reshape_as(other) return self:reshape(Tensor.shape(other)) end

---Expands to the shape of `other`.
---@param other taper.Tensor
---@return taper.Tensor
function Tensor:expand_as(other) return self:expand(Tensor.shape(other)) end

---The list of slices along `dim` (1 by default), without that dimension.
---@param dim? integer
---@return taper.Tensor[]
function Tensor:unbind(dim)
  dim = dims.position("unbind", self, dim or 1)
  local parts = self:size(dim) > 0 and self:split(1, dim) or {}
  for i, part in ipairs(parts) do
    parts[i] = part:squeeze(dim)
  end
  return parts
end

---`x`, or a copy if its elements overlap, since as_strided has no gradient for those.
local function without_overlap(x) return x.requires_grad and x:overlaps() and x:clone() or x end

---A view of the elements whose position in `dim2` is that in `dim1` plus `offset`, as a new last dimension.
---@param offset? integer 0 by default
---@param dim1? integer 1 by default
---@param dim2? integer 2 by default
---@return taper.Tensor
function Tensor:diagonal(offset, dim1, dim2)
  offset = arguments.integer("diagonal", "the offset", offset or 0)
  dim1, dim2 = dims.position("diagonal", self, dim1 or 1), dims.position("diagonal", self, dim2 or 2)
  if dim1 == dim2 then raise("diagonal: the two dimensions must differ") end
  local x = without_overlap(self)
  local down, right, shape, strides = math.max(-offset, 0), math.max(offset, 0), {}, {}
  for d = 1, x:dim() do
    if d ~= dim1 and d ~= dim2 then
      shape[#shape + 1], strides[#shape + 1] = x:size(d), x:stride(d)
    end
  end
  local length = math.max(0, math.min(x:size(dim1) - down, x:size(dim2) - right))
  shape[#shape + 1], strides[#shape + 1] = length, x:stride(dim1) + x:stride(dim2)
  local skipped = length > 0 and down * x:stride(dim1) + right * x:stride(dim2) or 0
  return x:as_strided(shape, strides, x:storage_offset() + skipped)
end

---A view of the windows of `size` positions along `dim`, `step` apart, each as a new last dimension.
---@param dim integer
---@param size integer
---@param step integer
---@return taper.Tensor
function Tensor:unfold(dim, size, step)
  dim = dims.position("unfold", self, dim)
  local spare = self:size(dim) - arguments.integer("unfold", "the size", size)
  if size < 0 or spare < 0 or arguments.integer("unfold", "the step", step) < 1 then
    raise("unfold: windows of %d, %d apart, do not fit a dimension of size %d", size, step, self:size(dim))
  end
  local x = without_overlap(self)
  local shape, strides = x:shape(), x:stride()
  shape[#shape + 1], strides[#shape + 1] = size, strides[dim]
  shape[dim], strides[dim] = math.floor(spare / step) + 1, strides[dim] * step
  return x:as_strided(shape, strides)
end

---A vector as the diagonal of a square matrix, or a copy of a matrix's diagonal.
---@param offset? integer above the main diagonal if positive
---@return taper.Tensor
function Tensor:diag(offset)
  if self:dim() == 2 then return self:diagonal(offset):clone() end
  if self:dim() ~= 1 then raise("diag: expected 1 or 2 dimensions, got %d", self:dim()) end
  local size = self:size(1) + math.abs(arguments.integer("diag", "the offset", offset or 0))
  local matrix = create.zeros({ size, size }, composite.like(self))
  matrix:diagonal(offset):copy_(self)
  return matrix
end

-- ---- Repeating ----

local function count_of(op, count)
  if arguments.integer(op, "a count", count) < 0 then raise("%s: a count must not be negative, got %d", op, count) end
  return count
end

---A copy with each dimension repeated; the counts line up with the last dimensions.
---@param counts integer[]
---@return taper.Tensor
function Tensor:tile(counts)
  local rank = math.max(arguments.sizes("tile", counts), self:dim())
  return scope.fuse(function()
    local x, shape = self, self:shape()
    for _ = #shape + 1, rank do
      table.insert(shape, 1, 1)
    end
    for d = 1, rank do
      local count = count_of("tile", counts[d - rank + #counts] or 1)
      if count ~= 1 then
        local outer, inner = dims.product(shape, 1, d - 1), dims.product(shape, d)
        x = x:reshape({ outer, 1, inner }):expand({ outer, count, inner })
        shape[d] = shape[d] * count
      end
    end
    return x:clone():view(shape)
  end)
end

---A copy with each position along `dim` repeated `count` times in a row. With no dimension it is flattened first.
---@param count integer
---@param dim? integer
---@return taper.Tensor
function Tensor:repeat_interleave(count, dim)
  if dim == nil then return self:flatten():repeat_interleave(count, 1) end
  dim, count = dims.position("repeat_interleave", self, dim), count_of("repeat_interleave", count)
  local shape = self:shape()
  local repeated = self:unsqueeze(dim + 1):expand(dims.spliced(shape, dim + 1, dim, { count }))
  return repeated:clone():view(dims.spliced(shape, dim, dim, { shape[dim] * count }))
end

---Joins tensors of one shape along a new dimension (1 by default).
---@param list taper.Tensor[]
---@param dim? integer
---@return taper.Tensor
function shapes.stack(list, dim)
  if arguments.list("stack", "the tensors", list) == 0 then raise("stack: expected a list of at least one tensor") end
  dim = dims.one("stack", list[1], dim or 1, 1) + 1
  local parts, shape = {}, arguments.shape_text(list[1])
  for i, x in ipairs(list) do
    handle.peek("stack", x)
    if arguments.shape_text(x) ~= shape then
      raise("stack: tensor %d has shape %s, but the first has %s", i, arguments.shape_text(x), shape)
    end
    parts[i] = x:unsqueeze(dim)
  end
  return views.cat(parts, dim)
end

-- ---- Shifting and padding ----

---A copy with the elements moved `shift` places along `dim`, wrapping round; or by lists of both. With no dimension,
---as if flattened.
---@param shift integer|integer[]
---@param dim? integer|integer[]
---@return taper.Tensor
function Tensor:roll(shift, dim)
  if dim == nil then return self:flatten():roll(shift, 1):view_as(self) end
  local shifts, along = dims.listed("roll", "the shifts", shift), dims.listed("roll", "the dimensions", dim)
  if #shifts ~= #along then raise("roll: %d shifts but %d dimensions", #shifts, #along) end
  return scope.fuse(function()
    local x = self
    for i, d in ipairs(along) do
      local size = self:size(dims.position("roll", self, d))
      local moved = arguments.integer("roll", "the shift", shifts[i]) % math.max(size, 1)
      local parts = x:split({ size - moved, moved }, d)
      x = views.cat({ parts[2], parts[1] }, d)
    end
    return x
  end)
end

---For each mode: the `count` positions that go before the start, or with `far` after the end; and the most it allows.
local BORDERS = {
  constant = function(x, dim, count, _, value)
    return create.full(dims.spliced(x:shape(), dim, dim, { count }), value, composite.like(x))
  end,
  replicate = function(x, dim, count, far)
    return x:narrow(dim, far and -1 or 1, 1):expand(dims.spliced(x:shape(), dim, dim, { count }))
  end,
  reflect = function(x, dim, count, far) return x:narrow(dim, far and -count - 1 or 2, count):flip(dim) end,
  circular = function(x, dim, count, far) return x:narrow(dim, far and 1 or -count, count) end,
}

local function pad_dimension(x, dim, before, after, options)
  local size, border = x:size(dim), BORDERS[options.mode]
  local kept = size + math.min(before, 0) + math.min(after, 0)
  local most = ({ reflect = size - 1, circular = size })[options.mode] or math.huge
  if kept < 0 or math.max(before, after) > most then
    raise("pad: %d and %d do not fit a dimension of size %d in mode %s", before, after, size, options.mode)
  end
  local parts = { x:narrow(dim, 1 - math.min(before, 0), kept) }
  if before > 0 then table.insert(parts, 1, border(x, dim, before, false, options.value)) end
  if after > 0 then table.insert(parts, border(x, dim, after, true, options.value)) end
  return views.cat(parts, dim)
end

---A copy with positions added: `widths` is {before, after} for the last dimension, then for the one before it, and so
---on. A negative width crops.
---@param widths integer[]
---@param options? {mode?: "constant"|"replicate"|"reflect"|"circular", value?: number}
---@return taper.Tensor
function Tensor:pad(widths, options)
  options = arguments.options("pad", options, { mode = "constant", value = 0 })
  arguments.choice("pad", "mode", options.mode, BORDERS)
  if options.mode ~= "constant" and options.value ~= 0 then raise('pad: only the mode "constant" takes a value') end
  if arguments.sizes("pad", widths) % 2 ~= 0 or #widths > 2 * self:dim() then
    raise("pad: expected two widths for each of at most %d dimensions, got %d", self:dim(), #widths)
  end
  return scope.fuse(function()
    local x = #widths == 0 and self:clone() or self
    for i = 1, #widths / 2 do
      x = pad_dimension(x, self:dim() + 1 - i, widths[2 * i - 1], widths[2 * i], options)
    end
    return x
  end)
end

return shapes
