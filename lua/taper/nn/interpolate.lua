-- Resizing signals, images and volumes, one dimension at a time.
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local tp = require "taper.tensor"

local nn = {}

local OP, SIZES = "interpolate", arguments.optional("number", "table")
local OPTIONS = { size = SIZES, scale_factor = SIZES, mode = "nearest", align_corners = false }

---How many dimensions each mode resizes; 0 for any number.
local MODES = { nearest = 0, linear = 1, bilinear = 2, bicubic = 2, trilinear = 3 }

local CUBIC = -0.75 -- PyTorch's slope at a distance of 1

---The weight of an input at a distance of at most 2 (Keys, 1981).
local function cubic(distance)
  local near = ((CUBIC + 2) * distance - (CUBIC + 3)) * distance:square() + 1
  return distance:le(1):where(near, CUBIC * (distance - 1) * (distance - 2):square())
end

---`step` is the distance between two outputs, measured in inputs.
local function resize(x, dim, size, step, options)
  local last, like = x:size(dim) - 1, { dtype = "float64", device = x:device() }
  local function pick(positions) return x:index_select(dim, positions:long():clamp(0, last)) end
  -- PyTorch finds the nearest input in float32, and at a tie that decides which it is.
  if options.mode == "nearest" then return pick(tp.arange(0, size, like):float() * step) end
  local at = tp.arange(0, size, like)
  at = options.align_corners and at * (last / math.max(size - 1, 1)) or (at + 0.5) * step - 0.5
  if options.mode ~= "bicubic" then at = at:clamp_min(0) end
  local before = at:floor()
  local share = (at - before):to(x:dtype())
  for _ = dim + 1, x:dim() do
    share = share:unsqueeze(-1)
  end
  if options.mode ~= "bicubic" then return pick(before):lerp(pick(before + 1), share) end
  local sum = 0
  for tap = -1, 2 do
    sum = sum + pick(before + tap) * cubic((share - tap):abs())
  end
  return sum
end

---Resizes the dimensions of `x` (batch, channels, ...) after the second, to `size` or by `scale_factor`; each is one
---number or a list. The `mode` is "nearest" (the default); "linear", "bilinear" or "trilinear" for one, two or three
---dimensions; or "bicubic" for two. With `align_corners` those map the first and last points onto each other.
---@param x taper.Tensor
---@param options {size?: integer|integer[], scale_factor?: number|number[], mode?: string, align_corners?: boolean}
---@return taper.Tensor
function nn.interpolate(x, options)
  options = arguments.options(OP, options, OPTIONS)
  local count, wanted = handle.Tensor.dim(x) - 2, arguments.choice(OP, "mode", options.mode, MODES)
  if count < 1 or wanted > 0 and (count ~= wanted or not x:is_floating_point()) then
    core.raise("%s: the mode %q does not fit %s %s", OP, options.mode, x:dtype(), arguments.shape_text(x))
  end
  if options.align_corners and wanted == 0 then core.raise('%s: align_corners is not for "nearest"', OP) end
  local given = options.size or options.scale_factor
  if not given or options.size and options.scale_factor then core.raise("%s: give either size or scale_factor", OP) end
  if type(given) == "table" and arguments.list(OP, "the sizes", given) ~= count then
    core.raise("%s: %d numbers do not fit the input %s", OP, #given, arguments.shape_text(x))
  end
  return tp.fuse(function()
    local y = x:is_floating_point() and composite.widen(x) or x
    for dim = 3, x:dim() do
      local number = type(given) == "table" and given[dim - 2] or given
      local factor = options.scale_factor and arguments.positive_number(OP, "scale_factor", number)
      local size = arguments.positive(OP, "each size", factor and math.floor(x:size(dim) * factor) or number)
      y = resize(y, dim, size, factor and 1 / factor or x:size(dim) / size, options)
    end
    return y:to(x:dtype())
  end)
end

return nn
