-- An optimiser's products of one shape run as a batch, and give what each would alone.
local testing = require "taper.testing"
local tp = require "taper"

local nn, optim = tp.nn, tp.optim

---Whitens from both sides with running statistics: products that feed state, products of that state, a norm between two
---products, and a matrix that all parameters share.
local Whitening = optim.Optimizer:extend("Whitening")

function Whitening:update(p, grad, state, hyper)
  state.left = state.left or tp.state(tp.eye, p:size(1))
  state.left:mul_(0.5):add_(grad:matmul(grad:t()) / grad:numel())
  local x = state.left:matmul(grad)
  x = (x / x:square():sum():sqrt() - x:mean(1) * 0.1):matmul(grad:t())
  p:sub_(hyper.lr * x:narrow(2, 1, 4):matmul(self.mixer:narrow(2, 1, p:size(2)):clone()))
end

local function parameters(shapes)
  local list = {}
  tp.seed(1)
  for i, shape in ipairs(shapes) do
    list[i] = nn.Parameter(tp.randn(shape), { stack = #shape == 3 })
    list[i].grad = tp.randn(shape)
  end
  return list
end

local function products_in(fn)
  local count = 0
  for _, step in ipairs(tp.explain(fn).steps) do
    count = count + (step.flops > 0 and 1 or 0)
  end
  return count
end

local SHAPES = { { 8, 16 }, { 24, 8 }, { 8, 16 }, { 7, 5 }, { 24, 8 }, { 8, 16 }, { 7, 5 }, { 8, 8 } }

testing.each_device(function()
  for name, case in pairs({ Muon = { optim.Muon, 15, 2e-3 }, ["a user's optimiser"] = { Whitening, 4, 1e-5 } }) do
    it(name .. " runs each shape as a batch, with the result of one matrix at a time", function()
      local mixer = tp.randn({ 4, 16 })
      local function stepper(params)
        local optimizer = case[1](params, { lr = 0.1 })
        optimizer.mixer = mixer
        return function() optimizer:step() end
      end
      local alone, eager, compiled = parameters(SHAPES), parameters(SHAPES), parameters(SHAPES)
      local steps = { tp.compile(stepper(compiled)), stepper(eager) }
      for _, p in ipairs(alone) do
        steps[#steps + 1] = stepper({ p })
      end
      for _, step in ipairs(steps) do
        step()
        step()
      end
      for i, p in ipairs(alone) do
        assert.close(eager[i], p, { atol = case[3] })
        assert.close(compiled[i], p, { atol = 4 * case[3] })
      end
      assert.equal(4 * case[2], products_in(steps[1]))
    end)
  end

  it("Muon takes each matrix of a stack on its own, and flattens any other tensor", function()
    local stack = parameters({ { 3, 24, 8 } })[1]
    local flat, unmarked, matrices = nn.Parameter(stack:detach():flatten(2):clone()), nn.Parameter(stack:clone()), {}
    flat.grad, unmarked.grad = stack.grad:flatten(2), stack.grad
    for i = 1, 3 do
      matrices[i] = nn.Parameter(stack:detach()[i]:clone())
      matrices[i].grad = stack.grad[i]:clone()
    end
    optim.Muon({ stack, flat, unmarked, unpack(matrices) }, { lr = 0.1 }):step()
    assert.close(stack, tp.stack(matrices), { atol = 2e-3 })
    assert.close(unmarked:flatten(2), flat, { atol = 2e-3 })
    assert.is_not.close(unmarked, stack, { atol = 1e-2 })
    assert.error_matches(function() nn.Parameter(tp.ones({ 2, 2 }), { stack = true }) end, "3 dimensions or more")
  end)

  it("never batches a product with one that it waits for", function()
    local a, b = tp.eye(4) * 2, tp.eye(4) * 3
    tp.compile(function(flag)
      tp.when(flag, function()
        a:copy_(a:matmul(a))
        b:copy_(a:matmul(b))
      end)
    end)(tp.tensor(true))
    assert.close(b, tp.eye(4) * 12)
  end)

  it("an optimiser's products are hidden from recipes and from the monitor", function()
    local plain, watched, monitor = parameters(SHAPES), parameters(SHAPES), require("taper.amp.monitor").new()
    local optimizer = optim.Muon(watched)
    optim.Muon(plain):step()
    monitor:watch(optimizer.step, optimizer)
    optim.Muon(plain):step()
    optimizer = optim.Muon(watched)
    monitor:watch(tp.amp.autocast, { recipe = "mxfp4" }, optimizer.step, optimizer)
    assert.same({}, monitor:rows())
    assert.identical(watched[1], plain[1])
  end)
end)

local compiles = tp.cuda.version("nvrtc") and it or pending

compiles("on Hopper, Muon shares the norms of a few large matrices among all the multiprocessors", function()
  local stack = nn.Parameter(tp.zeros({ 4, 1024, 512 }), { stack = true })
  stack.grad = tp.zeros_like(stack)
  local optimizer, blocks = optim.Muon({ stack }, { ns_steps = 1 }), nil
  for _, step in ipairs(tp.explain(function() optimizer:step() end, { target = "sm_90" }).steps) do
    if table.concat(step.ops, " "):find("square") then blocks = step.blocks end
  end
  assert.is_true(blocks >= 132)
end)

compiles("on Hopper, a step that may be skipped takes Muon's momenta, directions and norms in one launch", function()
  local optimizer, norms = optim.Muon(parameters({ { 256, 512 }, { 512, 256 }, { 256, 512 } }), { ns_steps = 1 }), {}
  local function step(flag) tp.when(flag, optimizer.step, optimizer) end
  for _, launch in ipairs(tp.explain(step, tp.tensor(true), { target = "sm_90" }).steps) do
    if table.concat(launch.ops, " "):find("lerp where lerp.*square sum") then norms[#norms + 1] = launch.shape end
  end
  assert.same({ "list of 3" }, norms)
end)

compiles("on Hopper, Muon holds the direction of one matrix at a time if they are too large for a batch", function()
  local matrices = {}
  for i = 1, 3 do
    matrices[i] = nn.Parameter(tp.zeros({ 2048, 8320 }))
    matrices[i].grad = tp.zeros_like(matrices[i])
  end
  local optimizer = optim.Muon(matrices, { ns_steps = 1 })
  local function step(flag) tp.when(flag, optimizer.step, optimizer) end
  assert.is_true(tp.explain(step, tp.tensor(true), { target = "sm_90" }).arena_bytes < 2 * 4 * matrices[1]:numel())
end)
