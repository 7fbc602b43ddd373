-- An operand of a product after its policy has rounded it, and the product of two such factors.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local handle = require "taper.tensor.handle"
local scales = require "taper.precision.scales"

local C = core.C

local factor = {}

---A matrix whose rows run along the summed dimension. It stands for `data` times `inverse`.
---@class taper.amp.Factor
---@field data taper.Tensor values, or codes
---@field inverse? taper.Tensor of the scale: a scalar, or a matrix with one for each block
---@field coded? boolean whether `data` holds codes

---@alias taper.amp.Observer fun(source: taper.Tensor, scale: taper.Operand?, rounded: taper.Tensor)

local function with_blocks(matrix, policy, fn)
  if not policy.block then return fn(matrix) end
  return scales.from_blocks(fn(scales.to_blocks(matrix, policy.block)), matrix:shape())
end

---Rounds a matrix, to codes if `coded`.
---@param x taper.Tensor
---@param policy taper.amp.Policy
---@param scale? taper.Tensor|number a fixed or delayed one; else the policy may take one from `x`
---@param coded boolean
---@param observe? taper.amp.Observer
---@return taper.amp.Factor
function factor.round(x, policy, scale, coded, observe)
  local format = policy.format
  local data = with_blocks(x, policy, function(source)
    if policy.scaling == "current" or policy.block then
      scale = scales.from_amax(scales.amax(source, policy.block and { 2, 4 }), policy.target, policy.rule)
    end
    local applied = not policy.stored and scale or nil
    local rounded = (coded and format.encode or format.round)(format, source, applied, policy.cast)
    if observe then observe(source, applied, coded and format:decode(rounded) or rounded) end
    return rounded
  end)
  if type(scale) == "number" then scale = create.full({}, scale, { device = x:device() }) end
  local inverse = scale and scale:reciprocal():view(policy.block and { scale:size(1), scale:size(3) } or {})
  return { data = data, inverse = inverse, coded = coded }
end

---The factor as values that an ordinary product takes, with the scale undone if that is exact or cannot wait.
---@param rounded taper.amp.Factor
---@param policy taper.amp.Policy
---@return taper.amp.Factor
function factor.widen(rounded, policy)
  local format, inverse = policy.format, rounded.inverse
  local values = rounded.coded and format:decode(rounded.data) or rounded.data
  if not inverse or not (policy.folds or policy.block) then
    return { data = values:to(format.carrier), inverse = inverse }
  end
  if policy.block then inverse = inverse:unsqueeze(2):unsqueeze(4) end
  local dtype = policy.folds and format.carrier or "float32"
  return { data = with_blocks(values, policy, function(scaled) return (scaled * inverse):to(dtype) end) }
end

---Whether the rounded matrix, transposed, is what rounding its transpose would give.
---@param policy taper.amp.Policy|false
---@return boolean
function factor.transposes(policy) return not (policy and policy.block) or policy.block[1] == policy.block[2] end

---@param rounded taper.amp.Factor
---@return taper.amp.Factor
function factor.transpose(rounded)
  local inverse = rounded.inverse
  if inverse and inverse:dim() == 2 then inverse = inverse:t() end
  return { data = rounded.data:t(), inverse = inverse, coded = rounded.coded }
end

local function in_core(of, policy)
  local scale = of.inverse and handle.pointer("product", of.inverse) or nil
  local block_rows = of.coded and policy.block and policy.block[1] or 0
  return ffi.new("tp_factor", handle.pointer("product", of.data), scale, block_rows)
end

---`a` times the transpose of `b`.
---@param a taper.amp.Factor
---@param b taper.amp.Factor
---@param policies (taper.amp.Policy|false)[] theirs
---@param dtype taper.Dtype
---@param bias? taper.Tensor
---@param fast? boolean FP8 tensor cores may accumulate with fewer bits
---@return taper.Tensor
function factor.multiply(a, b, policies, dtype, bias, fast)
  return handle.make(
    C.tp_scaled_product,
    in_core(a, policies[1]),
    in_core(b, policies[2]),
    bias and handle.pointer("product", bias) or nil,
    arguments.dtype("product", dtype),
    fast or false
  )
end

return factor
