-- Data parallelism: every rank has its own batches, and gradients are averaged during backward.
local Round = require "taper.dist.buckets"
local arguments = require "taper.internal.arguments"
local collectives = require "taper.dist.collectives"
local companions = require "taper.amp.companions"
local core = require "taper.internal.core"
local guards = require "taper.internal.guards"
local handle = require "taper.tensor.handle"
local members = require "taper.nn.members"
local owners = require "taper.dist.owners"
local tp = require "taper.tensor"

local C = core.C

---@class taper.dist.ParallelOptions
---@field shard? "optimizer"|"weights" gives each parameter one owner, which alone keeps its gradient and its optimiser
---state, or its values as well
---@field gradient_dtype? "float32"|"bfloat16" what gradients travel and are summed in; float32 by default
---@field scaler? table a loss scaler, which then skips a step on all ranks or none
---@field bucket_bytes? number of float32 gradients that travel together; 25 MiB by default

---A model whose gradients the ranks average.
---@class taper.dist.Parallel
---@field package parameters taper.Tensor[] in the order in which their gradients are expected
---@field package options taper.dist.ParallelOptions
local Parallel = {}
Parallel.__index = Parallel

local equalized = setmetatable({}, { __mode = "k" })

---A recipe's learned parameters may take their first values from a rank's own batch, so they are made rank 0's once.
local function equalize(x)
  if guards.get(equalized, x) then return end
  x:copy_(collectives.broadcast(x:detach()))
  guards.set(equalized, x, true)
end

---Runs `loss:backward()` and leaves in each `.grad` its mean over the ranks, with what it held before. So to
---accumulate, call plain `backward` for all micro-batches but the last. With `shard`, call this for all of them; only a
---parameter's owner then has a `.grad`. A parameter that the loss does not reach counts as zeros.
---@param loss taper.Tensor
function Parallel:backward(loss)
  handle.peek("backward", loss)
  if not C.tp_dist_launched() then return loss:backward() end
  tp.no_grad(tp.scope, function()
    local all = companions.with(self.parameters)
    if self.options.shard then owners.adopt_companions(self.parameters) end
    owners.check_gradients(all)
    Round.new(all, self.options):run(loss)
    for i = #self.parameters + 1, #all do
      equalize(all[i])
    end
  end)
end

arguments.strict(Parallel)

local function split_random_stream(device)
  local stream = tp.random_state(device) -- {seed, offset}
  stream:copy_(collectives.broadcast(stream))
  stream[1]:add_(collectives.rank() * 2 ^ 40)
end

local watched = setmetatable({}, { __mode = "k" })

local function watch(p)
  if watched[p] or not p:is_floating_point() then return end
  local trained, weak = p.requires_grad, setmetatable({ p }, { __mode = "v" }) -- the tape holds the hook
  p:requires_grad_():register_hook(function(grad)
    if Round.current then Round.current:arrive(weak[1], grad) end
  end)
  p.requires_grad, watched[p] = trained, true
end

local OPTIONS = {
  shard = arguments.optional("string"),
  gradient_dtype = "float32",
  scaler = arguments.optional("table"),
  bucket_bytes = 25 * 2 ^ 20,
}

---Makes every rank's `model` equal to rank 0's, and gives each rank its own random stream. Without a launcher it
---changes nothing.
---@param model taper.nn.Module
---@param options? taper.dist.ParallelOptions
---@return taper.dist.Parallel
return function(model, options)
  options = arguments.options("parallel", options, OPTIONS)
  arguments.choice("parallel", "shard", options.shard or "weights", { optimizer = true, weights = true })
  arguments.choice("parallel", "gradient_dtype", options.gradient_dtype, { float32 = true, bfloat16 = true })
  if not members.is_module(model) or not model:parameters()[1] then
    core.raise("parallel: expected a module with parameters, got %s", arguments.describe(model))
  end
  local self = setmetatable({ parameters = model:parameters(), options = options }, Parallel)
  if collectives.size() == 1 and not C.tp_dist_launched() then return self end

  -- Layers are mostly made in the order in which they run, and backward meets them in reverse.
  table.sort(self.parameters, function(a, b) return members.serials[a] > members.serials[b] end)
  owners.assign(model, self.parameters, options.shard)
  for _, buffer in ipairs(model:buffers()) do
    tp.scope(function() buffer:copy_(collectives.broadcast(buffer)) end)
  end
  tp.scope(split_random_stream, self.parameters[1]:device())
  for _, p in ipairs(self.parameters) do
    watch(p)
  end
  if options.scaler then
    function options.scaler.agree(found) return collectives.all_reduce(found, { op = "max" }) end
  end
  return self
end
