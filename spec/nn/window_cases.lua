-- Convolutions and pools that the specs run, each with PyTorch's call. A line has the function, the shapes of the input
-- and of the weight (for a pool, its kernel), and the options. `large` ones are cut into several units on the CPU.
local arguments = require "taper.internal.arguments"
local tp = require "taper"

local LINES = {
  { "conv1d", { 2, 3, 9 }, { 4, 3, 3 }, {} },
  { "conv1d", { 2, 4, 11 }, { 4, 1, 4 }, { padding = 3, groups = 4 } },
  { "conv1d", { 4, 10 }, { 6, 2, 2 }, { stride = 3, dilation = 2, groups = 2 } },
  { "conv2d", { 2, 3, 7, 6 }, { 5, 3, 3, 3 }, { padding = 1 } },
  { "conv2d", { 2, 4, 7, 6 }, { 6, 2, 3, 2 }, { stride = { 2, 1 }, padding = { 1, 2 }, dilation = 2, groups = 2 } },
  { "conv2d", { 1, 3, 5, 5 }, { 6, 1, 3, 3 }, { padding = 1, stride = 2, groups = 3 } },
  { "conv2d", { 3, 8, 6, 6 }, { 16, 8, 1, 1 }, { stride = 2 } },
  { "conv2d", { 2, 3, 13, 12 }, { 8, 3, 7, 7 }, { stride = 2, padding = 3 } },
  { "conv2d", { 2, 3, 9, 9 }, { 8, 3, 4, 2 }, { stride = { 4, 3 } } },
  { "conv2d", { 1, 1, 1, 1 }, { 1, 1, 3, 3 }, { padding = 4, stride = 2 } },
  { "conv2d", { 0, 2, 4, 4 }, { 3, 2, 3, 3 }, {} },
  { "conv3d", { 2, 2, 4, 5, 3 }, { 3, 2, 2, 3, 2 }, { padding = { 1, 0, 1 }, stride = { 2, 1, 1 } } },
  { "conv3d", { 1, 4, 5, 3, 5 }, { 4, 2, 2, 1, 3 }, { dilation = { 3, 1, 2 }, groups = 2 } },
  { "conv_transpose1d", { 2, 3, 5 }, { 3, 2, 4 }, { stride = 2, padding = 1 } },
  { "conv_transpose1d", { 2, 4 }, { 2, 3, 2 }, { dilation = 3, output_padding = 2 } },
  { "conv_transpose2d", { 2, 4, 3, 4 }, { 4, 3, 3, 2 }, { stride = { 2, 3 }, output_padding = { 1, 2 }, groups = 2 } },
  { "conv_transpose2d", { 1, 3, 4, 4 }, { 3, 1, 3, 3 }, { stride = 2, padding = 1, groups = 3 } },
  { "conv_transpose2d", { 0, 2, 3, 3 }, { 2, 2, 2, 2 }, { stride = 2 } },
  { "conv_transpose3d", { 2, 2, 2, 3, 2 }, { 2, 3, 2, 2, 3 }, { stride = 2, padding = { 0, 1, 1 } } },
  { "conv1d", { 1, 8, 9001 }, { 8, 8, 5 }, { stride = 2, padding = 7, dilation = 3 }, large = true },
  { "conv2d", { 3, 96, 41, 23 }, { 8, 96, 3, 3 }, { padding = 1 }, large = true },
  { "conv2d", { 19, 16, 21, 20 }, { 16, 1, 5, 5 }, { stride = 2, padding = 2, groups = 16 }, large = true },
  { "conv_transpose3d", { 2, 8, 21, 9, 8 }, { 8, 20, 3, 2, 2 }, { stride = { 2, 1, 1 }, groups = 2 }, large = true },
  { "max_pool2d", { 2, 3, 7, 6 }, 3, { stride = 2, padding = 1 } },
  { "max_pool2d", { 3, 7, 5 }, { 2, 2 }, {} },
  { "max_pool2d", { 1, 2, 6, 7 }, 5, { stride = 1, padding = 2 } },
  { "max_pool2d", { 0, 2, 4, 4 }, 2, {} },
  { "avg_pool2d", { 2, 3, 7, 6 }, { 2, 3 }, { stride = 1, padding = 1 } },
  { "avg_pool2d", { 2, 2, 8, 9 }, 2, { stride = 3 } },
  { "avg_pool2d", { 1, 2, 7, 7 }, 7, { stride = 1, padding = 2 } },
}

local function python(value) return type(value) == "table" and "(" .. table.concat(value, ", ") .. ")" or value end

local cases = {}

for i, line in ipairs(LINES) do
  local name, input, weight, options = unpack(line)
  local pools, keywords = name:find("pool"), ""
  for _, key in ipairs(arguments.sorted_keys(options)) do
    keywords = ("%s, %s=%s"):format(keywords, key, python(options[key]))
  end
  local case = { pools = pools, large = line.large, empty = input[1] == 0, options = options }
  case.torch = ("F.%s(x, %s%s)"):format(name, pools and python(weight) or "w, b", keywords)
  case.call, case.uses = case.torch:sub(3) .. " of " .. python(input), pools and { "x" } or { "x", "w", "b" }
  case.shapes = { input }
  if not pools then
    local outputs = name:find("transpose") and weight[2] * (options.groups or 1) or weight[1]
    case.shapes[2], case.shapes[3] = weight, { outputs }
  end

  function case.fn(x, w, b)
    if pools then return tp.nn[name](x, weight, options) end
    return tp.nn[name](x, w, b, options)
  end
  cases[i] = case
end

---A case's operands on the CPU; `strided` ones have gaps. A convolution's are small multiples of 1/4, which every dtype
---holds and whose sums are exact, so that any order of adding gives the same bits.
function cases.operands(case, dtype, strided)
  tp.seed(1)
  local list = {}
  for i, shape in ipairs(case.shapes) do
    local x = tp.randn(shape, { device = "cpu" })
    x = (case.pools and x or (x * 2):round() / 4):to(dtype)
    list[i] = strided and tp.stack({ x, x }, -1):select(-1, 2) or x
  end
  return list
end

return cases
