-- A case's result in plain Lua, in double precision.
local ffi = require "ffi"
local numbers = require("taper.testing.compare").numbers

pcall(ffi.cdef, "double erf(double);")

local ALL = {}

---A function from positions to the element there, or to the list of the elements that the positions ALL span.
local function reader(x)
  local values, shape = numbers(x), x:shape()
  local function collect(list, offset, dim, at, ...)
    if dim > #shape then
      list[#list + 1] = values[offset]
      return list
    end
    for position = at == ALL and 1 or at, at == ALL and shape[dim] or at do
      assert(position >= 1 and position <= shape[dim], "the reference reads outside its tensor")
      collect(list, offset * shape[dim] + position - 1, dim + 1, ...)
    end
    return list
  end
  return function(i, j, k)
    local list = collect({}, 0, 1, i, j, k)
    return (i == ALL or j == ALL or k == ALL) and list or list[1]
  end
end

local function fold(list, start, step, count)
  for i = 1, count or #list do
    start = step(start, list[i], i)
  end
  return start
end

local function filter(list, keep)
  return fold(list, {}, function(kept, value, i)
    kept[#kept + 1] = keep(value, i) or nil
    return kept
  end)
end

local words = setmetatable({ _ = ALL, bit = bit }, { __index = math })

function words.erf(x) return ffi.C.erf(x) end
function words.number(truth) return truth and 1 or 0 end
function words.split(position, size) return math.ceil(position / size), (position - 1) % size + 1 end
function words.sum(list, count)
  return fold(list, 0, function(total, x) return total + x end, count)
end
function words.product(list, count)
  return fold(list, 1, function(total, x) return total * x end, count)
end
function words.largest(list)
  return fold(list, -math.huge, function(best, x) return math.max(best, x) end)
end
function words.smallest(list)
  return fold(list, math.huge, function(best, x) return math.min(best, x) end)
end
function words.mean(list) return words.sum(list) / #list end
function words.dot(a, b)
  return fold(a, 0, function(total, x, i) return total + x * b[i] end)
end
function words.norm(list, p)
  return fold(list, 0, function(total, x) return total + math.abs(x) ^ p end) ^ (1 / p)
end
function words.logsumexp(list)
  return math.log(fold(list, 0, function(total, x) return total + math.exp(x) end))
end
function words.below(list, limit)
  return #filter(list, function(x) return x < limit end)
end
function words.positive(list)
  return filter(list, function(x, i) return x > 0 and i end)
end
function words.find(list, wanted)
  return filter(list, function(x, i) return x == wanted and i end)[1]
end
function words.sum_at(list, at, wanted)
  return words.sum(filter(list, function(x, i) return at[i] == wanted and x end))
end

function words.squares(list)
  local mean = words.mean(list)
  return fold(list, 0, function(total, x) return total + (x - mean) ^ 2 end)
end

---The positions that sort the list, upwards or with -1 downwards, keeping ties in order.
function words.order(list, direction)
  local positions = filter(list, function(_, i) return i end)
  table.sort(
    positions,
    function(a, b) return list[a] == list[b] and a < b or (list[a] - list[b]) * (direction or 1) < 0 end
  )
  return positions
end

function words.first(list, count) return { unpack(list, 1, count) } end
function words.last_at(list, choose)
  return table.remove(filter(list, function(x, i) return x == choose(list) and i end))
end

function words.quantile(list, q)
  local order, rank = words.order(list), q * (#list - 1)
  local below, above = list[order[math.floor(rank) + 1]], list[order[math.ceil(rank) + 1]]
  return below + (above - below) * (rank % 1)
end

function words.distinct(list)
  local seen = {}
  local found = filter(list, function(x)
    seen[x] = (seen[x] or 0) + 1
    return seen[x] == 1 and x
  end)
  table.sort(found)
  return found
end

---The values whose position in `at` is `wanted`; and `own`, if there are none or it is `included`.
function words.scattered(list, at, wanted, own, included)
  local found = filter(list, function(x, i) return at[i] == wanted and x end)
  found[#found + 1] = (included or #found == 0) and own or nil
  return found
end

local chosen = setmetatable({}, { __mode = "k" })

function words.chosen(x, mask)
  if not chosen[x] then
    local flags = mask(ALL, ALL, ALL)
    chosen[x] = filter(x(ALL, ALL, ALL), function(value, i) return flags[i] ~= 0 and value end)
  end
  return chosen[x]
end

---@return number[] values in row-major order
---@return integer[] shape
return function(case, sizes, tensors)
  local scope, element = setmetatable({ I = sizes[1], J = sizes[2], K = sizes[3] }, { __index = words }), case.element
  for i, name in ipairs(case.uses) do
    scope[name] = reader(tensors[i])
    local at = tensors[i]:dim() == 1 and "%0(k)" or "%0(i, j, k)"
    if case.pointwise then element = element:gsub("%f[%w_]" .. name .. "%f[^%w_]", at) end
  end
  local source = ("return { %s }, function(i, j, k, l) return (%s) end"):format(case.shape, element)
  local shape, evaluate = setfenv(assert(loadstring(source, case.element)), scope)()
  local values = {}
  for offset = 0, words.product(shape) - 1 do
    local at, rest = {}, offset
    for d = #shape, 1, -1 do
      at[d], rest = rest % shape[d] + 1, math.floor(rest / shape[d])
    end
    local value = evaluate(unpack(at))
    values[offset + 1] = type(value) == "boolean" and words.number(value) or value
  end
  return values, shape
end
