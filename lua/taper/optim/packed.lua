-- Optimiser state in a format. A state tensor NAME that is like its parameter is held as the tensors NAME@FORMAT.codes,
-- NAME@FORMAT.scale and so on. `update` gets it unpacked, and it is packed again afterwards, all in one kernel.
local arguments = require "taper.internal.arguments"
local blocks = require "taper.precision.blocks"
local core = require "taper.internal.core"
local formats = require "taper.precision.formats"
local handle = require "taper.tensor.handle"
local packing = require "taper.precision.packing"
local quantize = require "taper.precision.quantize"
local rounding = require "taper.optim.rounding"
local tp = require "taper.tensor"

local raise = core.raise

---@class taper.optim.StateFormat
---@field package op string
---@field package cast taper.Cast
---@field package stochastic boolean
---@field package layouts table<string, taper.PackedLayout> by the parameter's shape
local StateFormat = {}
StateFormat.__index = StateFormat

---The options with defaults that suit state: it is scaled, and its largest value is not clipped and so can grow.
local function suited(format, options)
  local blocked = options.block or options.block == nil and format.block and not options.scale
  if not blocked and not options.scale and format.largest < 2 ^ 100 then options.scale = "current" end
  if blocked and format.scale_rule == "mx" and not options.scale_format then
    options.scale_rule = options.scale_rule or "power_of_two"
  end
  if format.definition.integer and not options.zero_point and (blocked or options.scale == "current") then
    options.target = options.target or format.range[2]
  end
  return options
end

---@param op string
---@param given any a format, its name, or the options of tp.quantize with a `format`
---@return taper.optim.StateFormat
function StateFormat.new(op, given)
  op = op .. ": state_format"
  local options = type(given) == "table" and not formats.is_format(given) and arguments.merged(given)
    or { format = given }
  local format, stochastic = formats.get(op, options.format), (options.rounding or "stochastic") == "stochastic"
  if not format.bits then raise("%s: %s is a function, so it has no codes to keep", op, format.name) end
  if options.dim then raise("%s: blocks of state run along the last dimension, so it takes no dim", op) end
  options.format, options.rounding = nil, not stochastic and options.rounding or nil
  local cast = quantize.describe(op, 2, format, suited(format, options))
  return setmetatable({ op = op, cast = cast, stochastic = stochastic, layouts = {} }, StateFormat)
end

---Runs of a fixed length go on from row to row, so that a short last dimension wastes nothing.
---@private
function StateFormat:as_matrix(x)
  local block = self.cast.block
  local flat = not block or block[1] == 1 and block[2] < math.huge
  return flat and x:reshape({ 1, x:numel() }) or blocks.as_matrix(x)
end

---@private
function StateFormat:layout(p)
  local key, matrix = arguments.shape_text(p), self:as_matrix(p)
  self.layouts[key] = self.layouts[key] or packing.layout(self.cast, matrix:size(1), matrix:size(2), true)
  return self.layouts[key]
end

---@private
function StateFormat:key(name, part) return ("%s@%s.%s"):format(name, self.cast.format.name, part) end

---@private
function StateFormat:encode(name, x, dither)
  local tensors = {}
  for part, tensor in pairs(packing.pack(self.cast, rounding.state(self.cast, self:as_matrix(x), dither), true)) do
    tensors[self:key(name, part)] = tensor
  end
  return tensors
end

local function wide_dtype(p) return p:dtype() == "float64" and "float64" or "float32" end

---@private
function StateFormat:decode(state, name, p)
  local layout, tensors = self:layout(p), {}
  for part in pairs(layout.tensors) do
    tensors[part] = state[self:key(name, part)]
  end
  return self.cast:values(packing.unpack(layout, tensors), wide_dtype(p), true):reshape(p:shape()):clone()
end

---Whether an entry of p's state is one to pack. A master copy is not, nor what belongs to a companion.
local function is_moment(name, x, p)
  return type(name) == "string" and name ~= "master" and not name:find("[/@]") and tp.is_tensor(x)
    and x:dtype() == wide_dtype(p) and p:numel() > 1 and arguments.shape_text(x) == arguments.shape_text(p)
end

local function split_key(key) return tostring(key):match("^([^@]*)@(.*)%.([%w_]+)$") end

local function version(x) return tonumber(core.C.tp_version(handle.peek("state", x))) end

---The state as `update` sees it, and the version of each tensor that was unpacked or has been replaced by such a one.
---New state is packed at once and read back, since a trace would hold on to the wide tensor for good.
---@private
function StateFormat:open(state, p)
  local view, versions, replaced = {}, {}, {}
  local function show(name)
    rawset(view, name, self:decode(state, name, p))
    versions[view[name]] = version(view[name])
  end
  for _, key in ipairs(arguments.sorted_keys(state)) do
    local name, _, part = split_key(key)
    if part == "codes" then show(name) elseif not name then view[key] = state[key] end
  end
  local function add(_, name, x)
    if not is_moment(name, x, p) or not x.kept_ and core.C.tp_tracing() then return rawset(view, name, x) end
    for key, tensor in pairs(tp.state(tp.fuse, self.encode, self, name, x)) do
      state[key] = tensor
    end
    if not x.kept_ then return rawset(view, name, x) end
    replaced[name], versions[x] = x, version(x)
    show(name)
  end
  return setmetatable(view, { __newindex = add }), versions, replaced
end

---Calls `update(view)` with the state of `p` unpacked, and packs what that changed.
---@param state table
---@param p taper.Tensor
---@param dither taper.Dither
---@param update fun(view: table)
function StateFormat:around(state, p, dither, update)
  local view, versions, replaced = self:open(state, p)
  update(view)
  for name, x in pairs(replaced) do
    if version(x) ~= versions[x] then raise("%s: once state.%s is set, change it through `state`", self.op, name) end
  end
  for key in pairs(state) do
    if type(view[split_key(key) or key]) == "nil" then state[key] = nil end
  end
  for _, name in ipairs(arguments.sorted_keys(view)) do
    local x = view[name]
    if not state[self:key(name, "codes")] then
      state[name] = x
    elseif versions[x] ~= version(x) then
      local tensors = self:encode(name, x, self.stochastic and dither or nil)
      for _, key in ipairs(arguments.sorted_keys(tensors)) do
        state[key]:copy_(tensors[key])
      end
    end
  end
end

---The saved state of `p` as an optimiser with that format, or with none, holds it. Wide state is packed, and state in
---another format is refused.
---@param self taper.optim.StateFormat?
---@param saved table<string, taper.Tensor>
---@param p taper.Tensor
---@return table<string, taper.Tensor>
function StateFormat.adapt(self, saved, p)
  local state, parts, own = {}, {}, self and self.cast.format.name
  for key, x in pairs(saved) do
    local name, format, part = split_key(key)
    if name and format ~= own then
      raise("load_state_dict: %s is packed as %s, but the state_format is %s", name, format, own or "not set")
    elseif name then
      parts[name] = arguments.merged(parts[name] or {}, { [part] = x })
    end
    local packs = self and is_moment(key, x, p)
    state = arguments.merged(state, self and packs and tp.fuse(self.encode, self, key, x) or { [key] = x })
  end
  for name, tensors in pairs(parts) do
    packing.check("load_state_dict: " .. name, assert(self):layout(p), tensors)
  end
  return state
end

return StateFormat
