-- tp.scan, held to the same body in a Lua loop.
local testing = require "taper.testing"
local tp = require "taper"
local tree = require "taper.tensor.tree"

local function unrolled(body, carry, xs, options)
  local length, outputs, structure = #tree.tensors(xs)[1], {}, nil
  for step = 1, length do
    local t = options and options.reverse and length + 1 - step or step
    carry, structure = body(carry, tree.map(xs, function(x) return x[t] end))
    for i, y in ipairs(tree.tensors(structure)) do
      outputs[i] = outputs[i] or {}
      outputs[i][t] = y
    end
  end
  for i, steps in ipairs(outputs) do
    outputs[i] = tp.stack(steps)
  end
  return carry, tree.fill(structure, outputs)
end

local function gated(h, x)
  h = x[1]:sigmoid() * h + x[2]
  return h, h
end

local function forwards(scan, h, a, b) return scan(gated, h, { a, b }) end

-- name, function of the loop and its tensors, shapes
local CASES = {
  { "a gated recurrence", forwards, { 3, 8 }, { 37, 3, 8 }, { 37, 3, 8 } },
  { "one element", function(scan, h, a, b) return scan(gated, h, { a, b }, { reverse = true }) end, {}, { 5 }, { 5 } },
  { "one step", forwards, { 3 }, { 1, 3 }, { 1, 3 } },
  {
    "strided and broadcast inputs, from the end",
    function(scan, h, a, b) return scan(gated, h:t(), { a:transpose(1, 2), b:unsqueeze(3) }, { reverse = true }) end,
    { 7, 3 }, { 3, 9, 7 }, { 9, 3 },
  },
  {
    "a learned decay, and a sum in the output",
    function(scan, h, decay, x, c)
      return scan(function(state, step)
        state = (step.x:unsqueeze(2) * decay:sigmoid()):cos() * state + step.x:unsqueeze(2)
        return state, { read = (state * step.c):sum(-1):tanh(), total = state:sum(), columns = state:amax(1) }
      end, h, { x = x, c = c })
    end,
    { 5, 4 }, { 4 }, { 6, 5 }, { 6, 4 },
  },
  {
    "carries that trade places, and no output",
    function(scan, a, b, x)
      return scan(function(pair, step) return { pair[2], pair[1] * step + pair[2] } end, { a, b }, x)
    end,
    { 6 }, { 6 }, { 7, 6 },
  },
  {
    "products with closed-over weights, one made from the other",
    function(scan, h, w, x)
      local v = w:t() * 0.5
      return scan(function(state, step)
        state = (state:matmul(w * 0.3) + step:matmul(v)):tanh()
        return state, { state, state:softmax(-1), step }
      end, h, x)
    end,
    { 3, 5 }, { 5, 5 }, { 6, 3, 5 },
  },
  {
    "carries of several sizes, and a lookup",
    function(scan, h, rows)
      return scan(function(carry, id)
        carry.h:mul_(0.5)
        local joined = tp.cat({ carry.h[{ { 2, 3 } }], rows:index_select(1, id:view({ 1 })):sum(2) })
        return { h = joined * carry.count, count = carry.count + 1 }, joined:argmax()
      end, { h = h * 1, count = tp.zeros({}, { dtype = "int64" }) }, tp.tensor({ 2, 0, 2, 3 }, { dtype = "int64" }))
    end,
    { 3 }, { 4, 2 },
  },
  {
    "a scan in a scan",
    function(scan, h, w, x)
      return scan(function(outer, row)
        return scan(function(inner, step) return gated(inner, { w, step }) end, outer:flip(1), row)
      end, h, x)
    end,
    { 4 }, { 4 }, { 3, 5, 4 },
  },
}

local function inputs_of(case, dtype)
  local inputs = {}
  tp.seed(1)
  for i = 3, #case do
    inputs[i - 2] = tp.randn(case[i], { dtype = dtype }):requires_grad_()
  end
  return inputs
end

---The results, then the gradients of a weighted sum of them.
local function with_gradients(fn, scan, ...)
  local results, loss = tree.tensors({ fn(scan, ...) }), 0
  for i, y in ipairs(results) do
    local weights = (tp.arange(0, y:numel()) + i):view(y:shape()):sin()
    if y.requires_grad then loss = loss + (y * weights:to(y:dtype())):sum() end
    results[i] = y:detach()
  end
  return { results, tp.grad(loss, { ... }) }
end

local function all_close(actual, expected, tolerance)
  actual, expected = tree.tensors(actual), tree.tensors(expected)
  assert.equal(#expected, #actual)
  for i, x in ipairs(expected) do
    assert.close(actual[i], x, tolerance)
  end
end

testing.each_device(function()
  describe("tp.scan", function()
    for _, case in ipairs(CASES) do
      it("gives a loop's values and gradients for " .. case[1], function()
        local inputs, fn = inputs_of(case, "float64"), case[2]
        local expected = with_gradients(fn, unrolled, unpack(inputs))
        all_close(with_gradients(fn, tp.scan, unpack(inputs)), expected)
        all_close(tp.compile(with_gradients)(fn, tp.scan, unpack(inputs)), expected)
        all_close(with_gradients(tp.compile(fn), tp.scan, unpack(inputs)), expected)
      end)
    end

    it("rounds a narrow carry at every step, in a kernel with several blocks", function()
      for _, size in ipairs({ 1, 2051, 4096 }) do
        local function new(...) return tp.randn({ ... }, { dtype = "bfloat16" }) end
        local h, xs = new(size), { new(70, size), new(70, size) }
        local function body(state, x) return x[1] * state * 0.5 + x[2], state end
        local last, ys = tp.scan(body, h, xs)
        local expected_last, expected = unrolled(body, h, xs)
        assert.identical(last, expected_last)
        assert.identical(ys, expected)
      end
    end)

    it("rounds only the carry, and casts, when it is compiled without exact", function()
      local h, xs = tp.randn({ 512 }, { dtype = "bfloat16" }), tp.randn({ 40, 512 }, { dtype = "bfloat16" })
      local function body(state, x) return (state * 0.75 + x:float():mul(1.5):to("bfloat16")) * 0.5 end
      local function wide(state, x) return (body(state:float(), x)):to("bfloat16") end
      assert.identical(tp.compile(tp.scan)(body, h, xs), (unrolled(wide, h, xs)))
      assert.identical(tp.compile(tp.scan, { exact = true })(body, h, xs), (unrolled(body, h, xs)))
    end)

    it("calls the body once, and compiles the same program for any length", function()
      local w, calls, ops = tp.randn({ 4, 4 }):requires_grad_(), 0, {}
      for i, length in ipairs({ 3, 300 }) do
        local step = tp.compile(function(x)
          tp.scan(function(h, entry)
            calls = calls + 1
            return (h:matmul(w) + entry):tanh()
          end, tp.zeros({ 2, 4 }), x):sum():backward()
        end)
        w.grad = nil
        step(tp.randn({ length, 2, 4 }))
        ops[i] = step:stats().ops
      end
      assert.equal(2, calls)
      assert.equal(ops[1], ops[2])
    end)

    it("keeps only the carries for backward", function()
      local w, x = tp.randn({ 64, 64 }):requires_grad_(), tp.randn({ 500, 1, 64 })
      local before = tp.memory().live
      tp.reset_peak_memory()
      tp.scope(function()
        tp.scan(function(h, entry) return (h:matmul(w):sin():matmul(w) + entry):tanh() end, x[1], x):sum():backward()
      end)
      assert.is_true(tp.memory().peak - before < 2 * x:numel() * 4)
    end)

    it("draws new random numbers in each step, and the same ones for backward", function()
      local function body(h, x) return tp.nn.dropout(h + x, 0.5), tp.rand({ 2 }) end
      local function fn(scan, h, x)
        local last, ys = scan(body, h, x)
        return last, ys, tp.rand({ 3 })
      end
      local h, x = tp.randn({ 40 }):requires_grad_(), tp.randn({ 3, 40 }):requires_grad_()
      local function seeded(run, scan)
        tp.seed(2)
        return run(fn, scan, h, x)
      end
      local expected = seeded(with_gradients, unrolled)
      all_close(seeded(with_gradients, tp.scan), expected)
      all_close(seeded(tp.compile(with_gradients), tp.scan), expected)
    end)

    it("writes into a closed-over tensor in each step, unless tp.when says no", function()
      local total = tp.zeros({ 2 })
      local function add(flag)
        return tp.when(flag, tp.scan, function() return nil, total:add_(1):clone() end, nil, nil, { length = 3 })
      end
      assert.close(select(2, add(tp.tensor(true))), { { 1, 1 }, { 2, 2 }, { 3, 3 } })
      add(tp.tensor(false))
      tp.compile(add)(tp.tensor(true))
      assert.close(total, { 6, 6 })
    end)

    it("runs a closed-over leaf's hook once, with its whole gradient", function()
      local w, seen = tp.tensor({ 2.0 }):requires_grad_(), {}
      w:register_hook(function(grad) seen[#seen + 1] = grad:item() end)
      tp.scan(function(h) return h * w end, tp.ones({ 1 }), nil, { length = 3 }):backward()
      assert.same({ 12 }, seen)
    end)

    it("follows autocast and recipes", function()
      for _, precision in ipairs({ {}, { recipe = "mxfp8" } }) do
        local layer = tp.nn.Linear(32, 32)
        local function fn(scan, h, x)
          return tp.amp.autocast(precision, scan, function(state, entry) return (layer(state) + entry):tanh() end, h, x)
        end
        local h, x = tp.randn({ 32, 32 }):requires_grad_(), tp.randn({ 3, 32, 32 }):requires_grad_()
        all_close(with_gradients(fn, tp.scan, h, x), with_gradients(fn, unrolled, h, x))
      end
    end)

    it("has a loop's second derivatives", function()
      for _, case in ipairs({ CASES[4], CASES[7] }) do
        local function penalty(scan, ...)
          local _, ys = case[2](scan, ...)
          return tp.grad(tree.tensors(ys)[1]:square():sum(), { ... }, { create_graph = true })
        end
        local inputs = inputs_of(case, "float64")
        all_close(with_gradients(penalty, tp.scan, unpack(inputs)), with_gradients(penalty, unrolled, unpack(inputs)))
      end
    end)

    it("is one kernel for a pointwise body, and one more for backward", function()
      local function loops_of(case)
        local names = {}
        for _, step in ipairs(tp.explain(with_gradients, case[2], tp.scan, unpack(inputs_of(case, "float32"))).steps) do
          names[#names + 1] = step.name:match("^scan.*")
        end
        return names
      end
      for _, pointwise in ipairs({ 1, 4, 5 }) do
        assert.same({ "scan_kernel", "scan_kernel" }, loops_of(CASES[pointwise]))
      end
      assert.same({ "scan", "scan" }, loops_of(CASES[7]))
    end)

    it("takes no steps and empty tensors", function()
      local h, w = tp.randn({ 3 }):requires_grad_(), tp.randn({ 3 }):requires_grad_()
      local last, ys = tp.scan(function(state, x) return gated(state, { w, x }) end, h, tp.zeros({ 0, 3 }))
      assert.close(last, h)
      assert.same({ 0, 3 }, ys:shape())
      all_close(tp.grad(last:sum(), { h, w }), { tp.ones({ 3 }), tp.zeros({ 3 }) })
      last, ys = tp.scan(gated, tp.zeros({ 0 }), { tp.zeros({ 4, 0 }), tp.zeros({ 4, 0 }) })
      assert.same({ { 0 }, { 4, 0 } }, { last:shape(), ys:shape() })
    end)

    it("reports a bad index, and leaks nothing", function()
      local rows = tp.randn({ 3, 2 }):requires_grad_()
      local function look_up(ids)
        local function body(h, id) return h + rows:index_select(1, id) end
        return tp.scan(body, tp.zeros({ 1, 2 }), tp.tensor(ids, { dtype = "int64" })):sum()
      end
      assert.error_matches(function() look_up({ { 0 }, { 3 } }):item() end, "index")
      assert.leaks_nothing(function() look_up({ { 0 }, { 2 } }):backward() end)
    end)
  end)
end)

describe("tp.scan refuses", function()
  local x, w = tp.ones({ 3, 2 }), tp.ones({ 2 }):requires_grad_()
  for message, call in pairs({
    ["the body must be a function"] = { 1, x[1], x },
    ["the length is 3, but input 2 has shape %(2%)"] = { gated, x[1], { x, x[1] } },
    ["input 1 has no dimension"] = { gated, x[1], x[1][1] },
    ["or the option length"] = { gated, x[1] },
    ["is float32 %(2%), but the body returns float32 %(%)"] = { tp.sum, x[1], nil, { length = 2 } },
    ["but the body returns float64 %(2%)"] = { function(h) return h:double() end, x[1], x },
    ["has 1 tensors, but the body returns 0"] = { function() end, x[1], x },
    ["the same keys"] = { function(carry) return { b = carry.a } end, { a = x[1] }, x },
    ["only tensors change"] = { function(count) return count + 1 end, 0, x },
    ["cannot write into its input"] = { function(h, entry) return h, entry:add_(1) end, x[1], x },
    ["has no values"] = { function(h) return h:sum():item() end, x[1], x },
    ["cannot tap"] = { function(h) return tp.tap("h", h) end, x[1], x },
    ["cannot use the .grad"] = { function(h) return h, (w * 2):sum():backward() end, x[1], x },
  }) do
    it(message, function()
      assert.error_matches(function() tp.scan(unpack(call, 1, 4)) end, message)
      assert.close(x + 1, tp.full({ 3, 2 }, 2))
    end)
  end

  it("a second derivative through random numbers, and backward after a closed-over tensor has changed", function()
    local scale = tp.ones({ 2 })
    local last = tp.scan(function(h) return h * w * scale * tp.rand({ 2 }) end, x[1], x):sum()
    assert.error_matches(function() tp.grad(last, { w }, { create_graph = true }) end, "no second derivative")
    scale:add_(1)
    assert.error_matches(function() last:backward() end, "changed in place")
  end)
end)
