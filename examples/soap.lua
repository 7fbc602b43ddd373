-- SOAP (Vyas et al., 2024): Adam in the eigenbasis of Shampoo's preconditioner, against AdamW on a badly conditioned
-- regression.
-- usage: taper examples/soap.lua [STEPS]
local tp = require "taper"
local nn, optim, linalg = tp.nn, tp.optim, tp.linalg

local SOAP = optim.AdamW:extend("SOAP", { betas = { 0.95, 0.95 }, shampoo_beta = 0.95 })

local function first_state(p)
  local function eye(side) return tp.eye(p:size(side), { dtype = p:dtype(), device = p:device() }) end
  return tp.zeros_like(p), tp.zeros_like(p), eye(1), eye(2), 0 * eye(1), 0 * eye(2)
end

-- `left` and `right` hold the eigenvectors of the running averages of G Gᵀ and Gᵀ G. The first moment stays in the
-- parameter's own basis, and the second in theirs. What is no matrix takes AdamW's steps.
function SOAP:update(p, grad, state, hyper)
  if p:dim() ~= 2 then return optim.AdamW.update(self, p, grad, state, hyper) end
  if not state.mean then
    state.mean, state.square, state.left, state.right, state.rows, state.columns = tp.state(first_state, p)
  end
  local function rotated(x) return state.left:t():matmul(x):matmul(state.right) end
  local beta1, beta2 = unpack(hyper.betas)
  local mean = rotated(state.mean:lerp_(grad, 1 - beta1)) / (1 - beta1 ^ hyper.step)
  local square = state.square:lerp_(rotated(grad):square(), 1 - beta2) / (1 - beta2 ^ hyper.step)
  local direction = state.left:matmul(mean / (square:sqrt() + hyper.eps)):matmul(state.right:t())
  p:sub_(hyper.lr * (direction + hyper.weight_decay * p))
  state.rows:lerp_(grad:matmul(grad:t()), 1 - hyper.shampoo_beta)
  state.columns:lerp_(grad:t():matmul(grad), 1 - hyper.shampoo_beta)
end

-- Finds the eigenvectors anew. A GPU waits for `eigh`, so call this between compiled steps. The second moment follows
-- the turn of each basis, as variances of independent coordinates would.
function SOAP:refresh()
  for _, state in pairs(self.state) do
    if state.rows then
      local left, right = select(2, linalg.eigh(state.rows)), select(2, linalg.eigh(state.columns))
      local down, across = left:t():matmul(state.left):square(), state.right:t():matmul(right):square()
      state.square:copy_(down:matmul(state.square):matmul(across))
      state.left:copy_(left)
      state.right:copy_(right)
    end
  end
end

if tp.device_count("cuda") > 0 then tp.set_default_device("cuda") end
local steps, width = tonumber(arg[1]) or 400, 32

for _, Optimizer in ipairs({ optim.AdamW, SOAP }) do
  tp.seed(1)
  local mixing = nn.init.orthogonal_(tp.empty({ width, width })) * tp.pow(10, tp.linspace(0, -2, width)):unsqueeze(2)
  local sources = tp.randn({ 1024, width })
  local x, y = sources:matmul(mixing), sources:matmul(tp.randn({ width, 8 }) / width ^ 0.5):tanh()
  local model = nn.Sequential(nn.Linear(width, 64), nn.Tanh(), nn.Linear(64, 8))
  local schedule = optim.schedules.cosine({ steps = steps })
  local optimizer = Optimizer(model:parameters(), { lr = 0.1, weight_decay = 0, schedule = schedule })
  local step = tp.compile(function()
    local loss = nn.mse_loss(model(x), y)
    loss:backward()
    optimizer:step()
    optimizer:zero_grad()
    return loss
  end)
  local loss
  for i = 1, steps do
    loss = step()
    if Optimizer == SOAP and i % 10 == 1 then tp.scope(optimizer.refresh, optimizer) end
  end
  print(("%-5s  loss %.3g"):format(Optimizer.class_name, loss:item()))
end
