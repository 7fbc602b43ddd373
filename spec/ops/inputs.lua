-- The tensors that the table of ops names. They are made in plain Lua, so no op under test has a hand in them.
local tp = require "taper"

local inputs = {}

local function between(low, high)
  return function() return low + (high - low) * math.random() end
end

local function among(low, high)
  return function() return math.random(low, high) end
end

---For each name: a function of the element's offset and of K, and the shape and dtype if they are not x's.
local KINDS = {
  x = { between(-2, 2) },
  y = { between(-2, 2) },
  p = { between(0.5, 2.5) },
  u = { between(-0.9, 0.9) },
  v = { between(-2, 2), shape = function(_, _, k) return { k } end },
  w = { between(-1, 1), shape = function(_, _, k) return { k, 4 } end },
  n = { among(-9, 9), dtype = "int64" },
  m = { among(-9, 9), dtype = "int64" },
  s = { among(0, 5), dtype = "int64" },
  mask = { among(0, 1), dtype = "bool" },
  -- Positions along the last dimension: with repeats, and without.
  ids = { function(_, k) return math.random(0, k - 1) end, dtype = "int64" },
  perm = { function(at, k) return (math.floor(at / k) - 2 * at) % k end, dtype = "int64" },
  pick = { function(at) return (3 + 2 * at) % 5 end, dtype = "int64", shape = function() return { 3 } end },
}

inputs.NAMES = require("taper.internal.arguments").sorted_keys(KINDS)

---The same values with the dimensions in reverse order in memory, a gap after each element, and an offset.
local function scattered(x)
  local strides, stride = {}, 2
  for d, size in ipairs(x:shape()) do
    strides[d], stride = stride, stride * size
  end
  return tp.zeros({ stride + 1 }, { dtype = x:dtype(), device = "cpu" }):as_strided(x:shape(), strides, 1):copy_(x)
end

---The CPU tensors that a case uses. `form` has the `sizes` of x (K must be odd), and perhaps the floats' `dtype`,
---`strided`, and a function that `alters` each float.
function inputs.make(case, form)
  local tensors = {}
  for i, name in ipairs(case.uses) do
    local kind, values, count = KINDS[name], {}, 1
    local shape = kind.shape and kind.shape(unpack(form.sizes)) or form.sizes
    for _, size in ipairs(shape) do
      count = count * size
    end
    math.randomseed(name:byte() + #name)
    for at = 1, count do
      values[at] = kind[1](at - 1, form.sizes[3])
      if form.alters and not kind.dtype then values[at] = form.alters(values[at]) end
    end
    local x = tp.tensor(values, { dtype = kind.dtype or form.dtype, device = "cpu" }):view(shape)
    tensors[i] = (form.strided and scattered(x) or x):detach()
  end
  return tensors
end

return inputs
