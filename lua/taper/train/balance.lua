-- What a training step does for a model's mixtures of experts: it counts their loads, adds the gradients of their
-- routers' losses, and moves their biases.
local autograd = require "taper.tensor.autograd"
local control = require "taper.tensor.control"
local core = require "taper.internal.core"
local dist = require "taper.dist"
local modes = require "taper.tensor.modes"
local nn = require "taper.nn"
local tp = require "taper.tensor"

---@class taper.train.Balance
---@field settings table fit's options
---@field layers {path: string, layer: taper.nn.Experts, load: taper.Tensor}[]
---@field by_layer table<taper.nn.Experts, table> the same entries
local Balance = {}
Balance.__index = Balance

---@param settings table
---@return taper.train.Balance
function Balance.new(settings)
  local self, biased = setmetatable({ settings = settings, layers = {}, by_layer = {} }, Balance), false
  for _, named in ipairs(settings.model:named_modules()) do
    local path, layer = named[1], named[2]
    if layer:is_a(nn.Experts) then
      local load = tp.state(tp.zeros, { layer.experts }, { dtype = "int64", device = layer:parameters()[1]:device() })
      self.by_layer[layer] = { path = path, layer = layer, load = load }
      self.layers[#self.layers + 1], biased = self.by_layer[layer], biased or layer.balance_bias ~= nil
    end
  end
  for _, name in ipairs({ "balance_loss", "router_z_loss" }) do
    if settings[name] and not self.layers[1] then core.raise("fit: %s needs a model with nn.Experts", name) end
  end
  if settings.bias_rate and not biased then core.raise("fit: bias_rate needs nn.Experts with balance_bias") end
  return self
end

-- A router's loss may be made inside a recompute, which it cannot leave. So it is never added to the step's loss, but
-- gets that loss's gradient, with whatever scale and weight that has, when backward reaches its layer.
local give_gradient = autograd.custom_op({
  forward = function(saved, loss, pass)
    saved.pass = pass
    return loss
  end,
  backward = function(saved, grad)
    saved.pass(grad:detach():keep())
    return grad
  end,
})

local take_gradient = autograd.custom_op({
  forward = function(saved, y, extra, take)
    saved.take, saved.dtype = take, extra:dtype()
    return y
  end,
  backward = function(saved, grad)
    local of_loss = saved.take()
    return grad, of_loss and of_loss:view({}):to(saved.dtype)
  end,
})

---@private
function Balance:extra_loss(routing)
  local balance, z = self.settings.balance_loss, self.settings.router_z_loss
  balance, z = balance and balance * routing.balance_loss, z and z * routing.z_loss
  return balance and z and balance + z or balance or z
end

---Calls `loss_fn(...)`, a training batch's forward pass. Its loss keeps its value.
---@param loss_fn fun(...): taper.Tensor
---@param ... any
---@return taper.Tensor
function Balance:forward(loss_fn, ...)
  if not (self.layers[1] and tp.is_grad_enabled()) then return loss_fn(...) end
  local graph, gradient = control.traced_taps, nil -- each trace and each loop's body has its own taps
  local function routed(layer, y, routing)
    local entry = self.by_layer[layer]
    if not entry then return y end
    if control.traced_taps ~= graph then
      core.warn("fit: %s runs in a loop's body, where its load is not counted and it is not balanced", entry.path)
      return y
    end
    if not modes.get("recomputing") then entry.load:add_(routing.load) end
    local extra = self:extra_loss(routing)
    return extra and take_gradient(y, extra, function() return gradient end) or y
  end
  return give_gradient(modes.with("routed", routed, loss_fn, ...), function(grad) gradient = grad end)
end

---Before a step's first batch.
function Balance:begin()
  for _, entry in ipairs(self.layers) do
    entry.load:zero_()
  end
end

---After its last.
function Balance:finish()
  for _, entry in ipairs(self.layers) do
    if dist.size() > 1 then entry.load:copy_(dist.all_reduce(entry.load, { op = "sum" })) end
    if self.settings.bias_rate and entry.layer.balance_bias then
      entry.layer:rebalance(entry.load, self.settings.bias_rate)
    end
  end
end

---The tokens that each expert got in the latest step, by its layer's path, to `get` later; nil with no layer.
---@return {get: fun(): table<string, integer[]>}?
function Balance:read_loads()
  if not self.layers[1] then return nil end
  local copies = {}
  for _, entry in ipairs(self.layers) do
    copies[entry.path] = entry.load:clone():keep()
  end
  local function get()
    local loads = {}
    for path, copy in pairs(copies) do
      loads[path] = copy:totable()
    end
    return loads
  end
  return { get = get }
end

return Balance
