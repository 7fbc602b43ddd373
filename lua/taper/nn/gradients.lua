-- What happens to gradients between backward and the optimiser.
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local members = require "taper.nn.members"
local tp = require "taper.tensor"

local nn = {}

local function gradients_of(op, parameters)
  if tp.is_tensor(parameters) then parameters = { parameters } end
  if type(parameters) ~= "table" or members.is_module(parameters) then
    core.raise("%s: expected a list of parameters, such as model:parameters()", op)
  end
  local grads, seen = {}, {}
  for _, p in ipairs(parameters) do
    handle.peek(op, p)
    if not seen[members.identity(p)] then grads[#grads + 1] = p.grad end
    seen[members.identity(p)] = true
  end
  return grads
end

local function check_limit(op, limit)
  if not tp.is_tensor(limit) and not (type(limit) == "number" and limit >= 0) then
    core.raise("%s: the limit must be a tensor or a number of at least 0, not %s", op, arguments.describe(limit))
  end
end

local function norm_of(grads)
  local total
  for _, grad in ipairs(grads) do
    local sum = composite.widen(grad):square():sum()
    total = total and total + sum or sum
  end
  return total and total:sqrt() or tp.zeros({})
end

---The Euclidean norm of all the parameters' gradients together, as a scalar on their device.
---@param parameters taper.Tensor|taper.Tensor[]
---@return taper.Tensor
function nn.grad_norm(parameters)
  return tp.fuse(function() return norm_of(gradients_of("grad_norm", parameters)) end)
end

---Scales the gradients so that their joint norm is at most `max_norm`, and returns the norm that they had.
---@param parameters taper.Tensor|taper.Tensor[]
---@param max_norm number|taper.Tensor
---@return taper.Tensor
function nn.clip_grad_norm_(parameters, max_norm)
  check_limit("clip_grad_norm_", max_norm)
  return tp.fuse(function()
    local grads = gradients_of("clip_grad_norm_", parameters)
    local norm = norm_of(grads)
    local factor = (max_norm / (norm + 1e-6)):clamp_max(1)
    for _, grad in ipairs(grads) do
      grad:mul_(factor)
    end
    return norm
  end)
end

---Clamps every element of the gradients to between -limit and limit.
---@param parameters taper.Tensor|taper.Tensor[]
---@param limit number|taper.Tensor
function nn.clip_grad_value_(parameters, limit)
  check_limit("clip_grad_value_", limit)
  tp.fuse(function()
    for _, grad in ipairs(gradients_of("clip_grad_value_", parameters)) do
      grad:copy_(grad:clamp(-limit, limit))
    end
  end)
end

---Adds up the gradient of a batch in `count` equal parts, so that only one part's activations exist at a time. Each
---tensor in `...` is split along its first dimension; `loss_fn` gets a part of each and returns its mean loss. Returns
---the mean of those losses.
---@param count integer
---@param loss_fn fun(...): taper.Tensor
---@param ... taper.Tensor
---@return taper.Tensor
function nn.accumulate(count, loss_fn, ...)
  local batch = { ... }
  arguments.integer("accumulate", "the count", count)
  for _, x in ipairs(batch) do
    if count < 1 or handle.Tensor.size(x, 1) % count ~= 0 then
      core.raise("accumulate: a batch of %d does not split into %d equal parts", x:size(1), count)
    end
  end
  local function part(index)
    local inputs = {}
    for i, x in ipairs(batch) do
      inputs[i] = x:chunk(count)[index]
    end
    local loss = loss_fn(unpack(inputs)) / count
    loss:backward()
    return loss:detach()
  end
  local total = tp.scope(part, 1)
  for index = 2, count do
    total = total + tp.scope(part, index)
  end
  return total
end

return nn
