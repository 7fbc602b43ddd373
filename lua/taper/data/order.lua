-- Shuffling without a table: the order of an epoch is a function of the seed, so a position is just a count.
local bit = require "bit"

local order = {}

---SplitMix64's finaliser over a few whole numbers, cut to 52 bits.
---@param a integer
---@param b integer
---@return integer
function order.hash(a, b)
  local x = (0ULL + a) * 0x9E3779B97F4A7C15ULL + b + 1
  x = bit.bxor(x, bit.rshift(x, 30)) * 0xBF58476D1CE4E5B9ULL
  x = bit.bxor(x, bit.rshift(x, 27)) * 0x94D049BB133111EBULL
  return tonumber(bit.rshift(bit.bxor(x, bit.rshift(x, 31)), 12)) --[[@as integer]]
end

---Where `index` goes in the permutation of 0..count-1 that `key` picks: a Feistel network over the next square, applied
---until the result is in range.
---@param index integer
---@param count integer
---@param key integer
---@return integer
function order.permute(index, count, key)
  local side = math.ceil(math.sqrt(count))
  repeat
    local left, right = math.floor(index / side), index % side
    for round = 0, 3 do
      left, right = right, (left + order.hash(key + round, right)) % side
    end
    index = left * side + right
  until index < count
  return index
end

return order
