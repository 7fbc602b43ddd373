-- What happens around an optimiser's `update` for one tensor: it sees float32 and plain state, however they are kept.
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local follow = require("taper.amp.state").follow_one
local members = require "taper.nn.members"
local rounding = require "taper.optim.rounding"
local tp = require "taper.tensor"

local raise, is_tensor = core.raise, tp.is_tensor

local update = {}

local function state_of(optimizer, p)
  local state = optimizer.state[p] or raise("%s: add parameters with add_param_group", optimizer.class_name)
  for _, value in pairs(state) do
    if is_tensor(value) then follow(value, p:device()) end
  end
  return state
end

local function keep_state(optimizer, state)
  for key, value in pairs(state) do
    if is_tensor(value) and not value.kept_ and core.C.tp_tracing() then
      raise("%s: make state.%s with tp.state, and change it only in place", optimizer.class_name, key)
    end
    if is_tensor(value) then value:keep() end
  end
end

---The float32 copy of a narrower parameter. Where the parameter was written since the last step, it takes that value.
local function master_of(p, state)
  state.master = state.master or tp.state(tp.zeros, p:shape(), { device = p:device() })
  return state.master:copy_(tp.where(p:clone():copy_(state.master):eq(p), state.master, p))
end

---@param optimizer taper.optim.Optimizer
---@param p taper.Tensor it has a gradient
---@param hyper table
---@param dither taper.Dither
function update.parameter(optimizer, p, hyper, dither)
  local state, format, narrow = state_of(optimizer, p), hyper.options.format_, p:element_size() < 4
  local master = narrow and hyper.master ~= false and master_of(p, state)
  local wide = master or narrow and p:float():clone() or p
  if members.stacks[p] then hyper = setmetatable({ stack = true }, { __index = hyper }) end
  -- The state is packed last, so that nothing reads the old codes afterwards and they are overwritten in place.
  local function run(view)
    optimizer:update(wide, composite.widen(p.grad), view, hyper)
    if master then
      p:copy_(master)
    elseif narrow then
      rounding.write(p, wide, dither)
    end
  end
  if format then format:around(state, p, dither, run) else run(state) end
  keep_state(optimizer, state)
end

---A group's `hyper` with the class's settings for companions, where it has such settings.
local function companion_hyper(optimizer, shared, step)
  local hyper, options = { step = step }, setmetatable({}, { __index = shared.options })
  for key, value in pairs(optimizer.companion_settings) do
    if type(options[key]) ~= "nil" then
      options[key], hyper[key] = value, type(value) == "number" and tp.full_like(step, value) or value
    end
  end
  hyper.options = options
  return setmetatable(hyper, { __index = shared })
end

---A companion does not exist yet when a checkpoint is loaded. So its state is kept in its weight's, as
---"NAME(SHAPE)/FIELD", with its own count of steps.
---@param optimizer taper.optim.Optimizer
---@param companion taper.amp.Companion it has a gradient
---@param weight taper.Tensor
---@param shared table the `hyper` of the weight's group
function update.companion(optimizer, companion, weight, shared)
  local x, state, own = companion.tensor, state_of(optimizer, weight), {}
  local prefix = companion.name .. arguments.shape_text(x) .. "/"
  for key, value in pairs(state) do
    if tostring(key):sub(1, #prefix) == prefix then own[key:sub(#prefix + 1)] = value end
  end
  own.steps_ = own.steps_ or tp.state(tp.zeros, {}, { dtype = "int64", device = x:device() })
  optimizer:update(x, x.grad, own, companion_hyper(optimizer, shared, own.steps_:add_(1):float()))
  keep_state(optimizer, own)
  for field, value in pairs(own) do
    state[prefix .. field] = value
  end
end

return update
