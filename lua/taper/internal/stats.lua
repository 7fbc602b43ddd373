-- Statistics of plain Lua lists, such as measured times. For tensors, see taper.tensor.statistics.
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

return stats
