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
