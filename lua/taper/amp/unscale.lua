-- amp.unscale_: checking and unscaling gradients without waiting for the device.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"

local C, peek = core.C, handle.peek

local unscale = {}

local MODES = { ieee = C.TP_UNSCALE_IEEE, saturating = C.TP_UNSCALE_SATURATING }

local slow = ffi.new("bool[1]")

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
  -- The list is anchored once, where handle.pointers would anchor each of thousands of gradients.
  local count = arguments.list("unscale_", "the gradients", grads)
  local pointers = handle.Pointers(count)
  for i = 1, count do
    pointers[i - 1] = peek("unscale_", grads[i])
  end
  core.anchor(grads)
  local found, inverse = handle.pointer("unscale_", found_inf), handle.pointer("unscale_", inv_scale)
  core.check(C.tp_unscale, count, pointers, found, inverse, MODES[mode], slow)
  if slow[0] then core.warn("unscale_: a gradient is strided or has 8 bits, so the list takes a slower path") end
end

return arguments.strict(unscale)
