-- Which products run on FP8 tensor cores, and how block formats of fewer bits get there.
local Cast = require "taper.precision.cast"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local formats = require "taper.precision.formats"
local operand = require "taper.amp.operand"

local C = core.C

local fp8 = {}

local function is_fp8(policy)
  local stored = policy and policy.cast and policy.cast.format.stored
  return stored == C.TP_E4M3 or stored == C.TP_E5M2
end

local function block_rows(policy)
  local cast = policy.cast
  if not cast.block then return 0 end
  local plain = not cast.tensor_scale and not cast.rule.whole and not (policy.reuse and not cast:is_symmetric())
  local rows, columns = unpack(cast.block)
  return plain and columns == C.TP_SCALE_BLOCK and (rows == 1 or rows == columns) and rows or nil
end

local function objection(a, b)
  if a.cast.format.stored == C.TP_E5M2 and b.cast.format.stored == C.TP_E5M2 then
    return "both operands of a product are e5m2"
  end
  local rows_a, rows_b = block_rows(a), block_rows(b)
  if not rows_a or not rows_b or (rows_a == 0) ~= (rows_b == 0) or math.min(rows_a, rows_b) > 1 then
    return "block scales must pair blocks of 1 x 128 with 1 x 128 or 128 x 128"
  end
end

local function available(x, blocks, why)
  if not arguments.on_gpu(x) then return false end
  if not why and x:dim() > 2 then why = "the product is batched" end
  if not why and not C.tp_has_fp8_products(arguments.device("linear", x:device()), blocks) then
    why = blocks and "block scales need compute capability 9.0 and cuBLAS 12.9"
      or "they need compute capability 9.0, or 8.9 and cuBLAS 12.1.3"
  end
  if why then core.warn("FP8 products are emulated in bfloat16, which is slower than FP8 tensor cores: %s", why) end
  return not why
end

---Whether a product of operands with these policies runs on FP8 tensor cores as they are.
---@param a taper.amp.Policy|false
---@param b taper.amp.Policy|false
---@param x taper.Tensor an operand
---@return boolean
function fp8.is_native(a, b, x)
  return a and b and is_fp8(a) and is_fp8(b) and available(x, a.cast.block ~= nil, objection(a, b)) or false
end

-- ---- Folding block scales into e4m3 ----

local FOLDED = Cast.new("fp8_products", formats.get("fp8_products", "e4m3"), { block = C.TP_SCALE_BLOCK })

---Whether e4m3 has the precision for the policy's values, which it then holds unless their range is too wide.
---@param policy taper.amp.Policy|false
---@return boolean
function fp8.can_fold(policy)
  local cast = policy and policy.cast
  if not (cast and cast.rule) then return false end
  return cast:significant_bits() <= 4 and not cast.tensor_scale and not cast.format.stored
end

---Values as e4m3 with one power of two for each 128 along the sum, and how many of them that changed.
---@param values taper.Tensor
---@return taper.amp.Factor, taper.Tensor
function fp8.fold(values)
  local rounded = FOLDED:round(values, {})
  local changed = (rounded.elements - rounded.scaled()):abs():gt(0):sum(nil, { dtype = "float32" })
  if available(values, true) then return operand.as_codes(FOLDED:round(values, { coded = true }), FOLDED), changed end
  return { data = FOLDED:values(rounded, "bfloat16", false) }, changed
end

return fp8
