-- Data parallelism: every rank has the whole model and its own batches, and gradients are averaged during backward.
local arguments = require "taper.internal.arguments"
local collectives = require "taper.dist.collectives"
local companions = require "taper.amp.companions"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local guards = require "taper.internal.guards"
local handle = require "taper.tensor.handle"
local members = require "taper.nn.members"
local tp = require "taper.tensor"

local C = core.C

---A model whose gradients the ranks average.
---@class taper.dist.Parallel
---@field package parameters taper.Tensor[] in the order in which their gradients are expected
---@field package bucket_bytes number
---@field package round? taper.dist.Round the backward pass that is running
local Parallel = {}
Parallel.__index = Parallel

---The buckets of one backward pass.
---@class taper.dist.Round
---@field buckets {[integer]: taper.Tensor, missing: integer, buffer?: taper.Tensor}[]
---@field bucket_of table<taper.Tensor, table>
---@field arrived table<taper.Tensor, boolean>
---@field late taper.Tensor[] parameters that got more gradient after their bucket was sent
---@field started integer

---The buckets are the same on every rank and start in order, whichever gradients come and whenever.
---@return taper.dist.Round
local function new_round(self)
  local round, room = { buckets = {}, bucket_of = {}, arrived = {}, late = {}, started = 0 }, 0
  for _, p in ipairs(companions.with(self.parameters)) do
    if p.requires_grad then
      local bytes = p:numel() * 4
      if bytes > room or #round.buckets == 0 then
        round.buckets[#round.buckets + 1], room = { missing = 0 }, self.bucket_bytes
      end
      local bucket = round.buckets[#round.buckets]
      bucket[#bucket + 1], bucket.missing, round.bucket_of[p], room = p, bucket.missing + 1, bucket, room - bytes
    end
  end
  return round
end

---A bucket's gradients as one vector, divided by the count of ranks. `arriving` is a gradient of `current` that
---backward has not added to its `.grad` yet.
local function packed(bucket, current, arriving)
  local parts = {}
  for i, p in ipairs(bucket) do
    local grad = p.grad
    if rawequal(p, current) then grad = grad and grad + arriving or arriving end
    parts[i] = composite.widen(grad or tp.zeros_like(p)):reshape({ p:numel() }) * (1 / collectives.size())
  end
  return tp.cat(parts)
end

local function start_next(round, current, arriving)
  round.started = round.started + 1
  local bucket = round.buckets[round.started]
  bucket.buffer = tp.fuse(packed, bucket, current, arriving):keep()
  core.check(C.tp_dist_start, C.TP_ALL_REDUCE, handle.pointer("backward", bucket.buffer), C.TP_SUM)
end

local function arrive(round, p, grad)
  local bucket = round.bucket_of[p]
  if bucket.buffer then return table.insert(round.late, p) end
  if not round.arrived[p] then bucket.missing = bucket.missing - 1 end
  round.arrived[p] = true
  while round.started < #round.buckets and round.buckets[round.started + 1].missing == 0 do
    start_next(round, p, grad)
  end
end

local function unpack_into_grads(bucket)
  local first = 1
  for _, p in ipairs(bucket) do
    p.grad = bucket.buffer:narrow(1, first, p:numel()):view(p:shape()):to(p:dtype()):clone()
    first = first + p:numel()
  end
end

local function run(round, loss)
  loss:backward()
  while round.started < #round.buckets do
    start_next(round)
  end
  local whole = {}
  for i, p in ipairs(round.late) do
    whole[i] = collectives.all_reduce(p.grad, { op = "mean" })
  end
  return whole
end

local equalized = setmetatable({}, { __mode = "k" })

---A recipe's learned parameters may take their first values from a rank's own batch, so they are made rank 0's once.
local function equalize_companions(self)
  local all = companions.with(self.parameters)
  for i = #self.parameters + 1, #all do
    if not guards.get(equalized, all[i]) then
      all[i]:copy_(collectives.broadcast(all[i]:detach()))
      guards.set(equalized, all[i], true)
    end
  end
end

---Runs `loss:backward()` and leaves in each `.grad` its mean over the ranks, with what it held before. So to
---accumulate, call plain `backward` for all micro-batches but the last. A parameter that the loss does not reach counts
---as zeros.
---@param loss taper.Tensor
function Parallel:backward(loss)
  handle.peek("backward", loss)
  if not C.tp_dist_launched() then return loss:backward() end
  local round = new_round(self)
  self.round = round
  tp.no_grad(tp.scope, function()
    local whole = core.finally(function()
      self.round = nil
      for i = 1, round.started do
        local buffer = round.buckets[i].buffer
        if buffer then core.check(C.tp_dist_wait, handle.pointer("backward", buffer)) end
      end
    end, run, round, loss)
    for _, bucket in ipairs(round.buckets) do
      tp.fuse(unpack_into_grads, bucket)
    end
    for i, p in ipairs(round.late) do
      p.grad = whole[i]
    end
    equalize_companions(self)
  end)
end

arguments.strict(Parallel)

local function split_random_stream(device)
  local stream = tp.random_state(device) -- {seed, offset}
  stream:copy_(collectives.broadcast(stream))
  stream[1]:add_(collectives.rank() * 2 ^ 40)
end

local function watch(self, p)
  local trained = p.requires_grad
  if not p:is_floating_point() then return end
  p:requires_grad_():register_hook(function(grad)
    if self.round and self.round.bucket_of[p] then arrive(self.round, p, grad) end
  end)
  p.requires_grad = trained
end

---Makes every rank's `model` equal to rank 0's, gives each rank its own random stream, and makes a `scaler` skip a step
---on all ranks or none. Without a launcher it changes nothing.
---@param model taper.nn.Module
---@param options? {scaler?: table, bucket_bytes?: number} buckets hold 25 MiB by default
---@return taper.dist.Parallel
return function(model, options)
  options = arguments.options("parallel", options, { scaler = arguments.optional("table"), bucket_bytes = 25 * 2 ^ 20 })
  if not members.is_module(model) or not model:parameters()[1] then
    core.raise("parallel: expected a module with parameters, got %s", arguments.describe(model))
  end
  local self = setmetatable({ parameters = model:parameters(), bucket_bytes = options.bucket_bytes }, Parallel)
  if collectives.size() == 1 and not C.tp_dist_launched() then return self end

  local state = model:state_dict()
  for _, name in ipairs(arguments.sorted_keys(state)) do
    tp.scope(function() state[name]:copy_(collectives.broadcast(state[name])) end)
  end
  tp.scope(split_random_stream, self.parameters[1]:device())
  -- Layers are mostly made in the order in which they run, and backward meets them in reverse.
  table.sort(self.parameters, function(a, b) return members.serials[a] > members.serials[b] end)
  for _, p in ipairs(self.parameters) do
    watch(self, p)
  end
  if options.scaler then
    function options.scaler.agree(found) return collectives.all_reduce(found, { op = "max" }) end
  end
  return self
end
