-- Endless, repeatable streams of batches.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local order = require "taper.data.order"

local raise = core.raise

---@class taper.Examples
---@field count integer
---@field fetch fun(picks: {index: integer, key: integer?}[]): taper.Tensor ... `key` stands for a shuffled epoch
---@field prefetch? fun(picks: {index: integer, key: integer?}[])
---@field tokens? integer in one example

---A stream of batches, from tp.data.windows or tp.data.batches. Each epoch visits every example once.
---@class taper.Loader
---@field batch integer examples in a batch
---@field tokens? integer tokens in a batch, for text
---@field package examples taper.Examples
---@field package seed? integer nil keeps the examples in order
---@field package position integer examples drawn so far, by all ranks
---@field package rank integer
---@field package ranks integer
local Loader = {}
Loader.__index = Loader

---@param op string
---@param examples taper.Examples
---@param options {batch: integer, shuffle: boolean, seed: integer}
---@return taper.Loader
function Loader.new_(op, examples, options)
  if arguments.integer(op, "batch", options.batch) < 1 then raise("%s: batch must be at least 1", op) end
  local seed = options.shuffle and arguments.integer(op, "seed", options.seed) or nil
  local tokens = examples.tokens and examples.tokens * options.batch
  local loader = { examples = examples, batch = options.batch, tokens = tokens, seed = seed }
  loader.position, loader.rank, loader.ranks = 0, 0, 1
  return setmetatable(loader, Loader)
end

---@package
function Loader:picks(position, count)
  local picks, total = {}, self.examples.count
  for i = 1, count do
    local drawn = position + i - 1
    local key = self.seed and order.hash(self.seed, math.floor(drawn / total))
    picks[i] = { index = key and order.permute(drawn % total, total, key) or drawn % total, key = key }
  end
  return picks
end

---The next batch, on the device. It does not wait for the device, and the batch after it starts loading from disk.
---@return taper.Tensor ...
function Loader:next()
  local first, stride = self.position + self.rank * self.batch, self.ranks * self.batch
  self.position = self.position + stride
  if self.examples.prefetch then self.examples.prefetch(self:picks(first + stride, self.batch)) end
  return self.examples.fetch(self:picks(first, self.batch))
end

---Iterates over the first epoch, or its first `limit` batches, without moving the position. The last batch may be
---short: `for inputs, targets in loader:each() do ... end`.
---@param limit? integer
---@return fun(): taper.Tensor?, ...
function Loader:each(limit)
  local position, last = 0, math.min(self.examples.count, (limit or math.huge) * self.batch)
  return function()
    if position >= last then return nil end
    local picks = self:picks(position, math.min(self.batch, last - position))
    position = position + #picks
    return self.examples.fetch(picks)
  end
end

---How many batches make an epoch.
---@return integer
function Loader:count() return math.ceil(self.examples.count / (self.batch * self.ranks)) end

---Makes this loader one of `ranks`, which together draw what one loader with that many times the batch would.
---@param rank integer from 0
---@param ranks integer
---@return taper.Loader self
function Loader:split(rank, ranks)
  if arguments.integer("split", "the rank", rank) < 0 or rank >= arguments.integer("split", "the count", ranks) then
    raise("split: there is no rank %d among %d; ranks count from 0", rank, ranks)
  end
  self.rank, self.ranks = rank, ranks
  return self
end

---The position in the stream, which is the same on every rank.
---@return {position: integer, examples: integer, seed: integer?}
function Loader:state_dict() return { position = self.position, examples = self.examples.count, seed = self.seed } end

---Goes on from a saved position.
---@param state {position: integer, examples: integer, seed: integer?}
function Loader:load_state_dict(state)
  if state.examples ~= self.examples.count then
    raise("the data has changed: it had %s examples when its position was saved, and has %d now",
      arguments.describe(state.examples), self.examples.count)
  end
  if arguments.integer("load_state_dict", "the position", state.position) < 0 then
    raise("load_state_dict: the position must not be negative, but is %d", state.position)
  end
  if state.seed ~= nil then arguments.integer("load_state_dict", "the seed", state.seed) end
  self.position, self.seed = state.position, state.seed
end

return Loader
