-- Statistics of plain Lua numbers, such as measured times. For tensors, see taper.tensor.statistics.
local stats = {}

---The value below which `share` of a sorted list lies, interpolated between its two neighbours.
---@param sorted number[] not empty
---@param share number from 0 to 1
---@return number
function stats.quantile(sorted, share)
  local at = 1 + share * (#sorted - 1)
  local below = math.floor(at)
  if at == below then return sorted[at] end
  return sorted[below] + (at - below) * (sorted[below + 1] - sorted[below])
end

---The median of a list, which stays in its order.
---@param values number[] not empty
---@return number
function stats.median(values)
  local sorted = {}
  for i, value in ipairs(values) do
    sorted[i] = value
  end
  table.sort(sorted)
  return stats.quantile(sorted, 0.5)
end

---@param values number[] not empty
---@return number
function stats.mean(values)
  local sum = 0
  for _, value in ipairs(values) do
    sum = sum + value
  end
  return sum / #values
end

-- The 97.5% points of Student's t by degrees of freedom. Beyond them, its expansion about the normal is within 0.001.
local STUDENT = { 12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228 }
local function student(freedom)
  return STUDENT[freedom] or 1.96 + 2.372 / freedom + 2.823 / freedom ^ 2 + 2.556 / freedom ^ 3
end

---Half the width of the 95% confidence interval of the mean.
---@param values number[] two or more
---@return number
function stats.interval(values)
  local mean, squares, count = stats.mean(values), 0, #values
  for _, value in ipairs(values) do
    squares = squares + (value - mean) ^ 2
  end
  return student(count - 1) * math.sqrt(squares / (count - 1) / count)
end

---The greatest common divisor.
---@param a integer
---@param b integer
---@return integer
function stats.common_divisor(a, b) return b == 0 and a or stats.common_divisor(b, a % b) end

return stats
