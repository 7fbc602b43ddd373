-- Endless, repeatable streams of batches.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local order = require "taper.data.order"

local raise = core.raise

---@alias taper.Draw {source: integer, index: integer, key: integer?} `key` stands for a shuffled epoch

---@class taper.Examples
---@field count integer
---@field counts? integer[] in each source of a mixture, which has epochs of its own
---@field weights? number[] of those sources
---@field fetch fun(picks: taper.Draw[]): taper.Tensor ...
---@field prefetch? fun(picks: taper.Draw[])
---@field tokens? integer in one example
---@field checksum fun(): integer of the contents
---@field files? string[]

---A stream of batches, from tp.data.windows or tp.data.batches. Each epoch visits every example once.
---@class taper.Loader
---@field batch integer examples in a batch
---@field tokens? integer tokens in a batch, for text
---@field files? string[] the paths that the examples were read from
---@field package checksum? integer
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
  loader.position, loader.rank, loader.ranks, loader.files = 0, 0, 1, examples.files
  return setmetatable(loader, Loader)
end

-- A replay does not run the function's Lua again, so it would use the batch of the trace for ever.
local function refuse_in_trace(op)
  if not core.C.tp_tracing() then return end
  raise("%s: a compiled function would repeat one batch; draw the batch outside it, and pass it as an argument", op)
end

---The `count` examples that come after `position` others.
---@package
function Loader:picks(position, count)
  local picks, examples = {}, self.examples
  for i = 1, count do
    local source, drawn, total = 1, position + i - 1, examples.count
    if examples.weights then
      source, drawn = order.interleave(drawn, examples.weights)
      total = examples.counts[source]
    end
    local key = self.seed and order.hash(self.seed, math.floor(drawn / total) + (source - 1) * 2 ^ 40)
    picks[i] = { source = source, index = key and order.permute(drawn % total, total, key) or drawn % total, key = key }
  end
  return picks
end

---The next batch, on the device. It does not wait for the device, and the batch after it starts loading from disk.
---@return taper.Tensor ...
function Loader:next()
  refuse_in_trace("next")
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
  if limit and limit ~= math.huge and arguments.integer("each", "the limit", limit) < 0 then
    raise("each: the limit must not be negative, but is %d", limit)
  end
  local position, last = 0, math.min(self.examples.count, (limit or math.huge) * self.batch)
  local starts_in_trace = core.C.tp_tracing() -- then every call starts over, as a replay does
  return function()
    if not starts_in_trace then refuse_in_trace("each") end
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

---@class taper.LoaderState
---@field position integer
---@field examples integer
---@field seed? integer
---@field checksum? integer of the data

---The position in the stream, which is the same on every rank, and what identifies the data.
---@return taper.LoaderState
function Loader:state_dict()
  self.checksum = self.checksum or self.examples.checksum()
  return { position = self.position, examples = self.examples.count, seed = self.seed, checksum = self.checksum }
end

---Goes on from a saved position. It refuses other data than the position was saved with, unless `allow_changes` is set.
---@param state taper.LoaderState
---@param options? {allow_changes?: boolean}
function Loader:load_state_dict(state, options)
  local op, ANY = "load_state_dict", arguments.OPTIONAL
  state = arguments.options(op, state, { position = ANY, examples = ANY, seed = ANY, checksum = ANY })
  if not arguments.options(op, options, { allow_changes = false }).allow_changes then
    local advice = "restore it, or go on with the new data by --allow-changes (the option allow_changes)"
    if state.examples ~= self.examples.count then
      raise("the data has changed: it had %s examples when its position was saved, and has %d now; %s",
        arguments.describe(state.examples), self.examples.count, advice)
    end
    -- The first rank saves the state, and the others may hold data of their own.
    if state.checksum and self.rank == 0 and state.checksum ~= self:state_dict().checksum then
      raise("the data has changed: it has the size it had when its position was saved, but other contents; %s", advice)
    end
  end
  if arguments.integer(op, "the position", state.position) < 0 then
    raise("%s: the position must not be negative, but is %d", op, state.position)
  end
  if state.seed ~= nil then arguments.integer(op, "the seed", state.seed) end
  self.position, self.seed = state.position, state.seed
end

return arguments.strict(Loader)
