-- Sharding: giving each parameter one rank as its owner. A tensor is never cut, so any optimiser and any format sees
-- whole matrices, as it does on one rank.
local collectives = require "taper.dist.collectives"
local companions = require "taper.amp.companions"
local core = require "taper.internal.core"
local members = require "taper.nn.members"
local modes = require "taper.tensor.modes"
local shares = require "taper.internal.shares"
local tp = require "taper.tensor"
local weights = require "taper.dist.weights"

local C = core.C

local owners = {}

local function like(x) return { dtype = x:dtype(), device = x:device() } end

local function nothing(shape, options) return tp.full({}, 0 / 0, options):expand(shape) end

---A function that gives each cost to the rank with the least so far, and returns that rank.
local function dealer()
  local loads = {}
  return function(cost)
    local least = 0
    for rank = 1, collectives.size() - 1 do
      if (loads[rank] or 0) < (loads[least] or 0) then least = rank end
    end
    loads[least] = (loads[least] or 0) + cost
    return least
  end
end

local function share(owner, split, ranks)
  return { owner = owner, mine = owner == collectives.rank(), split = split, ranks = ranks }
end

---A write to another rank's matrix fails as one to any expanded tensor, so the message needs the cause.
local function explained(built, ...)
  if built then return ... end
  local why = ...
  if type(why) == "string" and why:find("elements overlap", 1, true) then
    why = why .. ". In tp.dist.build only one rank holds each matrix, so write to it only through nn.init"
  end
  error(why, 0)
end

---Calls `make(...)`, a model's class or a function that makes or loads a model, with each matrix of the built-in layers
---getting memory on one rank only. Give the model to tp.dist.parallel or tp.train.fit with `shard = "weights"` next.
---Until then, write to its parameters only through nn.init, and read none.
---@param make any
---@param ... any
---@return any ...
function owners.build(make, ...)
  if collectives.size() == 1 then return make(...) end
  local deal = dealer()
  local function new_matrix(shape, options, allocate)
    local x = nothing(shape, options)
    local own = share(deal(x:numel()), true)
    local p = members.Parameter(own.mine and allocate() or x)
    shares.of[p] = own
    return p
  end
  return explained(pcall(modes.with, "new_matrix", new_matrix, make, ...))
end

-- ---- An optimiser's step ----

---Refuses gradients that tp.dist.parallel has not averaged.
---@param parameters taper.Tensor[]
function owners.check_gradients(parameters)
  for _, p in ipairs(parameters) do
    if shares.of[p] and not shares.of[p].mine and p.grad then
      core.raise("%s has a gradient from a plain backward; with shard, use parallel:backward for every micro-batch",
        members.paths[p] or "a parameter")
    end
  end
end

---The whole parameters among these, as lists that travel as one: a matrix alone, and each owner's vectors together.
local function messages_of(parameters)
  local messages, by_key = {}, {}
  for _, p in ipairs(parameters) do
    local own = shares.of[p]
    if own and not own.split and p.requires_grad then
      local key = p:dim() > 1 and p or own.owner .. p:dtype()
      if not by_key[key] then
        by_key[key] = { owner = own.owner }
        messages[#messages + 1] = by_key[key]
      end
      table.insert(by_key[key], p:detach())
    end
  end
  return messages
end

local function joined(list)
  local flat = {}
  for i, x in ipairs(list) do
    flat[i] = x:reshape({ x:numel() })
  end
  return tp.cat(flat)
end

local function spread(buffer, list)
  local first = 1
  for _, x in ipairs(list) do
    x:copy_(buffer:narrow(1, first, x:numel()):view(x:shape()))
    first = first + x:numel()
  end
end

local function update(parameters, step)
  owners.check_gradients(parameters)
  step()
  local messages = messages_of(parameters)
  for _, message in ipairs(messages) do
    message.in_place = #message == 1 and message[1]:is_contiguous()
    message.buffer = message.in_place and message[1] or joined(message)
    collectives.start(C.TP_BROADCAST, message.buffer, message.owner)
  end
  for _, message in ipairs(messages) do
    collectives.wait(message.buffer)
    if not message.in_place then spread(message.buffer, message) end
  end
end

---@type taper.Ranks
local RANKS = {
  reduce = function(x, op) return collectives.all_reduce(x, { op = op }) end,
  update = update,
  gather = weights.gather,
  weight_for = weights.for_use,
  linear = weights.linear,
  remote = weights.remote,
}

-- ---- Choosing the owners ----

---The owner of each parameter: the largest matrices are dealt first, each with the vectors that follow it, so that
---their gradients can share a bucket.
local function choose(parameters)
  local runs, run = {}, nil
  for _, p in ipairs(parameters) do
    if not run or p:dim() > 1 then
      run = { cost = 0, position = #runs + 1 }
      runs[#runs + 1] = run
    end
    run[#run + 1], run.cost = p, run.cost + p:numel() * (p.requires_grad and 4 or 1) -- with a gradient and two moments
  end
  table.sort(runs, function(a, b) return a.cost > b.cost or a.cost == b.cost and a.position < b.position end)
  local deal, chosen = dealer(), {}
  for _, each in ipairs(runs) do
    local owner = deal(each.cost)
    for _, p in ipairs(each) do
      chosen[p] = owner
    end
  end
  return chosen
end

---The matrices that modules hold directly in their fields, since only a field's reading can gather one.
local function splittable(model)
  local found = {}
  for _, module in ipairs(model:modules()) do
    for _, member in ipairs(members.distinct(members.own(module), members.PARAMETER)) do
      local p = member[2]
      local plain = p:dim() > 1 and p:is_floating_point() and p:stored_dtype() == p:dtype()
      found[p] = found[p] ~= false and plain and rawequal(module.fields_[member[1]], p)
    end
  end
  return found
end

---Takes a parameter's values from the rank that built it, or from rank 0, to the ranks that keep them.
local function settle(p, own)
  local absent, source = shares.is_absent(p), shares.of[p] and shares.of[p].owner or 0
  local values = collectives.broadcast(p:detach(), { root = source })
  shares.of[p] = own
  if shares.is_absent(p) then
    p.data = nothing(p:shape(), like(p))
  elseif absent or own and own.split and not p:is_contiguous() then
    p.data = values:contiguous()
  else
    p:detach():copy_(values)
  end
end

local function shard_mode(parameters)
  for _, p in ipairs(parameters) do
    if shares.of[p] and shares.of[p].ranks then return shares.of[p].mode end
  end
end

---Makes the parameters equal on all ranks, and with `shard` gives each its owner. A sharded model stays as it is.
---@param model taper.nn.Module
---@param parameters taper.Tensor[] all of the model's, in the order of backward
---@param shard? "optimizer"|"weights"
function owners.assign(model, parameters, shard)
  local before = shard_mode(parameters)
  if before and before ~= shard then core.raise("parallel: the model is sharded already, with shard = %q", before) end
  local chosen, splits = shard and choose(parameters), shard == "weights" and splittable(model) or {}
  for _, p in ipairs(parameters) do
    if not (shares.of[p] and shares.of[p].ranks) then
      local own = chosen and share(chosen[p], splits[p] or false, RANKS) or nil
      if own then own.mode, p.grad = shard, nil end
      tp.scope(settle, p, own)
    end
  end
end

---Gives the parameters that a recipe has learned the owners of their weights, in whose optimiser state theirs lies.
---@param parameters taper.Tensor[]
function owners.adopt_companions(parameters)
  for _, p in ipairs(parameters) do
    for _, companion in ipairs(companions.of(p)) do
      shares.of[companion.tensor] = share(shares.of[p].owner, false, RANKS)
    end
  end
end

return owners
