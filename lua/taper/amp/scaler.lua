-- amp.GradScaler: dynamic loss scaling, decided on the device.
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local guards = require "taper.internal.guards"
local handle = require "taper.tensor.handle"
local scales = require "taper.precision.scales"
local shares = require "taper.internal.shares"
local state = require "taper.amp.state"
local tp = require "taper.tensor"
local tree = require "taper.tensor.tree"
local unscale = require "taper.amp.unscale"

local C, raise, where, OPTIONAL = core.C, core.raise, tp.where, arguments.OPTIONAL

---@class taper.amp.ScalerOptions
---@field init_scale? number 2^16, or 2^32 with the adaptive window
---@field growth_factor? number 2
---@field backoff_factor? number 0.5
---@field growth_interval? integer|"adaptive" clean steps between increases: 2000, or the HiF8 paper's moving window
---@field min_scale? number the floor: 2^-14
---@field max_scale? number 2^127
---@field patience? integer `check` raises once this many steps in a row have overflowed at the floor: 10
---@field enabled? boolean

local OPTIONS = {
  init_scale = OPTIONAL,
  growth_factor = 2,
  backoff_factor = 0.5,
  growth_interval = OPTIONAL,
  min_scale = OPTIONAL,
  max_scale = 2 ^ 127,
  patience = 10,
  enabled = true,
}

-- Adaptive loss scaling, from "Ascend HiFloat8 Format for Deep Learning" (arXiv 2409.16626).
local WINDOWS, FIRST_WINDOW, CHANGES_PER_MOVE = { 1, 20, 50, 100, 200, 500, 1000 }, 2, 3

---Scales the loss so that small gradients survive a narrow format, and skips the steps in which one overflows.
---@class taper.amp.GradScaler
---@field agree? fun(found: taper.Tensor): taper.Tensor with several processes, gives the largest of their flags
---@field package options table<string, any>
---@field package fields taper.amp.Fields what a state dict holds
---@field package on_device? table<string, taper.Tensor>
---@field package interrupted? boolean an error ended the last step before its update
---@field package checks {optimizer: table, found: taper.Tensor, stage?: "unscaled"|"stepped"}[]
---@overload fun(options?: taper.amp.ScalerOptions): taper.amp.GradScaler
local GradScaler = {}
GradScaler.__index = GradScaler

function GradScaler:__newindex(key, value)
  if type(OPTIONS[key]) ~= "nil" then raise("GradScaler: %s is fixed when the scaler is made", key) end
  rawset(self, key, value)
end

local function checked_options(given)
  local op, options = "GradScaler", arguments.options("GradScaler", given, OPTIONS)
  options.adaptive = options.growth_interval == "adaptive"
  options.growth_interval = options.growth_interval or 2000
  options.init_scale =
    scales.check_positive(op, "init_scale", options.init_scale or 2 ^ (options.adaptive and 32 or 16))
  options.min_scale = scales.check_positive(op, "min_scale", options.min_scale or math.min(2 ^ -14, options.init_scale))
  if not (options.min_scale <= options.init_scale and options.init_scale <= options.max_scale) then
    raise("%s: init_scale, %g, must lie between min_scale and max_scale", op, options.init_scale)
  end
  if not (options.growth_factor > 1 and options.backoff_factor > 0 and options.backoff_factor < 1) then
    raise("%s: growth_factor must be above 1, and backoff_factor between 0 and 1", op)
  end
  if
    not options.adaptive and arguments.integer(op, 'growth_interval, unless "adaptive",', options.growth_interval) < 1
  then
    raise("%s: growth_interval must be positive, not %d", op, options.growth_interval)
  end
  return options
end

setmetatable(GradScaler --[[@as table]], {
  __call = function(_, given, ...)
    arguments.no_more("GradScaler", "(options)", ...)
    local options, count = checked_options(given), { value = 0, dtype = "int64" }
    local fields = { scale = { value = options.init_scale }, growth_tracker = count, skipped = count, stuck = count }
    if options.adaptive then
      fields.window, fields.increases, fields.decreases = { value = FIRST_WINDOW, dtype = "int64" }, count, count
    end
    return setmetatable({ options = options, fields = fields, checks = {} }, GradScaler --[[@as table]])
  end,
})

---The state, on `device` if one is given. Beside the fields it has the scale's inverse, and whether a saturating cast
---has overflowed since the last update.
local function device_state(self, device)
  guards.contents(self)
  if not self.on_device then
    local made = state.new(self.fields, device)
    local rest = state.new({ inverse = { value = 1 / self.options.init_scale }, status = { value = 0 } }, device)
    made.inverse, made.status, self.on_device = rest.inverse, rest.status, made
  end
  return device and state.follow(self.on_device, device) or self.on_device
end

local function set_scale(now, scale)
  now.scale:copy_(scale)
  now.inverse:copy_(now.scale:double():reciprocal())
end

local function end_step(self)
  for _, check in ipairs(self.checks) do
    guards.set(check, "stage", nil)
  end
  guards.set(self, "interrupted", nil)
end

---Calls `fn(...)`. If it raises, the next scaled loss starts a new step, whose gradients would otherwise be taken for
---unscaled ones.
local function part_of_step(self, fn, ...)
  core.finally(function(ok)
    if not ok then guards.set(self, "interrupted", true) end
  end, fn, ...)
end

---The loss, or each of a list of them, times the scale.
---@generic T: taper.Tensor|taper.Tensor[]
---@param loss T
---@return T
function GradScaler:scale(loss)
  if type(loss) == "table" then
    return tree.map(loss, function(x) return self:scale(x) end)
  end
  handle.peek("GradScaler:scale", loss)
  if not self.options.enabled then return loss end
  if guards.get(self, "interrupted") then end_step(self) end
  return composite.widen(loss) * device_state(self, loss:device()).scale:clone()
end

-- ---- A step ----

local function check_of(self, op, optimizer)
  if type(optimizer) ~= "table" or not optimizer.named_parameters then
    raise("%s: expected an optimiser, got %s", op, arguments.describe(optimizer))
  end
  guards.contents(self)
  for _, check in ipairs(self.checks) do
    if check.optimizer == optimizer then return check end
  end
  self.checks[#self.checks + 1] = { optimizer = optimizer, found = state.new({ found = { value = 0 } }).found }
  return self.checks[#self.checks]
end

local function refuse_narrow(name, p)
  local text = "unscale_: %s has a %s gradient, whose small values would become 0; keep it in float32 and use autocast"
  raise(text, name, p.grad:dtype())
end

local function unscale_and_check(self, optimizer, found)
  local parameters = optimizer:parameters()
  local device, ranks = parameters[1]:device(), shares.ranks({ parameters[1] })
  local now = device_state(self, device)
  state.follow({ found }, device)
  found:zero_()
  local narrow = unscale.gradients_of(parameters, found, now.inverse)
  if narrow then refuse_narrow(unpack(optimizer:named_parameters()[narrow])) end
  local saturated = handle.make(C.tp_flag_read, arguments.device("unscale_", device), C.TP_FLAG_OVERFLOW, true)
  now.status:copy_(now.status:maximum(saturated))
  local any = found:maximum(now.status)
  found:copy_(self.agree and self.agree(any) or ranks and ranks.reduce(any, "max") or any)
end

---Divides the optimiser's gradients by the scale, in place, and notes whether any overflowed. Call it before clipping.
---@param optimizer taper.optim.Optimizer
function GradScaler:unscale_(optimizer)
  if not self.options.enabled then return end
  local check = check_of(self, "unscale_", optimizer)
  local stage = guards.get(check, "stage")
  if stage then raise("unscale_: this optimiser was already %s since the last update()", stage) end
  tp.fuse(unscale_and_check, self, optimizer, check.found)
  guards.set(check, "stage", "unscaled")
end

---Unscales the gradients if that has not been done, and steps the optimiser unless one overflowed.
---@param optimizer taper.optim.Optimizer
function GradScaler:step(optimizer)
  if not self.options.enabled then return optimizer:step() end
  local check = check_of(self, "step", optimizer)
  if guards.get(check, "stage") == "stepped" then
    raise("step: this optimiser was already stepped since the last update()")
  end
  if not check.stage then self:unscale_(optimizer) end
  part_of_step(self, function() tp.when(check.found:eq(0), optimizer.step, optimizer) end)
  guards.set(check, "stage", "stepped")
end

local function window_length(position)
  local length = position * 0
  for i, window in ipairs(WINDOWS) do
    length = where(position:eq(i), window, length)
  end
  return length
end

---Three increases move one window up; three decreases with no increase between them move one down.
local function move_window(now, grew, found)
  local increases, decreases = now.increases + grew, where(grew, 0, now.decreases + found)
  local up, down = increases:ge(CHANGES_PER_MOVE), decreases:ge(CHANGES_PER_MOVE)
  now.window:copy_((now.window + up - down:long()):clamp(1, #WINDOWS))
  now.increases:copy_(where(up:logical_or(down), 0, increases))
  now.decreases:copy_(where(down, 0, decreases))
end

local function advance(self, flags, new_scale)
  local options, now = self.options, device_state(self)
  local found = tp.stack(flags):amax():ne(0)
  local clean = where(found, 0, now.growth_tracker + 1)
  local grew = clean:ge(options.adaptive and window_length(now.window) or options.growth_interval)
  local larger, smaller = now.scale * options.growth_factor, now.scale * options.backoff_factor
  local kept = where(grew:logical_and(larger:isfinite()), larger:clamp_max(options.max_scale), now.scale)
  now.stuck:copy_(where(found:logical_and(now.scale:le(options.min_scale)), now.stuck + 1, 0))
  now.skipped:add_(found)
  now.growth_tracker:copy_(where(grew, 0, clean))
  now.status:zero_()
  if options.adaptive then move_window(now, grew, found) end
  set_scale(now, new_scale or where(found, smaller:clamp_min(options.min_scale), kept))
end

---Ends a step: backs off if it overflowed, and grows after enough clean ones. `new_scale` sets the scale instead.
---@param new_scale? number|taper.Tensor
function GradScaler:update(new_scale)
  if not self.options.enabled then return end
  if new_scale and not tp.is_tensor(new_scale) then scales.check_positive("update", "the new scale", new_scale) end
  local flags = {}
  guards.contents(self)
  for _, check in ipairs(self.checks) do
    if guards.get(check, "stage") then flags[#flags + 1] = check.found end
  end
  if #flags == 0 and new_scale then return tp.fuse(set_scale, device_state(self), new_scale) end
  if #flags == 0 then raise("update: no gradients were checked since the last update(); call step first") end
  part_of_step(self, tp.fuse, advance, self, flags, new_scale)
  end_step(self)
end

-- ---- Reading ----

---The scale, the count of skipped steps and the count of those in a row at the floor, as scalars on the device.
---@return {scale: taper.Tensor, skipped: taper.Tensor, stuck: taper.Tensor}
function GradScaler:tensors()
  local now = device_state(self)
  return { scale = now.scale, skipped = now.skipped, stuck = now.stuck }
end

---The scale as a Lua number. It waits for the device.
---@return number
function GradScaler:get_scale() return self.options.enabled and device_state(self).scale:item() or 1 end

---How many clean steps in a row make the scale grow.
---@return integer
function GradScaler:get_growth_interval()
  return self.options.adaptive and WINDOWS[device_state(self).window:item()] or self.options.growth_interval
end

---How many steps were skipped. It waits for the device.
---@return integer
function GradScaler:skipped_steps() return device_state(self).skipped:item() end

---Whether it scales at all.
---@return boolean
function GradScaler:is_enabled() return self.options.enabled end

---Raises if steps keep overflowing although the scale is at its floor. It waits for the device, unless it is given a
---recent value of `tensors().stuck`.
---@param stuck? integer
function GradScaler:check(stuck)
  stuck = stuck or device_state(self).stuck:item()
  if stuck >= self.options.patience then
    raise(
      "the loss or a gradient was NaN or infinite in each of the last %d steps, with the loss scale at its floor, "
        .. "%g; tp.precision.detect_anomaly names the op that makes it",
      stuck,
      self.options.min_scale
    )
  end
end

---The state, as a flat table of tensors that share its storage.
---@return table<string, taper.Tensor>
function GradScaler:state_dict()
  local dict = {}
  for name in pairs(self.fields) do
    dict[name] = device_state(self)[name]:detach()
  end
  return dict
end

---Takes the state from such a table, in place. After an error nothing has changed.
---@param dict table<string, taper.Tensor>
function GradScaler:load_state_dict(dict)
  if type(dict) ~= "table" then raise("load_state_dict: expected a table, got %s", arguments.describe(dict)) end
  state.check(self.fields, dict, "")
  for _, name in ipairs(arguments.sorted_keys(dict)) do
    if not self.fields[name] then raise("load_state_dict: this scaler has no %s", tostring(name)) end
  end
  local now = device_state(self)
  for name in pairs(self.fields) do
    now[name]:copy_(dict[name])
  end
  set_scale(now, now.scale)
end

return arguments.strict(GradScaler)
