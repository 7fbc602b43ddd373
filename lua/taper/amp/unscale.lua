-- amp.unscale_: checking and unscaling gradients without waiting for the device.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"

local C, peek = core.C, handle.peek

local unscale = {}

local MODES = { ieee = C.TP_UNSCALE_IEEE, saturating = C.TP_UNSCALE_SATURATING }

local slow = ffi.new("bool[1]")

-- One array serves every call: a new one for thousands of gradients would cost a step of the collector.
local pointers, room = handle.Pointers(0), 0

local function pointers_to(tensors, count)
  if count > room then
    pointers, room = handle.Pointers(count), count
  end
  for i = 1, count do
    pointers[i - 1] = peek("unscale_", tensors[i])
  end
  return pointers
end

---Unscales the first `count` of `pointers`, which `holder` keeps alive.
local function run(holder, count, found_inf, inv_scale, mode)
  core.anchor(holder)
  local found, inverse = handle.pointer("unscale_", found_inf), handle.pointer("unscale_", inv_scale)
  core.check(C.tp_unscale, count, pointers, found, inverse, mode, slow)
  if slow[0] then core.warn("unscale_: a gradient is strided or has 8 bits, so the list takes a slower path") end
end

---The list's length. Counting its keys is several times quicker than looking at them, which only a misfit needs.
local function length_of(grads)
  local keys = 0
  for _ in pairs(grads) do
    keys = keys + 1
  end
  return keys == #grads and keys or arguments.list("unscale_", "the gradients", grads)
end

---Multiplies each gradient by `inv_scale` in place, and sets `found_inf` to 1 if a value is infinite or NaN before or
---after; it never clears it. Both are one-element float32 tensors on the gradients' device. In the mode "saturating" it
---also reads and resets the overflow status of saturating casts, and on any fault leaves every gradient untouched.
---@param grads taper.Tensor[]
---@param found_inf taper.Tensor
---@param inv_scale taper.Tensor
---@param options? {mode?: "ieee"|"saturating"}
function unscale.unscale_(grads, found_inf, inv_scale, options)
  local mode = arguments.options("unscale_", options, { mode = "ieee" }).mode
  if not MODES[mode] then core.raise('unscale_: the mode must be "ieee" or "saturating", not %q', mode) end
  if type(grads) ~= "table" then
    core.raise("unscale_: expected a list of tensors, got %s", arguments.describe(grads))
  end
  local count = length_of(grads)
  pointers_to(grads, count)
  run(grads, count, found_inf, inv_scale, MODES[mode])
end

local NARROW = {}
for dtype in pairs(arguments.dtype_names) do
  NARROW[dtype] = dtype == C.TP_FLOAT16 or C.tp_dtype_size(dtype) == 1
end

---The same for the gradients of these parameters, with no handle made for each. If one has too narrow a dtype to be
---unscaled, it does nothing and gives that parameter's position. The time goes to cache misses, and short loops let
---more of them overlap.
---@param parameters taper.Tensor[]
---@param found_inf taper.Tensor
---@param inv_scale taper.Tensor
---@return integer?
function unscale.gradients_of(parameters, found_inf, inv_scale)
  local list, count = pointers_to(parameters, #parameters), 0
  for i = 0, #parameters - 1 do
    list[i] = C.tp_grad(list[i])
  end
  for i = 0, #parameters - 1 do
    local grad = list[i]
    if grad ~= nil then
      if NARROW[C.tp_layout_of(grad).stored] then return i + 1 end
      list[count], count = grad, count + 1
    end
  end
  run(parameters, count, found_inf, inv_scale, MODES.ieee)
end

return arguments.strict(unscale)
