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

---Which source of a mixture gives draw number `drawn`, from 0, and how many draws it gave before. Each source takes
---evenly spaced draws from those that the sources before it left, so any run of draws is close to the weights.
---@param drawn integer
---@param weights number[]
---@return integer source, integer drawn
function order.interleave(drawn, weights)
  for source = 1, #weights - 1 do
    local left = 0
    for later = source, #weights do
      left = left + weights[later]
    end
    local share = weights[source] / left
    local taken = math.floor(drawn * share + 0.5)
    if math.floor((drawn + 1) * share + 0.5) > taken then return source, taken end
    drawn = drawn - taken
  end
  return #weights, drawn
end

return order
