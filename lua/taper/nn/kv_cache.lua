-- The cache of keys and values that generation needs.
local arguments = require "taper.internal.arguments"
local class = require "taper.internal.class"
local control = require "taper.tensor.control"
local core = require "taper.internal.core"
local guards = require "taper.internal.guards"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local packed_rows = require "taper.nn.packed_rows"
local packing = require "taper.precision.packing"
local rounding = require "taper.amp.attention"
local tp = require "taper.tensor"

local C, raise = core.C, core.raise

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
---@field private layers table<taper.nn.Module, table> what holds its keys, what holds its values, and their `format`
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
  if not self.position then raise("KVCache: it cannot advance before a layer has stored anything") end
  self.position:add_(count)
end

---Empties the cache for another text.
function nn.KVCache:reset()
  if guards.get(self, "position") then self.position:copy_(0) end
end

---What holds the rows like `new` (batch, heads, count, width) under this name. It is made on first use.
local function holder(self, stored, name, new)
  local batch, heads, _, width = unpack(new:shape())
  local like = { dtype = new:dtype(), device = new:device() }
  local blank = name == "scale" and 1 or 0 -- so that the rows not yet written unpack to finite values
  stored[name] = stored[name] or tp.state(tp.full, { batch, heads, self.length, width }, blank, like)
  local all = stored[name]
  if all:size(1) ~= batch then raise("KVCache: it holds a batch of %d, not %d", all:size(1), batch) end
  if all:size(3) ~= self.length then raise("KVCache: the length cannot change once it is in use") end
  if all:size(2) ~= heads or all:size(4) ~= width then
    raise("KVCache: a layer's heads and their size cannot change once it is in use")
  end
  return all
end

---Writes each of `rows` into its holder, from the position on. A GPU does that in one launch.
local function write(self, holders, rows)
  local first = rows[1]
  local positions = self:positions(first:size(3), first:device()):unsqueeze(2)
  local at_once = arguments.on_gpu(first) and #rows <= 2 * C.TP_DECODE_STREAMS and #control.conditions == 0
  for i, new in ipairs(rows) do
    at_once = at_once and new:numel() > 0 and new:dtype() == holders[i]:dtype() and new:size(2) == first:size(2)
  end
  if at_once then
    local count, targets = handle.pointers("KVCache", holders)
    local _, sources = handle.pointers("KVCache", rows)
    core.attempt(C.tp_store_rows, count, targets, sources, handle.pointer("KVCache", self.position))
    return core.end_call(nil)
  end
  for i, new in ipairs(rows) do
    holders[i]:copy_(holders[i]:scatter(3, positions:expand(new:shape()), new))
  end
end

---What decides how a cast's codes are read. Two recipes that say the same may share a cache.
local function format_of(cast)
  if not cast then return "no format" end
  local details = { cast.format.name }
  details[#details + 1] = cast.block and "in blocks of " .. cast.block[2] or nil
  details[#details + 1] = cast.scale_format and "with scales of " .. cast.scale_format.name or nil
  details[#details + 1] = cast.zero_point and "and zero points" or nil
  details[#details + 1] = type(cast.scale) == "number" and "times " .. cast.scale or nil
  return table.concat(details, " ")
end

---In the recipe's format, the rows are codes and scales, and it returns the values that all of those stand for.
local function store(self, stored, ...)
  local site, holders, rows, all = rounding.site(), {}, {}, {}
  local cast, rounded = site and site.attention.cache, {}
  local format = format_of(cast)
  stored.format = stored.format or format
  if format ~= stored.format then
    raise("KVCache: its format cannot change once it is in use, from %s to %s", stored.format, format)
  end
  for i, new in ipairs({ ... }) do
    if new:dim() ~= 4 then raise("KVCache: expected (batch, heads, count, size), got %s", arguments.shape_text(new)) end
    stored[i] = stored[i] or {}
    rounded[i] = site and cast and rounding.round(site, "cache", new, modes.get("monitor"))
    all[i] = cast and packing.pack(cast, rounded[i]) or { values = new:detach() }
    for _, name in ipairs(arguments.sorted_keys(all[i])) do
      if all[i][name]:dim() == 4 then
        rows[#rows + 1], holders[#holders + 1] = all[i][name], holder(self, stored[i], name, all[i][name])
        all[i][name] = holders[#holders]
      end
    end
  end
  write(self, holders, rows)
  for i, new in ipairs({ ... }) do
    local shape = { new:size(1), new:size(2), self.length, new:size(4) }
    all[i] = cast and packed_rows.values(rounded[i], cast, all[i], shape, new:dtype()) or all[i].values
  end
  return all[1], all[2]
end

---KVCache:update without its mask.
---@nodoc
---@param layer taper.nn.Module
---@param ... taper.Tensor
---@return taper.Tensor keys, taper.Tensor values
function nn.KVCache:store(layer, ...)
  guards.contents(self)
  self.layers[layer] = self.layers[layer] or {}
  return tp.fuse(store, self, self.layers[layer], ...)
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
