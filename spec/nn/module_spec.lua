local testing = require "taper.testing"
local tp = require "taper"

local nn, amp = tp.nn, tp.amp

local Net = nn.Module:extend("Net")

function Net:init()
  self.scale = nn.Parameter(tp.ones({ 2 }))
  self.calls = nn.Buffer(tp.zeros({}, { dtype = "int64" }))
  self.layers = {}
  for i = 1, 2 do
    self.layers[i] = nn.Linear(2, 2)
  end
end

function Net:forward(x)
  for _, layer in ipairs(self.layers) do
    x = layer(x)
  end
  return x * self.scale
end

local function names(list)
  for i, member in ipairs(list) do
    list[i] = member[1]
  end
  return list
end

describe("nn.Module", function()
  it("lists members in sorted path order, with numbers in numeric order", function()
    local net = Net()
    local expected = { "layers.1.bias", "layers.1.weight", "layers.2.bias", "layers.2.weight", "scale" }
    assert.same(expected, names(net:named_parameters()))
    assert.same({ "calls" }, names(net:named_buffers()))
    assert.same({ "", "layers.1", "layers.2" }, names(net:named_modules()))
    assert.equal(14, net:num_parameters())
    local long = nn.Sequential()
    for _ = 1, 10 do
      long:append(nn.ReLU())
    end
    assert.same({ "9", "10" }, { unpack(names(long:named_children()), 9) })
  end)

  it("inherits, and prints its tree", function()
    local Wide = Net:extend("Wide")
    assert.is_true(Wide():is_a(Net) and not Net():is_a(Wide))
    local printed = "Sequential(\n  (1): Sequential(\n    (1): Linear(2, 3)\n  )\n  (2): Dropout(0.25)\n)"
    assert.equal(printed, tostring(nn.Sequential(nn.Sequential({ nn.Linear(2, 3) }), nn.Dropout(0.25))))
  end)

  it(
    "keeps parameters and buffers that were made in a scope",
    function() assert.same({ 1, 2 }, tp.scope(Net)(tp.ones({ 1, 2 })):shape()) end
  )

  it("names the class that has no forward", function()
    assert.error_matches(function() nn.Module:extend("Idle")()(tp.ones({ 1 })) end, "Idle has no forward")
  end)

  it("refuses a class where a layer belongs", function()
    assert.error_matches(function() nn.Sequential(nn.ReLU) end, "entry 1 must be a module or a function")
  end)

  it("refuses a plain tensor in a parameter's place", function()
    assert.error_matches(function() Net().scale = tp.ones({ 2 }) end, '"scale" needs an nn.Parameter')
  end)

  it("puts the layer's path in errors, also after surgery, and unwinds", function()
    local model = nn.Sequential(nn.ReLU(), Net())
    assert.error_matches(function() model(tp.ones({ 3 })) end, "2%.layers%.1: linear: inner sizes")
    model[2].layers[2] = nn.Linear(5, 2)
    assert.error_matches(function() model(tp.ones({ 2 })) end, "2%.layers%.2: linear")
    local block = nn.LayerNormLinear(2, 2)
    block.linear = nn.Sequential(block.linear)
    assert.error_matches(function() block.linear(tp.ones({ 3 })) end, "linear%.1: linear")
    assert.error_matches(function() tp.ones({ 2 }):view({ 3 }) end, "^view")
  end)

  describe("activation dtype", function()
    it("is autocast's inside autocast", function()
      local layer = nn.Linear(2, 2)
      for _, dtype in ipairs({ "bfloat16", "float16", "float32" }) do
        assert.equal(dtype, amp.autocast({ dtype = dtype }, layer, tp.ones({ 2 }, { dtype = "bfloat16" })):dtype())
        assert.equal(dtype, layer.activation_dtype)
      end
      assert.error_matches(
        function() amp.autocast({ dtype = "float64" }, print) end,
        "bfloat16 or float16, not float64"
      )
    end)

    it("must be the parameters' outside, each time that either changes", function()
      local layer, x = nn.Linear(2, 2, { bias = false }), tp.ones({ 2 })
      layer(x)
      assert.error_matches(function() layer(x:half()) end, '"weight" is float32 but the input is float16')
      layer.weight.data = layer.weight:bfloat16()
      assert.error_matches(function() layer(x) end, '"weight" is bfloat16 but the input is float32')
      layer:to("float32").bias = nn.Parameter(x:half())
      assert.error_matches(function() layer(x) end, '"bias" is float16')
    end)
  end)

  it("runs hooks until they are removed", function()
    local layer, x, seen = nn.Identity(), tp.ones({ 1 }, { requires_grad = true }), nil
    local hooks = {
      layer:register_forward_pre_hook(function(_, inputs) return inputs[1] * 2 end),
      layer:register_forward_hook(function(_, inputs, output) return output * inputs[1] end),
      layer:register_backward_hook(function(module, grad)
        seen = module
        return grad * 10
      end),
    }
    local y = layer(x)
    y:backward()
    assert.same({ 4, 80, true }, { y:item(), x.grad:item(), seen == layer })
    for _, hook in ipairs(hooks) do
      hook.remove()
    end
    assert.equal(1, layer(x):item())
  end)

  it("checks a whole state dict before it changes anything", function()
    local net, dict = Net(), Net():state_dict()
    local before = net.layers[1].weight:clone()
    dict.scale = tp.ones({ 1 })
    assert.error_matches(function() net:load_state_dict(dict) end, "scale must have shape %(2%), not %(1%)")
    dict.scale, dict.extra = nil, before
    assert.error_matches(function() net:load_state_dict(dict) end, "missing {scale}, unexpected {extra}")
    assert.identical(net.layers[1].weight, before)
    local report = net:load_state_dict(dict, { strict = false })
    assert.same({ missing_keys = { "scale" }, unexpected_keys = { "extra" } }, report)
    assert.identical(net.layers[1].weight, dict["layers.1.weight"])
  end)

  it("loads paths that count list entries from 0 when asked, and suggests that", function()
    local model = nn.Sequential(nn.Linear(1, 1, { bias = false }), nn.Linear(1, 2, { bias = false }))
    local dict = { ["0.weight"] = tp.full({ 1, 1 }, 2), ["1.weight"] = tp.full({ 2, 1 }, 3) }
    assert.error_matches(function() model:load_state_dict(dict) end, "pass lists_from = 0")
    model:load_state_dict(dict, { lists_from = 0 })
    assert.same({ 6, 6 }, model(tp.ones({ 1 })):totable())
  end)

  it("refuses two values for one tied weight", function()
    local net = Net()
    local dict = Net():state_dict()
    net.layers[2].weight = net.layers[1].weight
    assert.error_matches(function() net:load_state_dict(dict) end, "layers.1.weight and layers.2.weight differ")
    dict["layers.2.weight"] = dict["layers.1.weight"]:clone()
    net:load_state_dict(dict)
    assert.identical(net.layers[2].weight, dict["layers.1.weight"])
  end)

  it("in a Sequential gets the further arguments that it takes", function()
    local model = nn.Sequential(nn.ReLU(), nn.Sequential(nn.relu), nn.Sequential(function(x, y) return x * y end))
    assert.equal(6, model(tp.tensor(2), 3):item())
    assert.error_matches(function() nn.Sequential(model[1], model[2])(tp.tensor(2), 4) end, "got 4 as well")
  end)

  it("takes PyTorch's inplace, and leaves the input alone", function()
    local x = tp.tensor({ -1, 2 })
    local model = nn.Sequential(nn.LeakyReLU(0.5, true), nn.Dropout(0, true), nn.ReLU(true), nn.ReLU(false))
    assert.same({ { 0, 2 }, { -1, 2 } }, { model(x):totable(), x:totable() })
  end)

  it("uses or refuses every argument and option", function()
    local x = tp.ones({ 2, 2 })
    for cause, call in pairs({
      ["Linear:init: takes .* got true"] = function() nn.Linear(2, 2, {}, true) end,
      ["Linear:forward: takes"] = function() nn.Linear(2, 2)(x, x) end,
      ["ReLU: inplace must be a boolean"] = function() nn.ReLU(0.1) end,
      ["AdaptiveAvgPool2d:init"] = function() nn.AdaptiveAvgPool2d(1, { stride = 2 }) end,
      ["KVCache: takes only a length"] = function() nn.KVCache(8, { dtype = "bfloat16" }) end,
      ["softplus: takes"] = function() nn.softplus(x, 2) end,
      ["kaiming_normal_: takes"] = function() nn.init.kaiming_normal_(x, 2) end,
      ['unknown option "train"'] = function() nn.dropout(x, 0, { train = true }) end,
      ["element 2 of the layers is nil"] = function() nn.Sequential({ nn.ReLU(), nil, nn.ReLU() }) end,
      ['has the key "head"'] = function() nn.ModuleList({ head = nn.ReLU() }) end,
      ["element 1 of the parameters"] = function() nn.clip_grad_norm_({ nil, x }, 1) end,
      ["which the options contradict"] = function() nn.Linear(2, 2, { weight = x, dtype = "float16" }) end,
      ["eps is for the built%-in norms"] = function() nn.LayerNormLinear(2, 2, { norm = nn.RMSNorm, eps = 1 }) end,
      ["width 3 does not fit"] = function() nn.LayerNorm(3, { elementwise_affine = false })(x) end,
      ['"default": unknown option "factor"'] = function() nn.RotaryEmbedding({ scaling = { factor = 2 } }) end,
      ["entry 1 is nil"] = function()
        local model = nn.Sequential(nn.ReLU(), nn.Tanh())
        model[1] = nil
        model(x)
      end,
    }) do
      assert.error_matches(call, cause)
    end
    assert.equal("float64", nn.LayerNormLinear(2, 2, { norm = nn.RMSNorm, dtype = "float64" }).norm.weight:dtype())
  end)

  testing.each_device(function(device)
    it("moves and casts in place, with gradients, and leaves integer buffers", function()
      local net = Net():to("cpu")
      local scale = net.scale
      net(tp.ones({ 2 }, { device = "cpu" })):sum():backward()
      tp.scope(net.to, net, device, "bfloat16")
      assert.is_true(rawequal(scale, net.scale) and scale.requires_grad)
      assert.same({ "bfloat16", "bfloat16", "int64" }, { scale:dtype(), scale.grad:dtype(), net.calls:dtype() })
      assert.matches(device, net.calls:device())
    end)

    it("follows train and eval in a compiled function, with one trace for each", function()
      local model, x = nn.Sequential(nn.Dropout(0.5)), tp.ones({ 64 })
      local run = tp.compile(model)
      for _ = 1, 2 do
        model:train()
        assert.equal(0, run(x):amin():item())
        model:eval()
        assert.identical(run(x), x)
      end
      assert.equal(2, run.traces)
    end)

    it("traces again when a parameter, a submodule, a list or a hook changes", function()
      local net, x = Net(), tp.ones({ 2 })
      local run = tp.compile(function() return tp.no_grad(net, x) end)
      local changes = {
        function() net.scale = nn.Parameter(tp.full({ 2 }, 3)) end,
        function() net.layers[1].bias = nil end,
        function() net.layers[2] = nn.Linear(2, 2) end,
        function() net.layers[3] = nn.Tanh() end,
        function()
          net:register_forward_hook(function(_, _, y) return y + 1 end)
        end,
      }
      run()
      for i, change in ipairs(changes) do
        change()
        assert.close(run(), net(x))
        assert.equal(i + 1, run.traces)
      end
    end)

    it("traces again when its own tables, its class or an object that it is given change", function()
      local Gain = nn.Module:extend("Gain")
      local Child, Helper = Gain:extend("Child"), { bias = 0 }
      function Gain:forward(batch)
        return batch.x * self.config.gains[1] * (self.config.sign or 1) + self.helper.bias
      end
      function Child:forward(batch) return Gain.forward(self, batch) end
      local module, batch = Child(), setmetatable({ x = tp.ones({ 1 }) }, {})
      module.config, module.helper = { gains = { 2 }, floor = 0 / 0 }, setmetatable({}, { __index = Helper })
      local run = tp.compile(module)
      for i, change in ipairs({
        function() end,
        function() module.config.gains[1] = 5 end,
        function() module.config.sign = -1 end,
        function() Helper.bias = 1 end,
        function() module.helper.bias = 2 end,
        function() batch.x = tp.full({ 1 }, 3) end,
        function() Gain.forward = function(_, given) return given.x * 7 end end,
      }) do
        change()
        assert.same({ module(batch):item(), module(batch):item() }, { run(batch):item(), run(batch):item() })
        assert.equal(i, run.traces)
      end
    end)

    it("needs one trace although it keeps state and results in its tables", function()
      local module = nn.Module:extend("Keeper")()
      module.kept = {}
      function module:forward(x)
        self.kept.sum, self.kept.last = self.kept.sum or tp.state(tp.zeros, {}), x * 2
        return self.kept.sum:add_(x):clone()
      end
      local run, x = tp.compile(module), tp.ones({})
      assert.same({ 1, 2, 3, 1 }, { run(x):item(), run(x):item(), run(x):item(), run.traces })
    end)

    it("traces again when the functions in a Sequential change", function()
      local model, x = nn.Sequential(tp.exp), tp.tensor(2)
      local run = tp.compile(model)
      run(x)
      model[1] = tp.neg
      assert.equal(-2, run(x):item())
      model:append(tp.square)
      assert.equal(4, run(x):item())
    end)

    it("lists a parameter that is added after a trace", function()
      local net = Net()
      local count = tp.compile(function() return net:num_parameters() end)
      assert.equal(14, count())
      net.layers[1].extra = nn.Parameter(tp.ones({ 3 }))
      assert.equal(17, count())
    end)

    it("clones into storage of its own, with its ties and paths", function()
      local net = Net()
      net.layers[2].weight = net.layers[1].weight
      net.scale:requires_grad_(false)
      local copy, x = net:eval():clone(), tp.ones({ 2 })
      local before = net(x)
      assert.identical(copy(x), before)
      assert.is_true(rawequal(copy.layers[1].weight, copy.layers[2].weight) and copy:is_a(Net))
      assert.same({ false, false }, { copy.scale.requires_grad, copy.training })
      for _, tensor in pairs(copy:state_dict()) do
        tensor:add_(1)
      end
      assert.identical(net(x), before)
      assert.equal(0, net.calls:item())
      assert.error_matches(function() copy(tp.ones({ 3 })) end, "layers%.1: linear")
    end)

    it("gives every parameter a gradient after a pass without one in the same autocast", function()
      for _, wrap in ipairs({ function(fn) return fn end, tp.compile }) do
        local net, x = Net(), tp.ones({ 3, 2 })
        local step = wrap(function()
          return amp.autocast({ dtype = "bfloat16" }, function()
            local before = tp.no_grad(net, x)
            net(x):sum():backward()
            tp.no_grad(function() net.layers[2].weight:add_(1) end)
            return before, tp.no_grad(net, x)
          end)
        end)
        assert.is_not.close(step())
        for _, p in ipairs(net:parameters()) do
          assert.equal("float32", p.grad:dtype())
        end
      end
    end)
  end)
end)
