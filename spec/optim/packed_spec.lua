local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"
local nn, optim = tp.nn, tp.optim

local Lion = optim.Optimizer:extend("Lion", { lr = 1e-2, betas = { 0.9, 0.99 } })
function Lion.update(_, p, grad, state, hyper)
  state.mean = state.mean or tp.state(tp.zeros_like, p)
  p:sub_(hyper.lr * grad:lerp(state.mean, hyper.betas[1]):sign())
  state.mean:lerp_(grad, 1 - hyper.betas[2])
end

local SHAPES = { { 16, 64 }, { 512 } }

-- An optimiser over fresh parameters, and a step that pulls them towards 1.
local function problem(class, options, dtype, shapes)
  tp.seed(1)
  local params = {}
  for i, shape in ipairs(shapes or SHAPES) do
    params[i] = nn.Parameter(tp.randn(shape):to(dtype or "float32"))
  end
  local opt = class(params, options)
  return opt, function()
    for _, p in ipairs(params) do
      p.grad = p:detach() - 1
    end
    opt:step()
    opt:zero_grad()
  end
end

local function run(step, count)
  for _ = 1, count do
    tp.scope(step)
  end
end

local function distance(opt) return (opt:parameters()[1]:detach():float() - 1):square():mean():item() end

local function assert_same(a, b)
  local theirs = b:state_dict()
  for name, x in pairs(a:state_dict()) do
    assert.identical(x, theirs[name])
  end
  for i, p in ipairs(a:parameters()) do
    assert.identical(p:detach(), b:parameters()[i]:detach())
  end
end

local function state_bytes(opt)
  local bytes = 0
  for name, x in pairs(opt:state_dict()) do
    bytes = bytes + (name:find("^state%.") and x:numel() * x:element_size() or 0)
  end
  return bytes
end

describe("optimiser state in a format", function()
  testing.each_device(function()
    for _, case in ipairs({
      { "mxfp8", 8.25 },
      { "mxfp4", 4.25 },
      { "mxfp6", 6.25 },
      { "nf4", 4.5 },
      { "hif4", 4.5 },
      { { format = "int8", block = 128 }, 8.25 },
      { "bfloat16", 16 },
    }) do
      local format, bits = unpack(case)
      local name = type(format) == "table" and format.format or format
      it(("has %g bits an element in %s, and trains"):format(bits, name), function()
        local opt, step = problem(optim.AdamW, { lr = 0.1, weight_decay = 0, state_format = format })
        run(tp.compile(step), 100)
        assert.equal(2 * 1536 * bits / 8, state_bytes(opt))
        assert.is_true(distance(opt) < 1e-3)
      end)
    end

    it("serves a user's optimiser and ragged shapes, the same eager and compiled", function()
      local options, shapes = { state_format = "mxfp8", master = false }, { { 5, 3, 3 }, { 1 } }
      local eager, step = problem(Lion, options, "bfloat16", shapes)
      local compiled, other = problem(Lion, options, "bfloat16", shapes)
      run(step, 3)
      run(tp.compile(other, { exact = true }), 3)
      assert_same(eager, compiled)
      assert.equal(45 + 2 + 4, state_bytes(compiled))
    end)

    for _, format in ipairs({ "mxfp4", "nvfp4", "e4m3" }) do
      it("never flushes a second moment in " .. format, function()
        local p = nn.Parameter(tp.zeros({ 64 }))
        local opt = optim.Adam({ p }, { lr = 1, eps = 1e-20, state_format = format })
        local grad = 2 ^ -tp.arange(0, 16, 0.25)
        for _, factor in ipairs({ 1, 0, 0 }) do
          p.grad = grad * factor
          opt:step()
        end
        assert.is_true(p:detach():abs():amax():item() < 10)
      end)
    end

    it("follows a moment that changes by less than the format's step", function()
      local p, seen = nn.Parameter(tp.zeros({ 1024 })), tp.zeros({})
      local Watched = optim.Adam:extend("Watched")
      function Watched:update(x, grad, state, hyper)
        optim.Adam.update(self, x, grad, state, hyper)
        seen:copy_(state.exp_avg_sq:mean())
      end
      local opt = Watched({ p }, { state_format = "mxfp8" })
      p.grad = tp.ones({ 1024 })
      run(tp.compile(function() opt:step() end), 1000)
      assert.close(seen, 1 - 0.999 ^ 1000, { rtol = 0.05 })
    end)

    it("resumes bit for bit through a file, whatever the random stream", function()
      local options, path = { state_format = "mxfp4", master = false }, support.folder() .. "/state.safetensors"
      local first, step = problem(optim.AdamW, options, "bfloat16")
      local second, resumed = problem(optim.AdamW, options, "bfloat16")
      run(step, 2)
      tp.save(path, first:state_dict())
      second:load_state_dict(tp.load(path))
      for i, p in ipairs(second:parameters()) do
        p.data:copy_(first:parameters()[i]:detach())
      end
      run(step, 2)
      tp.seed(99)
      run(resumed, 2)
      assert_same(first, second)
    end)

    it("leaves the state and the overflow status alone in a skipped step", function()
      local opt, step = problem(optim.AdamW, { state_format = "mxfp8" })
      local twin, twin_step = problem(optim.AdamW, { state_format = "mxfp8" })
      local scaler = tp.amp.GradScaler({ init_scale = 1 })
      local function scaled_step(value)
        for _, p in ipairs(opt:parameters()) do
          p.grad = tp.full_like(p, value)
        end
        scaler:step(opt)
        scaler:update()
      end
      run(step, 1)
      run(twin_step, 1)
      scaled_step(math.huge)
      assert_same(opt, twin)
      local skipped = scaler:skipped_steps()
      scaled_step(1)
      assert.equal(skipped, scaler:skipped_steps())
    end)

    it("moves bfloat16 weights by less than their step, without bias and with no master copy", function()
      local p = nn.Parameter(tp.ones({ 4096 }, { dtype = "bfloat16" }))
      local opt = optim.SGD({ p }, { lr = 2 ^ -12, master = false })
      p.grad = tp.ones_like(p)
      run(function() opt:step() end, 64)
      assert.close(1 - p:detach():float():mean(), 2 ^ -6, { rtol = 0.03 })
      assert.equal(0, state_bytes(opt))
    end)
  end)

  it("packs wide state as it loads, and refuses another format's", function()
    local wide, step = problem(optim.AdamW, {})
    local packed = problem(optim.AdamW, { state_format = "mxfp8" })
    run(step, 1)
    packed:load_state_dict(wide:state_dict())
    local dict = packed:state_dict()
    local mean = tp.pack(wide.state[wide:parameters()[2]].exp_avg, "mxfp8", { scale_rule = "power_of_two" })
    assert.identical(dict["state.2.exp_avg@mxfp8.codes"][1], mean:codes())
    assert.error_matches(function() wide:load_state_dict(dict) end, "packed as mxfp8, but the state_format is not set")
    dict["state.2.exp_avg@mxfp8.scale"] = nil
    assert.error_matches(function() packed:load_state_dict(dict) end, "scale of a packed mxfp8 is missing")
  end)

  it("refuses what it cannot do", function()
    assert.error_matches(function() problem(optim.AdamW, { state_format = "fp3" }) end, "state_format: unknown format")
    local group = problem(optim.AdamW, {}).param_groups[1]
    assert.error_matches(function() group.state_format = "mxfp8" end, "fixed when the group is made")
    local Aliased = optim.Optimizer:extend("Aliased")
    function Aliased.update(_, p, grad, state)
      local sum = state.sum or tp.state(tp.zeros_like, p)
      state.sum = sum
      sum:add_(grad)
    end
    assert.error_matches(select(2, problem(Aliased, { state_format = "mxfp8" })), "change it through `state`")
  end)

  it("is one list kernel on a GPU, in place", function()
    if not tp.cuda.version("nvrtc") then return pending("NVRTC is missing") end
    for _, format in ipairs({ "mxfp8", "mxfp6", "mxfp4", "nf4", "hif4" }) do
      local shapes = { { 256, 64 }, { 768 }, { 32, 96 } }
      local opt = problem(optim.AdamW, { state_format = format, master = false }, "bfloat16", shapes)
      for _, p in ipairs(opt:parameters()) do
        p.grad = tp.ones_like(p)
      end
      local plan = tostring(tp.explain(function() opt:step() end, { target = "sm_90" }))
      assert.matches("in 3 kernels and 1 other step", plan) -- the other two are scalars'
      assert.matches("block, list of 3", plan)
    end
  end)
end)
