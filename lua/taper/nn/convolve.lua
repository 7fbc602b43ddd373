-- How a checked convolution is computed, with the channels last.
--
-- The core's routine reads the images as they are, and serves wherever it can. A recipe that rounds each element by
-- itself has its operands rounded first. One whose rounding depends on a product's rows, as blocks do, needs those rows
-- in memory, so it gets the convolution as a linear map over unfolded windows. So does a GPU without cuDNN.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local autocast = require "taper.amp.autocast"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local layout = require "taper.tensor.layout"
local linear = require "taper.amp.linear"
local modes = require "taper.tensor.modes"
local product = require "taper.tensor.product"
local tp = require "taper.tensor"
local windows = require "taper.nn.windows"

local C, pointer = core.C, handle.pointer

local convolve = {}

---A transposed convolution goes from windows to an image.
---@class taper.nn.ConvShape
---@field geometry taper.nn.Geometry
---@field groups integer
---@field image integer[]
---@field counts integer[] of windows
---@field transposed boolean

-- ---- Directly ----

---The core's description, and the parts that stand for the layer's input and output.
local function describe(op, shape, x, weight)
  local geometry, channels = shape.geometry, weight:size(-1) * shape.groups
  for _, size in ipairs({ x:size(1), channels, weight:size(1), unpack(shape.image) }) do
    if size >= 2 ^ 31 then core.raise("%s: sizes must be below 2^31, not %d", op, size) end
  end
  local c = ffi.new("tp_convolution", #shape.image, x:size(1), channels, weight:size(1), shape.groups, shape.image,
    geometry.kernel, geometry.stride, geometry.padding, geometry.dilation)
  local input, output = C.TP_IMAGES, C.TP_FEATURES
  return { op = op, c = c, input = shape.transposed and output or input, output = shape.transposed and input or output }
end

---Why the device cannot compute a part that this call may need; nil if it can.
local function obstacle(described, x, weight)
  local dtype = arguments.dtype(described.op, autocast.activation_dtype(x))
  local parts, learning = { described.output }, core.modes.grad or modes.get("journal")
  parts[#parts + 1] = learning and x.requires_grad and described.input or nil
  parts[#parts + 1] = learning and weight.requires_grad and C.TP_WEIGHT or nil
  for _, part in ipairs(parts) do
    local status = C.tp_check_convolution(described.c, part, dtype, arguments.device(described.op, x:device()))
    if status == C.TP_UNAVAILABLE then return ffi.string(C.tp_last_error()) end
    if status ~= C.TP_OK then core.fail() end
  end
end

---One part from the other two, which `operands` holds by part.
local function compute(described, part, operands, bias, dtype)
  local op, given = described.op, {}
  for other = C.TP_IMAGES, C.TP_FEATURES do
    given[#given + 1] = other ~= part and pointer(op, operands[other]) or nil
  end
  local code = dtype and arguments.dtype(op, dtype) or -1
  return handle.make(C.tp_convolve, described.c, part, given[1], given[2], bias and pointer(op, bias) or nil, code)
end

---Each operand is rounded as a matrix, and the three products of a linear map are the three parts.
local function rounded(site, described, shape, x, weight, bias)
  local input, output = described.input, described.output
  local result_shape = { x:size(1), unpack(shape.transposed and shape.image or shape.counts) }
  result_shape[#result_shape + 1] = shape.transposed and described.c.channels or described.c.filters
  local shapes = { [input] = x:shape(), [C.TP_WEIGHT] = weight:shape(), [output] = result_shape }
  local products = { forward = { output, input, C.TP_WEIGHT }, input_grad = { input, output, C.TP_WEIGHT } }
  products.weight_grad = { C.TP_WEIGHT, output, input }
  local weight_sums = autocast.activation_dtype(x) == "bfloat16" and "bfloat16" or "float32" -- as without a recipe
  local function as_matrix(part, y) return part == C.TP_WEIGHT and y:flatten(2) or y:flatten(1, -2) end

  local function multiply(name, a, b, dtype, added)
    local part, left, right = unpack(products[name])
    local operands = {
      [left] = (name == "weight_grad" and a.data:t() or a.data):reshape(shapes[left]),
      [right] = (name == "forward" and b.data or b.data:t()):reshape(shapes[right]),
    }
    local scale = a.scale and b.scale and a.scale * b.scale or a.scale or b.scale
    local sums = name == "weight_grad" and weight_sums or scale and "float32" or dtype
    if not scale then return as_matrix(part, compute(described, part, operands, added, sums)):to(dtype) end
    local y = compute(described, part, operands, nil, sums):float() * scale
    return as_matrix(part, added and y + added or y):to(dtype)
  end
  return linear.bilinear(site, as_matrix(input, x), weight:flatten(2), bias, multiply):view(result_shape)
end

-- ---- Unfolded ----

local function unfolded(site, shape, x, weight, bias)
  local groups, batch, channels = shape.groups, x:size(1), weight:size(-1)
  local taps = windows.taps(shape.geometry, shape.image, shape.counts, x:device())
  local count, size = unpack(taps.index:shape())
  local inside = taps.valid:unsqueeze(3)
  local matrices = weight:reshape({ groups, weight:size(1) / groups, size * channels })

  local function by_groups(rows, matrix) -- (groups, rows, in) and (groups, out, in)
    if not site then
      return handle.make(C.tp_matmul, pointer("convolution", rows), pointer("convolution", matrix:transpose(2, 3)))
    end
    if groups > 1 then return linear.apply(site, rows, matrix, nil, weight) end
    return linear.apply(site, rows[1], matrix[1], nil, weight):unsqueeze(1)
  end
  local y
  if shape.transposed then
    local rows = x:reshape({ batch * count, groups, matrices:size(2) }):transpose(1, 2)
    local patches = by_groups(rows, matrices:transpose(2, 3)):unflatten(3, { size, channels }):movedim(1, 3)
    patches = inside:where(patches:reshape({ batch, count, size, groups * channels }), 0):flatten(2, 3)
    y = tp.zeros({ batch, layout.product(shape.image), groups * channels }, composite.like(patches))
    y = y:index_add(2, taps.index:flatten(), patches):unflatten(2, shape.image)
  else
    local patches = inside:where(windows.read(x, taps), 0):view({ batch * count, size, groups, channels })
    y = by_groups(patches:movedim(3, 1):flatten(3), matrices):transpose(1, 2)
    y = y:reshape({ batch, count, weight:size(1) }):unflatten(2, shape.counts)
  end
  return bias and (y + bias):to(y:dtype()) or y
end

-- ---- Choosing ----

---@param op string
---@param shape taper.nn.ConvShape
---@param x taper.Tensor (batch, sizes..., channels)
---@param weight taper.Tensor as the layer has it
---@param bias? taper.Tensor
---@return taper.Tensor (batch, sizes..., channels)
function convolve.apply(op, shape, x, weight, bias)
  local site = product.site_for(x, weight)
  weight = weight:movedim(2, -1)
  local described = describe(op, shape, x, weight)
  local by_rows = site and not site:rounds_by_element()
  local why = not by_rows and obstacle(described, x, weight)
  if why then core.warn("%s copies its windows, which is slower and larger. cuDNN cannot serve: %s", op, why) end
  if by_rows or why then return tp.fuse(unfolded, site, shape, x, weight, bias) end
  if site then return rounded(site, described, shape, x, weight, bias) end
  return compute(described, described.output, { [described.input] = x, [C.TP_WEIGHT] = weight }, bias)
end

return convolve
