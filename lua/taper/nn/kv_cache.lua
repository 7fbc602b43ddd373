-- The cache of keys and values that generation needs.
local arguments = require "taper.internal.arguments"
local blocks = require "taper.precision.blocks"
local class = require "taper.internal.class"
local core = require "taper.internal.core"
local guards = require "taper.internal.guards"
local modes = require "taper.tensor.modes"
local packing = require "taper.precision.packing"
local rounding = require "taper.amp.attention"
local tp = require "taper.tensor"

local raise = core.raise

local nn = {}

local function new_cache(meta, length, ...)
  arguments.no_more("KVCache", "only a length, and keeps the dtype and device of the keys", ...)
  return setmetatable({ length = arguments.positive("KVCache", "the length", length), layers = {} }, meta)
end

---The keys and values of up to `length` positions, for every attention layer that it is passed to. Its shapes are fixed
---and its position is on the device, so one compiled function serves every step of generation.
---@class taper.nn.KVCache: taper.Class
---@field length integer
---@field position? taper.Tensor how many positions are filled: an int64 scalar, made on first use
---@field private layers table<taper.nn.Module, table<string, taper.Tensor>[]> what holds its keys, and its values
---@overload fun(length: integer): taper.nn.KVCache
nn.KVCache = class("KVCache", {}, new_cache)

---The positions of the next `count` tokens.
---@param count integer
---@param device string
---@return taper.Tensor
function nn.KVCache:positions(count, device)
  guards.contents(self)
  self.position = self.position or tp.state(tp.zeros, {}, { dtype = "int64", device = device })
  return tp.arange(0, count, { device = device }) + self.position
end

---Moves past `count` tokens, once every layer has stored them.
---@param count integer
function nn.KVCache:advance(count)
  guards.contents(self)
  self.position:add_(count)
end

---Empties the cache for another text.
function nn.KVCache:reset()
  if guards.get(self, "position") then self.position:copy_(0) end
end

---Writes rows (batch, heads, count, width) at `positions` in `stored[name]`, which is made on first use.
local function write(self, stored, name, new, positions)
  local batch, heads, _, width = unpack(new:shape())
  local like = { dtype = new:dtype(), device = new:device() }
  local blank = name == "scale" and 1 or 0 -- so that the rows not yet written unpack to finite values
  stored[name] = stored[name] or tp.state(tp.full, { batch, heads, self.length, width }, blank, like)
  local all = stored[name]
  if all:size(1) ~= batch then raise("KVCache: it holds a batch of %d, not %d", all:size(1), batch) end
  if all:size(3) ~= self.length then raise("KVCache: the length cannot change once it is in use") end
  all:copy_(all:scatter(3, positions:expand(new:shape()), new:detach()))
  return all
end

---The same as codes and scales in the recipe's format. It returns the values that all the rows stand for.
local function write_packed(self, stored, site, new, positions)
  local cast, rounded = site.attention.cache, rounding.round(site, "cache", new, modes.get("monitor"))
  local tensors = packing.pack(cast, rounded)
  for _, name in ipairs(arguments.sorted_keys(tensors)) do
    if tensors[name]:dim() == 4 then tensors[name] = write(self, stored, name, tensors[name], positions) end
  end
  local shape = { new:size(1), new:size(2), self.length, new:size(4) }
  local layout = { cast = cast, columns = shape[4], counts = packing.part_counts(rounded) }
  layout.tiling = cast.block and blocks.tiling(shape, cast.block, cast.rule.whole)
  return cast:values(packing.unpack(layout, tensors), new:dtype(), true)
end

---KVCache:update without its mask.
---@nodoc
---@param layer taper.nn.Module
---@param ... taper.Tensor
---@return taper.Tensor keys, taper.Tensor values
function nn.KVCache:store(layer, ...)
  guards.contents(self)
  local site, stored, all = rounding.site(), self.layers[layer] or {}, {}
  local packs = site and site.attention.cache
  self.layers[layer] = stored
  for i, new in ipairs({ ... }) do
    stored[i] = stored[i] or {}
    if stored[i][packs and "values" or "codes"] then raise("KVCache: its format cannot change once it is in use") end
    local positions = self:positions(new:size(3), new:device()):unsqueeze(2)
    all[i] = tp.fuse(packs and write_packed or write, self, stored[i], packs and site or "values", new, positions)
  end
  return all[1], all[2]
end

---Stores a layer's new keys and values (batch, heads, count, size), and returns all of them and the mask of those that
---each new query may see. Going past the length is reported as a bad index.
---@param layer taper.nn.Module
---@param ... taper.Tensor
---@return taper.Tensor keys, taper.Tensor values, taper.Tensor mask
function nn.KVCache:update(layer, ...)
  local keys, values = self:store(layer, ...)
  local positions = self:positions((...):size(3), keys:device()):unsqueeze(2)
  return keys, values, tp.arange(0, self.length, { device = keys:device() }):le(positions)
end

return nn
