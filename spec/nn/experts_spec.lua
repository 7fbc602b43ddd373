local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

---Every expert on every token, weighted by the kept scores.
local function dense(layer, x)
  local scores = layer.scores(layer.router(x))
  local kept = scores * scores:ge(scores:topk(layer.active, -1):amin(-1, { keepdim = true }))
  if layer.normalize then kept = kept / kept:sum(-1, { keepdim = true }) end
  local y = layer.shared_up and layer.shared_down(nn.swiglu(layer.shared_up(x))) or 0
  for i = 1, layer.experts do
    y = y + kept:narrow(-1, i, 1) * tp.linear(nn.swiglu(tp.linear(x, layer.up.weight[i])), layer.down.weight[i])
  end
  return y
end

local function with_gradients(layer, y) return { y, unpack(tp.grad(y:sin():sum(), layer:parameters())) } end

local Neighbours = nn.Experts:extend("Neighbours")

---The best expert, and the one before it.
function Neighbours:route(scores)
  local best = scores:argmax(2)
  local chosen = tp.stack({ best, (best + self.experts - 1) % self.experts }, 2)
  return scores:gather(2, chosen), chosen
end

local function rerouted(width)
  local layer = Neighbours(width, 8, { experts = 4, active = 2 })
  layer.router = nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 4))
  return layer
end

testing.each_device(function()
  describe("nn.Experts", function()
    before_each(function() tp.seed(1) end)

    it("equals every expert run densely, and so do its gradients", function()
      for _, options in ipairs({
        { experts = 5, active = 2 },
        { experts = 3, active = 1, scores = "sigmoid", normalize = false, shared = 2 },
      }) do
        local layer, x = nn.Experts(6, 4, options), tp.randn({ 2, 7, 6 })
        local wanted = with_gradients(layer, dense(layer, x))
        local function run(input) return with_gradients(layer, (layer(input))) end
        for _, each in ipairs({ run, tp.compile(run) }) do
          for i, got in ipairs(each(x)) do
            assert.close(got, wanted[i])
          end
        end
      end
    end)

    it("has losses of 0 for no tokens", function()
      local _, routing = nn.Experts(8, 4, { experts = 4, active = 2 })(tp.zeros({ 0, 8 }))
      assert.same({ 0, 0 }, { routing.balance_loss:item(), routing.z_loss:item() })
    end)

    it("drops no token when all choose alike, in one trace, and reports the load and the losses", function()
      local layer = nn.Experts(6, 4, { experts = 4, active = 2 })
      local run = tp.compile(function(x) return tp.no_grad(layer, x) end)
      run(tp.randn({ 9, 6 }))
      local x = tp.randn({ 1, 6 }):expand({ 9, 6 }):clone()
      local y, routing = run(x)
      assert.close(y, dense(layer, x))
      assert.same({ 0, 0, 9, 9 }, routing.load:sort():totable())
      local logits = layer.router(x[1])
      assert.close(routing.balance_loss, 2 * logits:softmax(1):topk(2):sum())
      assert.close(routing.z_loss, logits:exp():sum():log():square())
      assert.equal(1, run.traces)
    end)

    it("evens out the load with a bias", function()
      local layer = nn.Experts(6, 4, { experts = 4, active = 1, balance_bias = true })
      local x = tp.randn({ 64, 6 }) + 1
      local function busiest() return select(2, tp.no_grad(layer, x)).load end
      assert.is_true(busiest():amax():item() > 40)
      for _ = 1, 60 do
        layer:rebalance(busiest(), 0.01)
      end
      assert.is_true(busiest():amax():item() < 24)
    end)

    it("takes a user's router, and a user's choice of experts", function()
      local layer, x = rerouted(6), tp.randn({ 9, 6 })
      local scores = layer.router(x):softmax(-1)
      local chosen, y = scores:argmax(2), 0
      for i = 1, 4 do
        local weight = (chosen:eq(i - 1):logical_or(chosen:eq(i % 4)) * scores:select(2, i)):unsqueeze(2)
        y = y + weight * tp.linear(nn.swiglu(tp.linear(x, layer.up.weight[i])), layer.down.weight[i])
      end
      local wanted = with_gradients(layer, y)
      for i, got in ipairs(with_gradients(layer, (layer(x)))) do
        assert.close(got, wanted[i])
      end
    end)

    it("gives the autocast dtype, and routes in float32", function()
      local layer, x = nn.Experts(8, 8, { experts = 16, active = 2 }), tp.randn({ 64, 8 })
      local y, routing = tp.amp.autocast({}, layer, x)
      assert.equal("bfloat16", y:dtype())
      assert.identical(routing.z_loss, select(2, layer(x)).z_loss)
    end)
  end)
end)

it("nn.Experts refuses settings that cannot be", function()
  assert.error_matches(function() nn.Experts(4, 4, { experts = 2, active = 3 }) end, "3 of 2 experts")
  assert.error_matches(function() nn.Experts(4, 4, { active = 1 }) end, "experts must be")
  local plain = nn.Experts(4, 4, { experts = 2, active = 1 })
  assert.error_matches(function() plain:rebalance(tp.ones({ 2 }), 1) end, "without balance_bias")
end)

it("nn.Experts takes a function or a module as its activation, and refuses other values", function()
  local function run(activation)
    return (nn.Experts(6, 4, { experts = 3, active = 2, activation = activation })(tp.ones({ 5, 6 })))
  end
  assert.same({ 5, 6 }, run(nn.ReLU()):shape())
  assert.same({ 5, 6 }, run(tp.compile(nn.relu)):shape())
  assert.error_matches(function() run(3) end, "Experts: unknown activation 3")
end)

local compiles = tp.cuda.version("nvrtc") and it or pending

compiles("on Hopper, nn.Experts with a user's router gathers and gates inside its first product", function()
  tp.gemm.set_epilogues({ tile = { 128, 128, 64 }, schedule = "tma_pingpong", epilogue_schedule = "tma" })
  finally(function() tp.gemm.set_epilogues(true) end)
  local layer, products = rerouted(64), {}
  local function run(x) return (tp.no_grad(tp.amp.autocast, {}, layer, x)) end
  for _, step in ipairs(tp.explain(run, tp.zeros({ 200, 64 }, { dtype = "bfloat16" }), { target = "sm_90" }).steps) do
    assert.is_false(step.shape == "400x64" or step.shape == "25600")
    if step.name:find("^grouped") then products[#products + 1] = step.shape .. (step.name:match("_gated") or "") end
  end
  assert.same({ "400x16x64 nt_gated", "400x64x8 nt" }, products)
end)

compiles("in FP8, nn.Experts finds the amaxes of its routed rows among the tokens", function()
  local layer, gathers = nn.Experts(64, 32, { experts = 4, active = 2 }), 0
  local function run(x)
    local y = tp.amp.autocast({ recipe = "fp8" }, layer, x)
    return unpack(tp.grad(y:float():square():sum(), { layer.up.weight, layer.down.weight }))
  end
  local x = tp.zeros({ 200, 64 }, { dtype = "bfloat16" })
  for _, step in ipairs(tp.explain(run, x, { target = "sm_90" }).steps) do
    local ops = table.concat(step.ops, " ")
    if (step.shape == "896x64" or step.shape == "57344") and ops:find("gather") then
      gathers = gathers + 1
      assert.not_matches("amax", ops)
    end
  end
  assert.is_true(gathers >= 2)
end)

it("nn.Experts refuses a router or a route whose results do not fit", function()
  local layer, x = nn.Experts(4, 4, { experts = 4, active = 2 }), tp.ones({ 3, 4 })
  function layer.route(_, scores) return scores, tp.zeros({ 3, 2 }, { dtype = "int64" }) end
  assert.error_matches(function() layer(x) end, "not %(3, 4%) and %(3, 2%)")
  function layer.route(_, scores) return scores end
  assert.error_matches(function() layer(x) end, "two tensors")
  layer.router = nn.Linear(4, 3)
  assert.error_matches(function() layer(x) end, "logits %(tokens, 4%)")
end)

it("nn.Experts in bfloat16 still moves its bias by small steps", function()
  local layer = nn.Experts(4, 4, { experts = 2, active = 1, balance_bias = true }):clone():to("bfloat16")
  layer.balance_bias:fill_(1)
  layer:rebalance(tp.tensor({ 1, 3 }), 2 ^ -10)
  assert.same({ 1 + 2 ^ -10, 1 - 2 ^ -10 }, layer.balance_bias:totable())
  assert.equal("bfloat16", layer(tp.ones({ 3, 4 }):bfloat16()):dtype())
  assert.error_matches(function() layer:rebalance(tp.ones({ 1 }), 1) end, "each of 2 experts")
end)

it("nn.Experts stays finite when all of a token's sigmoid scores underflow", function()
  local layer = nn.Experts(4, 4, { experts = 3, active = 2, scores = "sigmoid" })
  tp.no_grad(function() layer.router.weight:fill_(-100) end)
  local y, routing = layer(tp.ones({ 2, 4 }))
  assert.is_true(y:isfinite():all():item() and routing.balance_loss:isfinite():item())
end)
