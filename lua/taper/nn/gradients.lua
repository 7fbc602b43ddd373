-- What happens to gradients between backward and the optimiser.
local arguments = require "taper.internal.arguments"
local companions = require "taper.amp.companions"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local members = require "taper.nn.members"
local shares = require "taper.internal.shares"
local targets = require "taper.nn.targets"
local tp = require "taper.tensor"

local nn = {}

local function gradients_of(op, parameters)
  if tp.is_tensor(parameters) then parameters = { parameters } end
  if type(parameters) ~= "table" or members.is_module(parameters) then
    core.raise("%s: expected a list of parameters, such as model:parameters()", op)
  end
  arguments.list(op, "the parameters", parameters)
  local grads, seen = {}, {}
  for _, p in ipairs(parameters) do
    handle.peek(op, p)
  end
  for _, p in ipairs(companions.with(parameters)) do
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

local function sum_of_squares(grads)
  local total
  for _, grad in ipairs(grads) do
    local sum = composite.widen(grad):square():sum()
    total = total and total + sum or sum
  end
  return total
end

---A sharded parameter's gradient is on one rank, so the squares are summed over the ranks.
local function norm_of(grads, parameters)
  parameters = tp.is_tensor(parameters) and { parameters } or parameters
  local total, ranks = sum_of_squares(grads), shares.ranks(parameters)
  if not ranks then return total and total:sqrt() or tp.zeros({}) end
  local dtype = "float32"
  for _, p in ipairs(parameters) do
    if not shares.of[p] then core.raise("a norm cannot mix the parameters of a sharded model with others") end
    if p:dtype() == "float64" then dtype = "float64" end
  end
  total = total or tp.zeros({}, { device = parameters[1]:device() })
  return ranks.reduce(total:to(dtype), "sum"):sqrt()
end

---The Euclidean norm of all the parameters' gradients together, as a scalar on their device.
---@param parameters taper.Tensor|taper.Tensor[]
---@return taper.Tensor
function nn.grad_norm(parameters)
  return tp.fuse(function() return norm_of(gradients_of("grad_norm", parameters), parameters) end)
end

---Scales the gradients so that their joint norm is at most `max_norm`, and returns the norm that they had.
---@param parameters taper.Tensor|taper.Tensor[]
---@param max_norm number|taper.Tensor
---@return taper.Tensor
function nn.clip_grad_norm_(parameters, max_norm)
  check_limit("clip_grad_norm_", max_norm)
  return tp.fuse(function()
    local grads = gradients_of("clip_grad_norm_", parameters)
    local norm = norm_of(grads, parameters)
    local factor = (max_norm / (norm + 1e-6)):clamp_max(1)
    for _, grad in ipairs(grads) do
      grad:copy_(composite.widen(grad) * factor) -- in float16 the factor itself could underflow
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

---The share of a batch's targets that part `index` of `count` holds, times `count`.
local function relative_share(labels, ignore_index, count, index)
  local counted = labels:long():ne(ignore_index):reshape({ count, labels:numel() / count }):sum(2):double()
  return counted[index] * count / counted:sum():clamp_min(1)
end

---Adds up the gradient of a batch in `count` equal parts, so that only one part's activations exist at a time, and
---returns the batch's loss. Each tensor in `...` is split along its first dimension; `loss_fn` gets a part of each and
---returns its mean loss. If that is a cross-entropy, the last tensor must be its targets: a part then weighs as much as
---its targets that are not ignored.
---@param count integer
---@param loss_fn fun(...): taper.Tensor
---@param ... taper.Tensor
---@return taper.Tensor
function nn.accumulate(count, loss_fn, ...)
  local batch = { ... }
  arguments.positive("accumulate", "the count", count)
  for i = 1, arguments.list("accumulate", "the batch", batch) do
    if handle.Tensor.size(batch[i], 1) % count ~= 0 then
      core.raise("accumulate: a batch of %d does not split into %d equal parts", batch[i]:size(1), count)
    end
  end
  local labels = batch[#batch]
  local function part(index)
    local inputs = {}
    for i, x in ipairs(batch) do
      inputs[i] = x:chunk(count)[index]
    end
    local loss, report = targets.count(loss_fn, unpack(inputs))
    if report and labels and not labels:is_floating_point() then
      loss = loss * relative_share(labels, report.ignore_index, count, index):to(loss:dtype())
    end
    loss = loss / count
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
