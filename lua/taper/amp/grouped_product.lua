-- The grouped product of two rounded operands.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local groups = require "taper.tensor.groups"
local handle = require "taper.tensor.handle"
local operand = require "taper.amp.operand"

local C = core.C

local grouped_product = {}

local function pointer(x) return x and handle.pointer("grouped_matmul", x) or nil end

local function has_routine(rows, stack, dtype)
  return C.tp_has_grouped_product(pointer(rows), pointer(stack), arguments.dtype("grouped_matmul", dtype))
end

---Why these cannot be multiplied on FP8 tensor cores, if so.
---@param x taper.Tensor
---@param weight taper.Tensor
---@return string?
function grouped_product.fp8_objection(x, weight)
  if has_routine(x, weight, "e4m3") then return nil end
  return "grouped products need compute capability 9.0, and matrices whose sizes are multiples of 16"
end

---Block scales as the routine takes them: (blocks along the sum, all rows).
local function by_block(factor)
  local scale, rows = factor.scale, factor.data:size(-2)
  if factor.block_rows > 1 then scale = scale:repeat_interleave(factor.block_rows, -2):narrow(-2, 1, rows) end
  return scale:flatten(1, -2):t()
end

---The factor with a group's scale for each row among its `row_scales`.
local function with_row_scales(factor)
  local scale = factor.group_scale
  return scale and scale:size(2) > 1 and { data = factor.data, row_scales = scale:unsqueeze(3) } or factor
end

---What each group's sums are multiplied by, if anything.
local function joint_scale(a, b, ends)
  local joint
  for _, factor in ipairs({ a, b }) do
    local own = factor.group_scale or not factor.block_rows and factor.scale and factor.scale:expand({ #ends, 1 })
    joint = own and joint and joint * own or own or joint
  end
  return joint
end

---Multiplies float32 sums by the scales that the routine did not.
local function rescaled(y, a, b, ends, scale)
  local function of_rows(values)
    if y:dim() == 3 then return values end
    return values:index_select(1, groups.of_tiles(ends, 1, #y):clamp_max(#ends - 1)):squeeze(2)
  end
  if scale then y = y * of_rows(scale:unsqueeze(3)) end
  if a.row_scales then y = y * a.row_scales end
  return b.row_scales and y * of_rows(b.row_scales:transpose(-2, -1)) or y
end

local function in_float32(a, b) return operand.multiply({ data = a }, { data = b:transpose(2, 3) }, "float32") end

---Each group of `a` times the transpose of its own in `b`. The groups are rows of `a` if `b` is a stack, and otherwise
---columns of both.
---@param a taper.amp.Factor
---@param b taper.amp.Factor
---@param ends taper.Tensor
---@param dtype taper.Dtype
---@param fast? boolean as for operand.multiply
---@return taper.Tensor
function grouped_product.multiply(a, b, ends, dtype, fast)
  a, b = with_row_scales(a), with_row_scales(b)
  local left, right = b.data:dim() == 3 and a.data or a.data:t(), b.data:transpose(-2, -1)
  local coded = left:element_size() == 1
  local operands = (coded or left:dtype() == right:dtype()) and left:dtype() or "float32"
  local stack = right:dim() == 3 and right or right:narrow(1, 1, 1):expand({ #ends, left:size(2), right:size(2) })
  local scale = joint_scale(a, b, ends)
  if not (coded or has_routine(left, stack, operands)) then
    return rescaled(groups.composed_product(left, right, ends, in_float32), a, b, ends, scale):to(dtype)
  end
  local function product(sums, scales)
    local from, to = arguments.dtype("grouped_matmul", operands), arguments.dtype("grouped_matmul", sums)
    return handle.make(C.tp_grouped_product, pointer(left), pointer(right), pointer(ends), from, to, scales)
  end
  if a.row_scales or b.row_scales or scale and not arguments.on_gpu(left) then
    return rescaled(product("float32", nil), a, b, ends, scale):to(dtype)
  end
  local a_blocks, b_blocks = a.block_rows and by_block(a), b.block_rows and by_block(b)
  local scales = ffi.new("tp_grouped_scales", pointer(scale), pointer(a_blocks), pointer(b_blocks), fast or false)
  return product(dtype, scales)
end

return grouped_product
