-- A mixture of experts (Shazeer et al., 2017) that drops no token.
local Module = require "taper.nn.module"
local arguments = require "taper.internal.arguments"
local autocast = require "taper.amp.autocast"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local dispatch = require "taper.nn.dispatch"
local handle = require "taper.tensor.handle"
local init = require "taper.nn.initializers"
local linear = require "taper.nn.linear"
local members = require "taper.nn.members"
local mlp_activation = require "taper.nn.mlp_activation"
local modes = require "taper.tensor.modes"
local recipe_for = require("taper.tensor.product").recipe_for
local router_logits = require "taper.nn.router"
local row_map = require "taper.tensor.row_map"
local tp = require "taper.tensor"
local weight_for = require("taper.internal.shares").weight_for

local OPTIONAL, pass_on, extra = arguments.OPTIONAL, arguments.pass_on, arguments.extra_result

local nn = {}

-- While it is set, this mode is a function from a layer, its output and its routing to the output. Training sets it.
table.insert(modes.replayed, "routed")

---A linear map for each of several groups of rows: see tp.grouped_matmul. `weight` is (groups, out, in).
---@class taper.nn.GroupedLinear: taper.nn.Module
---@overload fun(groups: integer, in_features: integer, out_features: integer, options?: table): taper.nn.Module
nn.GroupedLinear = Module:extend("GroupedLinear")

---@param groups integer
---@param in_features integer
---@param out_features integer
---@param options? {std?: number}
function nn.GroupedLinear:init(groups, in_features, out_features, options)
  local op = "GroupedLinear"
  options = arguments.layer_options(op, options, { std = arguments.optional("number") })
  local bound = arguments.positive(op, "in_features", in_features) ^ -0.5
  local shape = { arguments.positive(op, "the groups", groups), arguments.positive(op, "out_features", out_features) }
  local weight = members.Parameter(init.parameter({ shape[1], shape[2], in_features }, options), { stack = true })
  self.weight = options.std and init.normal_(weight, 0, options.std) or init.uniform_(weight, -bound, bound)
end

---@param x taper.Tensor (rows, in_features), sorted by group
---@param counts taper.Tensor the rows of each group
---@param options? table as for tp.grouped_matmul
---@return taper.Tensor
function nn.GroupedLinear:forward(x, counts, options)
  return tp.grouped_matmul(x, weight_for(self, "stack", x):transpose(2, 3), counts, options)
end

function nn.GroupedLinear:extra_repr()
  return ("%d, %d, %d"):format(self.weight:size(1), self.weight:size(3), self.weight:size(2))
end

local SCORES = {
  softmax = function(logits) return logits:softmax(-1) end,
  sigmoid = function(logits) return logits:sigmoid() end,
}

---Several MLPs, of which a router picks `active` for each token. Every token reaches all that it picked.
---@class taper.nn.Experts: taper.nn.Module
---@overload fun(width: integer, hidden: integer, options: taper.nn.ExpertsOptions): taper.nn.Module
nn.Experts = Module:extend("Experts")

---@class taper.nn.ExpertsOptions
---@field experts integer
---@field active integer how many of them each token goes to
---@field scores? "softmax"|"sigmoid" of the router's logits ("softmax")
---@field normalize? boolean scale the chosen scores to a sum of 1 (true)
---@field shared? integer further experts that every token goes to (0)
---@field balance_bias? boolean choose by the scores plus a bias, which `rebalance` moves (false)
---@field activation? string|function as for nn.LayerNormMLP ("swiglu")
---@field std? number

---@param width integer
---@param hidden integer of each expert
---@param options taper.nn.ExpertsOptions
function nn.Experts:init(width, hidden, options)
  local op = "Experts"
  local chosen = arguments.layer_options(op, options, {
    experts = OPTIONAL, active = OPTIONAL, scores = "softmax", normalize = true, shared = 0, balance_bias = false,
    activation = OPTIONAL, std = OPTIONAL,
  })
  local experts = arguments.positive(op, "experts", chosen.experts)
  if arguments.positive(op, "active", chosen.active) > experts then
    core.raise("%s: %d of %d experts cannot be active", op, chosen.active, experts)
  end
  self.experts, self.active, self.normalize = experts, chosen.active, chosen.normalize
  self.scores = arguments.choice(op, "scores", chosen.scores, SCORES)
  local activation, gated = mlp_activation(op, chosen.activation or "swiglu")
  local raised, part = arguments.positive(op, "the hidden width", hidden) * (gated and 2 or 1), pass_on(chosen, "std")
  local unbiased = arguments.merged(part, { bias = false })
  self.activation = activation
  self.router = linear.Linear(width, experts, unbiased)
  self.up = nn.GroupedLinear(experts, width, raised, part)
  self.down = nn.GroupedLinear(experts, hidden, width, part)
  if chosen.shared ~= 0 then
    self.shared_up = linear.Linear(width, raised * arguments.positive(op, "shared", chosen.shared), unbiased)
    self.shared_down = linear.Linear(hidden * chosen.shared, width, unbiased)
  end
  if chosen.balance_bias then
    self.balance_bias = members.Buffer(tp.zeros({ experts }, { dtype = "float32", device = chosen.device }))
    members.uncast[self.balance_bias] = true -- in 16 bits, its small steps would be rounded away
  end
end

---Each row over its sum. Sigmoid scores can all underflow to 0.
local function normalized(scores) return scores / scores:sum(2, { keepdim = true }):clamp_min(1e-20) end

---Picks each token's experts. A subclass may route in another way.
---@param scores taper.Tensor (tokens, experts)
---@return taper.Tensor weights (tokens, active) by which the experts' outputs are multiplied
---@return taper.Tensor chosen (tokens, active), from 0
function nn.Experts:route(scores)
  local _, chosen = (self.balance_bias and scores + self.balance_bias or scores):detach():topk(self.active, 2)
  local weights = scores:gather(2, chosen)
  return self.normalize and normalized(weights) or weights, chosen
end

---The router's logits, their scores, and what `route` makes of those. A user may have replaced either part.
local function choose(self, tokens)
  local logits, shape_text = composite.widen(router_logits(self.router, tokens)), arguments.shape_text
  if logits:dim() ~= 2 or logits:size(2) ~= self.experts then
    core.raise("Experts: the router must give logits (tokens, %d), not %s", self.experts, shape_text(logits))
  end
  local scores = self.scores(logits)
  local weights, chosen = self:route(scores)
  if not (tp.is_tensor(weights) and tp.is_tensor(chosen)) then
    core.raise("Experts: route must return two tensors, the weights and the experts")
  end
  if chosen:dim() ~= 2 or #chosen ~= #tokens or shape_text(weights) ~= shape_text(chosen) then
    core.raise("Experts: route must give weights and experts of one shape (%d, active), not %s and %s",
      #tokens, shape_text(weights), shape_text(chosen))
  end
  return logits, scores, weights, chosen
end

---The hidden rows times their factors. Those go in before a gate, or backward would need its result without them too.
local function activated(self, raised, factors)
  local _, gate = mlp_activation("Experts", self.activation)
  if not gate then return (self.activation(raised) * factors):to(raised:dtype()) end
  local halves = raised:chunk(2, 2)
  return (gate(halves[1]) * (halves[2] * factors)):to(raised:dtype())
end

---The sum of the chosen experts' outputs, and how many tokens each expert got. The weights multiply the hidden rows,
---which are the narrower, and backward then needs no expert's output.
local function run_experts(self, tokens, weights, chosen)
  local recipe = recipe_for(tokens, tokens)
  local options = { aligned = recipe and chosen:numel() > 0 and recipe:group_multiple() or nil }
  local plan = dispatch(chosen, self.experts, options.aligned)
  local rows = row_map.spread(tokens:to(autocast.activation_dtype(tokens)), plan.tokens)
  local factors = row_map.spread(weights:reshape({ -1, 1 }), plan.pairs)
  local hidden = tp.fuse(activated, self, self.up(rows, plan.counts, options), factors)
  return row_map.combine(self.down(hidden, plan.counts, options), plan.tokens), plan.load
end

---Besides the output, gives two losses that you may add to yours, and the load. The balancing loss (Fedus et al., 2021)
---is 1 when tokens spread evenly. The z loss (Zoph et al., 2022) keeps the router's logits small.
---@param x taper.Tensor (..., width)
---@return taper.Tensor y
---@return {balance_loss: taper.Tensor, z_loss: taper.Tensor, load: taper.Tensor} routing
function nn.Experts:forward(x)
  handle.peek("Experts", x)
  local tokens = x:reshape({ -1, x:size(-1) })
  local logits, scores, weights, chosen = choose(self, tokens)
  local y, load = run_experts(self, tokens, weights, chosen)
  if self.shared_up then y = y + self.shared_down(self.activation(self.shared_up(tokens))) end
  local function mean(rows) return #rows > 0 and rows:mean(1) or rows:sum(1) end -- no tokens give no loss
  local shares = mean(normalized(scores))
  local routing = { load = load, z_loss = mean(logits:logsumexp(2):square()) }
  routing.balance_loss = (shares * load:to(shares:dtype())):sum() * (self.experts / math.max(chosen:numel(), 1))
  local routed = modes.get("routed")
  return (routed and routed(self, y, routing) or y):view(x:shape()), extra(routing)
end

---Moves each expert's bias by `rate` towards an even load (Wang et al., 2024). Call it after a step's backward pass.
---@param load taper.Tensor as `forward` gave it, or its sum over batches and ranks
---@param rate number such as 1e-3
function nn.Experts:rebalance(load, rate)
  if not self.balance_bias then core.raise("rebalance: the layer was made without balance_bias") end
  arguments.positive_number("rebalance", "the rate", rate)
  load = handle.Tensor.float(load)
  if load:dim() ~= 1 or #load ~= self.experts then
    core.raise("rebalance: expected a load for each of %d experts, got %s", self.experts, arguments.shape_text(load))
  end
  self.balance_bias:add_((load:mean() - load):sign() * rate)
end

function nn.Experts:extra_repr() return ("experts = %d, active = %d"):format(self.experts, self.active) end

return nn
