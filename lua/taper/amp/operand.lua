-- An operand of a product once it has been rounded, in the form that the product takes, and the product of two.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local packing = require "taper.precision.packing"
local views = require "taper.tensor.views"

local C = core.C

local operand = {}

---A matrix, or a batch of them, whose rows run along the sum. It stands for `data` times its scales.
---@class taper.amp.Factor
---@field data taper.Tensor values, or FP8 codes
---@field scale? taper.Tensor a scalar; or with `block_rows`, one for each block of so many rows x 128
---@field block_rows? integer
---@field group_scale? taper.Tensor (groups, 1) or (groups, rows), in a grouped product
---@field row_scales? taper.Tensor (..., rows, 1), applied to the float32 sums
---@field packed? table<string, taper.Tensor> in place of all those, until operand.unpacked
---@field unpack? fun(packed: table<string, taper.Tensor>): taper.amp.Factor

---A rounded matrix as values for an ordinary product. A scale stays outside if the values are exact only without it
---and it does not change along the sum.
---@param rounded taper.Rounded
---@param policy taper.amp.Policy
---@param dtype taper.Dtype for a format that is a function
---@return taper.amp.Factor
function operand.as_values(rounded, policy, dtype)
  local cast, parts, tiling = assert(policy.cast), rounded.parts, rounded.tiling
  local carrier = policy.carrier or cast.format.carrier or dtype
  if not tiling then
    if parts.scale and policy.folds then
      local scale = modes.with("exact", true, cast.multiplier, cast, parts) -- so an optimiser's kernel may take it
      return { data = (rounded.elements:float() * scale):to(carrier) }
    end
    local scale = cast:multiplier(parts)
    return { data = rounded.elements:float():to(carrier), scale = scale and scale:view({}) }
  end
  if not cast.rule then return { data = cast:values(rounded, policy.carrier or dtype, false) } end
  local factor = { scale = cast:tensor_multiplier(parts) }
  local per_row = cast.block[1] == 1 and not policy.reuse
  local outside = cast.block[2] == math.huge and (per_row or cast.block[1] == math.huge)
  if outside and not cast.rule.whole and cast:carrier() == "float32" and parts.scale:numel() > 0 then
    factor.row_scales = cast:multiplier(parts)
    rounded = arguments.merged(rounded, { parts = arguments.merged(parts, { scale = 1 }) })
  end
  factor.data = cast:values(rounded, factor.row_scales and carrier or policy.carrier or cast:carrier(), false)
  return factor
end

---A matrix that was rounded to FP8 codes, for FP8 tensor cores.
---@param rounded taper.Rounded
---@param cast taper.Cast
---@return taper.amp.Factor
function operand.as_codes(rounded, cast)
  local scale = cast:multiplier(rounded.parts)
  if not rounded.tiling then return { data = rounded.elements, scale = scale and scale:view({}) } end
  local codes = rounded.tiling:join(rounded.elements:view("uint8")):view(rounded.elements:dtype())
  return { data = codes, scale = scale, block_rows = cast.block[1] }
end

---@param factor taper.amp.Factor
---@return taper.amp.Factor
function operand.transpose(factor)
  local scale = factor.scale
  if factor.block_rows then scale = assert(scale):transpose(-2, -1) end
  return arguments.merged(factor, { data = factor.data:transpose(-2, -1), scale = scale })
end

local function joined_data(list, dim)
  local dtype = list[1]:dtype()
  if list[1]:element_size() > 1 then return views.cat(list, dim) end
  for i, codes in ipairs(list) do
    list[i] = codes:view("uint8")
  end
  return views.cat(list, dim):view(dtype)
end

---The factor of a matrix from those of its parts along `dim`, which have block scales or share one scale.
---@param factors taper.amp.Factor[]
---@param dim integer
---@return taper.amp.Factor
function operand.joined(factors, dim)
  local first, data, scales = factors[1], {}, {}
  if not factors[2] then return first end
  for i, factor in ipairs(factors) do
    data[i], scales[i] = factor.data, factor.block_rows and factor.scale:t()
  end
  local scale = first.block_rows and views.cat(scales, -3 - dim):t() or first.scale -- as the product lays them out
  return { data = joined_data(data, dim), scale = scale, block_rows = first.block_rows }
end

---A rounded matrix at its true size, which `finish` turns into a factor when it is needed.
---@param rounded taper.Rounded
---@param cast taper.Cast
---@param finish fun(rounded: taper.Rounded): taper.amp.Factor
---@return taper.amp.Factor
function operand.packed(rounded, cast, finish)
  local layout = { cast = cast, tiling = rounded.tiling, counts = packing.part_counts(rounded) }
  layout.columns = rounded.tiling and rounded.tiling.shape[#rounded.tiling.shape] or rounded.elements:size(-1)
  local function unpack(packed) return finish(packing.unpack(layout, packed)) end
  ---@diagnostic disable-next-line: missing-fields
  return { packed = packing.pack(cast, rounded), unpack = unpack }
end

---@param factor taper.amp.Factor
---@return taper.amp.Factor
function operand.unpacked(factor) return factor.packed and factor.unpack(factor.packed) or factor end

local function in_core(factor)
  local scale = factor.scale and handle.pointer("product", factor.scale) or nil
  return ffi.new("tp_factor", handle.pointer("product", factor.data), scale, factor.block_rows or 0)
end

local function product(a, b, dtype, bias, fast)
  local added = bias and handle.pointer("product", bias) or nil
  return handle.make(C.tp_scaled_product, in_core(a), in_core(b), added, arguments.dtype("product", dtype), fast)
end

---`a` times the transpose of `b`.
---@param a taper.amp.Factor
---@param b taper.amp.Factor
---@param dtype taper.Dtype
---@param bias? taper.Tensor
---@param fast? boolean FP8 tensor cores may accumulate with fewer bits
---@return taper.Tensor
function operand.multiply(a, b, dtype, bias, fast)
  if not (a.row_scales or b.row_scales) then return product(a, b, dtype, bias, fast or false) end
  local y = product(a, b, "float32", nil, fast or false)
  if a.row_scales then y = y * a.row_scales end
  if b.row_scales then y = y * b.row_scales:transpose(-2, -1) end
  return (bias and y + bias or y):to(dtype)
end

return operand
