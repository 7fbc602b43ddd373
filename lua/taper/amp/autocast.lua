-- The dtype and the recipe that products run in.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local modes = require "taper.tensor.modes"

local C = core.C

local autocast = {}

table.insert(modes.replayed, "recipe")

local OPTIONS = { dtype = "bfloat16", recipe = arguments.OPTIONAL, enabled = true }
local ALLOWED = { [C.TP_FLOAT32] = true, [C.TP_BFLOAT16] = true, [C.TP_FLOAT16] = true }

---Calls `fn(...)` with autocast and recipes off.
---@param fn function
---@param ... any
---@return any ...
function autocast.without(fn, ...) return modes.with("autocast", -1, modes.with, "recipe", nil, fn, ...) end

local function finish(recipe, ...)
  if recipe and modes.get("recipe") ~= recipe then recipe:finish() end
  return ...
end

---Calls `fn(...)` with products, attention and layers' outputs in `dtype` (bfloat16 by default), whatever the weights'
---dtype; reductions and losses give float32. A `recipe` also rounds the operands of linears and convolutions.
---@param options {dtype?: taper.Dtype, recipe?: string|table|false, enabled?: boolean}
---@param fn function
---@param ... any
---@return any ...
function autocast.autocast(options, fn, ...)
  options = arguments.options("autocast", options, OPTIONS)
  local dtype = arguments.dtype("autocast", options.dtype)
  if not ALLOWED[dtype] then
    core.raise("autocast: the dtype must be float32, bfloat16 or float16, not %s", options.dtype)
  end
  if type(fn) ~= "function" and type(fn) ~= "table" then
    core.raise("autocast: expected a function after the options, got %s", arguments.describe(fn))
  end
  if not options.enabled then return autocast.without(fn, ...) end
  local recipe = options.recipe and require("taper.amp.recipe").resolve(options.recipe) or nil
  return finish(recipe, modes.with("autocast", dtype, modes.with, "recipe", recipe, fn, ...))
end

---The autocast dtype, or nil outside autocast.
---@return taper.Dtype?
function autocast.dtype() return arguments.dtype_names[core.modes.autocast] end

---The dtype of a layer's output for the input `x`. Autocast leaves float64 alone.
---@param x taper.Tensor
---@return taper.Dtype
function autocast.activation_dtype(x)
  local own = x:dtype()
  return own ~= "float64" and autocast.dtype() or own
end

return autocast
