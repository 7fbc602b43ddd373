-- The built-in optimisers, written as a user would write one.
local Optimizer = require "taper.optim.optimizer"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local tp = require "taper.tensor"

local optim = {}

local function moment(state, name, p)
  state[name] = state[name] or tp.state(tp.zeros, p:shape(), { dtype = p:dtype(), device = p:device() })
  return state[name]
end

---Stochastic gradient descent. Options: `lr`, `momentum`, `nesterov`, `weight_decay` (added to the gradient).
---@class taper.optim.SGD: taper.optim.Optimizer
---@overload fun(parameters: table, options?: table): taper.optim.SGD
optim.SGD = Optimizer:extend("SGD", { lr = 1e-3, momentum = 0, nesterov = false, weight_decay = 0 })

function optim.SGD.update(_, p, grad, state, hyper)
  grad = grad + hyper.weight_decay * p
  if state.momentum or hyper.options.momentum ~= 0 then
    local velocity = moment(state, "momentum", p)
    velocity:copy_(hyper.momentum * velocity + grad)
    grad = hyper.nesterov and grad + hyper.momentum * velocity or velocity
  end
  p:sub_(hyper.lr * grad)
end

local function adam_step(p, grad, state, hyper)
  local beta1, beta2 = hyper.betas[1], hyper.betas[2]
  local mean, square = moment(state, "exp_avg", p), moment(state, "exp_avg_sq", p)
  mean:copy_(beta1 * mean + (1 - beta1) * grad)
  square:copy_(beta2 * square + (1 - beta2) * grad:square())
  local rate, correction = hyper.lr / (1 - beta1 ^ hyper.step), (1 - beta2 ^ hyper.step):rsqrt()
  return rate * mean / (square:sqrt() * correction + hyper.eps)
end

---Adam (Kingma and Ba, 2015). Options: `lr`, `betas`, `eps`, `weight_decay` (added to the gradient).
---@class taper.optim.Adam: taper.optim.Optimizer
---@overload fun(parameters: table, options?: table): taper.optim.Adam
optim.Adam = Optimizer:extend("Adam", { lr = 1e-3, betas = { 0.9, 0.999 }, eps = 1e-8, weight_decay = 0 })

function optim.Adam.update(_, p, grad, state, hyper)
  p:sub_(adam_step(p, grad + hyper.weight_decay * p, state, hyper))
end

---Adam with the decay apart from the gradient (Loshchilov and Hutter, 2019). Options: `lr`, `betas`, `eps`,
---`weight_decay`.
---@class taper.optim.AdamW: taper.optim.Optimizer
---@overload fun(parameters: table, options?: table): taper.optim.AdamW
optim.AdamW = optim.Adam:extend("AdamW", { weight_decay = 0.01 })

function optim.AdamW.update(_, p, grad, state, hyper)
  p:copy_(p * (1 - hyper.lr * hyper.weight_decay) - adam_step(p, grad, state, hyper))
end

---Brings each matrix's singular values near 1 by a quintic Newton-Schulz iteration in bfloat16. A tall matrix is
---multiplied from the right, which spares transposing it. The Gram matrix is its own transpose, and saying so halves
---the work of squaring it.
local function orthogonalized(matrix, steps, eps)
  local a, b, c = 3.4445, -4.775, 2.0315
  local tall, x = matrix:size(-2) > matrix:size(-1), matrix:bfloat16()
  local squares = x:float():square()
  if x:dim() > 2 then squares = squares:sum(-1, { keepdim = true }) end -- or a GPU gives each matrix to one block
  x = (x:float() / squares:sum({ -2, -1 }, { keepdim = true }):sqrt():clamp_min(eps)):bfloat16()
  for _ = 1, steps do
    local gram = tall and x:transpose(-2, -1):matmul(x) or x:matmul(x:transpose(-2, -1))
    local mix = (c * (gram:matmul(gram:transpose(-2, -1)) + b / c * gram:float())):bfloat16()
    local mixed = tall and x:matmul(mix) or mix:matmul(x)
    x = (a * x:float() + mixed):bfloat16()
  end
  return x:to(matrix:dtype())
end

---Momentum whose step is orthogonalised (Jordan et al., 2024), for the matrices of hidden layers. A group with
---`adamw = true` takes AdamW's steps instead: put embeddings, heads, gains and biases there. Options: `lr`, `momentum`,
---`nesterov`, `ns_steps`, `weight_decay`, `eps`, and for those groups `betas`. Each matrix of a stack (see
---nn.Parameter) is orthogonalised on its own; any other tensor is flattened after its first dimension.
---@class taper.optim.Muon: taper.optim.Optimizer
---@overload fun(parameters: table, options?: table): taper.optim.Muon
optim.Muon = optim.AdamW:extend("Muon", {
  lr = 1e-3,
  momentum = 0.95,
  nesterov = true,
  ns_steps = 5,
  weight_decay = 0.1,
  eps = 1e-7,
  adamw = false,
})

optim.Muon.companion_settings = { weight_decay = 0, adamw = true }

function optim.Muon:update(p, grad, state, hyper)
  if hyper.adamw then return optim.AdamW.update(self, p, grad, state, hyper) end
  if p:dim() < 2 then
    core.raise("Muon: a parameter of shape %s is no matrix; give it a group with adamw = true", arguments.shape_text(p))
  end
  local velocity = moment(state, "momentum", p):lerp_(grad, 1 - hyper.momentum)
  local direction = hyper.nesterov and grad:lerp(velocity, hyper.momentum) or velocity
  if not hyper.stack then direction = direction:flatten(2) end
  local rate = hyper.lr * math.max(1, direction:size(-2) / direction:size(-1)) ^ 0.5
  direction = orthogonalized(direction, hyper.options.ns_steps, hyper.eps):reshape(p:shape())
  p:copy_(p * (1 - hyper.lr * hyper.weight_decay) - rate * direction)
end

return optim
