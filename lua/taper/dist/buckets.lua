-- One backward pass over several ranks. Gradients are packed into buckets as they come, and averaged while it goes on.
local autograd = require "taper.tensor.autograd"
local collectives = require "taper.dist.collectives"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local shares = require "taper.internal.shares"
local tp = require "taper.tensor"

local C = core.C

---Neighbouring parameters with one owner.
---@class taper.dist.Bucket
---@field [integer] taper.Tensor
---@field owner? integer the rank that gets the mean; nil for all
---@field missing integer how many gradients have not come
---@field buffer? taper.Tensor while it travels

---@class taper.dist.Round
---@field private options taper.dist.ParallelOptions
---@field private buckets taper.dist.Bucket[] the same on every rank; they start in order, whichever gradients come
---@field private traced boolean
---@field private lag integer how many complete buckets stay behind, so that weights can go before them
---@field private started integer
---@field private finished integer
---@field private position table<taper.Tensor, integer> of each parameter's bucket
---@field private arrived table<taper.Tensor, boolean>
---@field private late table<taper.Tensor, taper.Tensor> gradient that came after its bucket had started
---@field private means table<taper.Tensor, taper.Tensor> what each `.grad` will be
---@field private parameters taper.Tensor[]
local Round = {}
Round.__index = Round

---The pass that is running.
---@type taper.dist.Round?
Round.current = nil

local function owner_of(p) return shares.of[p] and shares.of[p].owner end

---@param parameters taper.Tensor[] in the order in which their gradients are expected
---@param options taper.dist.ParallelOptions
---@return taper.dist.Round
function Round.new(parameters, options)
  local self = { options = options, buckets = {}, started = 0, finished = 0, parameters = {}, traced = C.tp_tracing() }
  self.position, self.arrived, self.late, self.means = {}, {}, {}, {}
  -- Collectives run in order, so a bucket holds up the weights after it. With this lag, a compiled step can fetch two
  -- layers ahead, which take as long as the four of the forward pass.
  self.lag = options.shard == "weights" and self.traced and 1 or 0
  local bucket, room = nil, 0
  for _, p in ipairs(parameters) do
    if p.requires_grad then
      local bytes = p:numel() * 4
      if not bucket or bytes > room or bucket.owner ~= owner_of(p) then
        bucket, room = { missing = 0, owner = owner_of(p) }, options.bucket_bytes
        table.insert(self.buckets, bucket)
      end
      bucket[#bucket + 1], bucket.missing, self.position[p], room = p, bucket.missing + 1, #self.buckets, room - bytes
      table.insert(self.parameters, p)
      -- What an owner holds is a mean already, so it must not be averaged again.
      if bucket.owner and p.grad then self.means[p], p.grad = p.grad:keep(), nil end
    end
  end
  return setmetatable(self, Round)
end

-- ---- One bucket ----

---A bucket's gradients as one vector, divided by the count of ranks.
local function packed(bucket, gradient_of, dtype)
  local parts = {}
  for i, p in ipairs(bucket) do
    parts[i] = composite.widen(gradient_of(p) or tp.zeros_like(p)):reshape({ p:numel() }) * (1 / collectives.size())
    if dtype == "bfloat16" then parts[i] = parts[i]:to(dtype) end
  end
  return tp.cat(parts)
end

local function add_means(means, bucket)
  local first = 1
  for _, p in ipairs(bucket) do
    local mean = bucket.buffer:narrow(1, first, p:numel()):view(p:shape()):to(p:dtype())
    means[p], first = means[p] and means[p]:add_(mean) or mean:clone():keep(), first + p:numel()
  end
end

---@private
function Round:start_next(gradient_of)
  local bucket = self.buckets[self.started + 1]
  bucket.buffer = tp.fuse(packed, bucket, gradient_of, self.options.gradient_dtype):keep()
  collectives.start(bucket.owner and C.TP_SUM_TO_RANK or C.TP_ALL_REDUCE, bucket.buffer, bucket.owner or C.TP_SUM)
  self.started = self.started + 1
end

---Waits for the buckets that travel, and lets go of this rank's own gradients in them.
---@private
function Round:finish_started()
  local first = self.finished + 1
  while self.finished < self.started do
    self.finished = self.finished + 1
    collectives.wait(self.buckets[self.finished].buffer)
  end
  for i = first, self.finished do
    local bucket = self.buckets[i]
    if not bucket.owner or bucket.owner == collectives.rank() then tp.fuse(add_means, self.means, bucket) end
    bucket.buffer = nil
    for _, p in ipairs(bucket) do
      p.grad = nil
    end
  end
end

-- ---- The pass ----

local function held_gradient(p) return p.grad end

---Starts each bucket that is complete, as are the `lag` after it. When sharding, those before are finished first, so
---that a rank holds few gradients that are not its own.
---@private
function Round:start_complete(lag, gradient_of)
  local complete = self.started
  while self.buckets[complete + 1] and self.buckets[complete + 1].missing == 0 do
    complete = complete + 1
  end
  if self.options.shard and self.started < complete - lag then self:finish_started() end
  while self.started < complete - lag do
    self:start_next(gradient_of)
  end
end

---Takes note of a gradient that backward is about to add to `p.grad`.
---@param p taper.Tensor
---@param grad taper.Tensor
function Round:arrive(p, grad)
  local position = self.position[p]
  if not position then return end
  if position <= self.started then
    self.late[p] = (self.late[p] and self.late[p] + grad or grad:clone()):keep()
    return
  end
  if not self.arrived[p] then self.buckets[position].missing = self.buckets[position].missing - 1 end
  self.arrived[p] = true
  -- One more stays behind until the next weight has been asked for: see Round:resume.
  self:start_complete(self.options.shard == "weights" and self.lag + 1 or 0, function(each)
    if not rawequal(each, p) then return each.grad end
    return p.grad and p.grad + grad or grad
  end)
end

---Starts the buckets that have let a weight go first, once that has come. They must not become part of a layer that is
---compiled on its own.
function Round:resume()
  if C.tp_tracing() == self.traced then tp.no_grad(self.start_complete, self, self.lag, held_gradient) end
end

---@private
function Round:drive(loss)
  if self.options.shard then autograd.backward_with_early_leaves(loss) else loss:backward() end
  while self.started < #self.buckets do
    self:start_next(held_gradient)
  end
  for _, p in ipairs(self.parameters) do
    if self.late[p] then
      table.insert(self.buckets, { p, owner = owner_of(p) })
      self:start_next(function() return self.late[p] end)
    end
  end
end

---Runs the pass, and sets each `.grad`.
---@param loss taper.Tensor
function Round:run(loss)
  Round.current = self
  core.finally(function()
    Round.current = nil
    self:finish_started()
    for p, mean in pairs(self.means) do
      p.grad = mean
    end
  end, self.drive, self, loss)
end

return Round
