local testing = require "taper.testing"
local tp = require "taper"

local function values(x) return x:totable() end

local function warnings_of(fn)
  local core, caught = require "taper.internal.core", {}
  local warn = core.warn
  core.warn = function(format, ...) caught[#caught + 1] = format:format(...) end
  finally(function() core.warn = warn end)
  fn()
  return table.concat(caught, "\n")
end

testing.each_device(function(device)
  describe("the key of a trace", function()
    it("holds shapes, strides, dtypes, plain arguments and modes, but not values or offsets", function()
      local f = tp.compile(function(x, options) return x * options.by end)
      local data = tp.arange(0, 64, { dtype = "float32" }):view({ 4, 4, 4 })
      local function traces_after(x, by)
        assert.identical(f(x, { by = by }), x * by)
        return f:stats().traces
      end
      assert.equal(1, traces_after(data[1], 2))
      assert.equal(1, traces_after(data[3], 2))
      assert.equal(2, traces_after(data[1]:t(), 2))
      assert.equal(3, traces_after(data, 2))
      assert.equal(4, traces_after(data:half(), 2))
      assert.equal(5, traces_after(data, 3))
      assert.equal(6, tp.no_grad(traces_after, data, 3))
      assert.equal(6, traces_after(data[2], 2))
    end)

    it("holds aliasing between arguments, and with captured tensors", function()
      local captured = tp.ones({ 3 })
      local f = tp.compile(function(a, b)
        a:add_(1)
        return a + b + captured
      end)
      local x = tp.zeros({ 3 })
      assert.same({ 2, 2, 2 }, values(f(x, tp.zeros({ 3 }))))
      assert.same({ 5, 5, 5 }, values(f(x, x)))
      assert.same({ 6, 6, 6 }, values(f(captured, x)))
      assert.same({ 5, 5, 5 }, values(f(x, tp.zeros({ 3 }))))
      local line = tp.zeros({ 4 })
      assert.same({ 4, 4, 3 }, values(f(line[{ { 1, 3 } }], line[{ { 2, 4 } }])))
    end)

    it("joins arguments that overlap through others, in any order, and keeps their neighbours apart", function()
      local f = tp.compile(function(parts)
        for i, part in ipairs(parts) do
          part:add_(10 ^ (i - 1))
        end
      end)
      local function after(starts)
        local line, parts = tp.zeros({ 8, 4 }), {} -- rows of 16 bytes, since on a GPU the key holds alignment too
        for i, start in ipairs(starts) do
          parts[i] = line:narrow(1, start, 2)
        end
        f(parts)
        return values(line:mean(2))
      end
      assert.same({ 100, 100, 1, 1, 1000, 1000, 10, 10 }, after({ 3, 7, 1, 5 }))
      assert.same({ 1000, 1000, 100, 100, 10, 10, 1, 1 }, after({ 7, 5, 3, 1 }))
      assert.equal(1, f:stats().traces)
      assert.same({ 100, 1100, 1001, 1, 10, 10, 0, 0 }, after({ 3, 5, 1, 2 }))
      assert.equal(2, f:stats().traces)
    end)

    it("holds which arguments are one leaf, with each other or with a captured one", function()
      local weight, other = tp.ones({ 1 }, { requires_grad = true }), tp.ones({ 1 }, { requires_grad = true })
      local f = tp.compile(function(a, b) (a + 10 * b + 100 * weight):sum():backward() end)
      local function gradients(a, b)
        weight.grad, other.grad = nil, nil
        f(a, b)
        return { weight.grad:item(), other.grad and other.grad:item() }
      end
      assert.same({ 100, 11 }, gradients(other, other))
      assert.same({ 101, 10 }, gradients(weight, other))
      assert.same({ 110, 1 }, gradients(other, weight))
      assert.same({ 111 }, gradients(weight, weight))
      assert.same({ 100, 11 }, gradients(other, other))
    end)

    it("notices a captured tensor's new storage", function()
      local weight = tp.ones({ 2 })
      local f = tp.compile(function() return weight * 2 end)
      f()
      weight.data = tp.full({ 3 }, 4)
      assert.same({ 8, 8, 8 }, values(f()))
    end)

    it("warns of repeated traces, with their cause", function()
      local f = tp.compile(function(x, rate) return x * rate end)
      assert.matches(
        "compiled 8 times.*argument 2 was 7 and is now 8",
        warnings_of(function()
          for rate = 1, 8 do
            f(tp.ones({ 2 }), rate)
          end
        end)
      )
    end)
  end)

  describe("a compiled function", function()
    it("returns fresh tensors, in the structure it gave them", function()
      local f = tp.compile(function(x) return { twice = x * 2, label = "kept" }, nil, x:sum() end)
      local first, gap, total = f(tp.ones({ 2 }))
      f(tp.zeros({ 2 }))
      assert.same({ { 2, 2 }, "kept", 2 }, { values(first.twice), first.label, total:item() })
      assert.is_nil(gap)
    end)

    it("does not hold on to its first arguments", function()
      local f = tp.compile(function(x) return x:sum() end)
      tp.empty_cache()
      local before = tp.memory().live
      tp.scope(function() f(tp.ones({ 2 ^ 20 })) end)
      tp.empty_cache()
      assert.is_true(tp.memory().live - before < 2 ^ 20)
    end)

    it("holds a value before it is widened for several readers", function()
      local function normalized(a, b)
        local wide = (a * b):bfloat16():float()
        return wide / wide:square():sum()
      end
      local a = tp.randn({ 1024, 1024 })
      assert.is_true(tp.explain(normalized, a, a:clone()).arena_bytes < 3 * a:numel())
    end)

    it("reads old contents after writing new ones", function()
      local a, b = tp.tensor({ 1, 2, 3 }), tp.tensor({ 4, 5, 6 })
      local f = tp.compile(function()
        local old = a:clone()
        a:copy_(b:flip(1))
        b:copy_(old)
        b[{ { 2, 3 } }] = b[{ { 1, 2 } }]
        return old
      end)
      assert.same({ { 1, 2, 3 }, { 6, 5, 4 }, { 1, 1, 2 } }, { values(f()), values(a), values(b) })
    end)

    it("starts each replay from the constants that it wrote into", function()
      local f = tp.compile(function() return tp.tensor({ 1, 2 }):add_(1) end)
      assert.same({ { 2, 3 }, { 2, 3 } }, { values(f()), values(f()) })
    end)

    it("keeps state made by tp.state, and refuses a tensor that escaped", function()
      local state = {}
      local count = tp.compile(function()
        state.calls = state.calls or tp.state(tp.zeros, {})
        state.escaped = state.calls:add_(1) * 2
      end)
      count()
      count()
      assert.equal(2, state.calls:item())
      assert.error_matches(function() return state.escaped + 1 end, "while a function was being compiled.*tp.state")
    end)

    it("refuses to read a value, says what to do, and stays usable", function()
      local reads = true
      local f = tp.compile(function(x) return reads and x * x:item() or x * 2 end)
      assert.error_matches(function() f(tp.ones({})) end, "no values while.*tp.tap")
      reads = false
      assert.equal(2, f(tp.ones({})):item())
    end)

    it("predicates writes on a flag, inside it or around it", function()
      local total = tp.zeros({ 2 })
      local add = tp.compile(function(flag) tp.when(flag, total.add_, total, 1) end)
      local yes, no = tp.tensor(true), tp.tensor(false)
      add(yes)
      add(no)
      tp.when(no, add, yes)
      tp.when(yes, add, yes)
      assert.same({ 2, 2 }, values(total))
    end)

    it("reports a bad index with its value, and skips the writes that depend on valid ones", function()
      local rows, updates = tp.ones({ 3, 2 }), tp.zeros({})
      local f = tp.compile(function(ids)
        local picked = rows[ids]:sum()
        tp.when(tp.indices_valid(device), updates.add_, updates, 1)
        return picked
      end)
      assert.error_matches(function() f(tp.tensor({ 0, 7 }, { dtype = "int64" })):item() end, "index 7 is out of range")
      assert.equal(4, f(tp.tensor({ 0, 2 }, { dtype = "int64" })):item())
      assert.equal(1, updates:item())
    end)

    it("shows taps, inlines other compiled functions, and runs eagerly on request", function()
      local runs = 0
      local inner = tp.compile(function(x) return tp.tap("inner", x + 1) end)
      local outer = tp.compile(function(x)
        runs = runs + 1
        return inner(x) * 2
      end)
      outer(tp.zeros({ 1 }))
      outer(tp.ones({ 1 }))
      assert.same({ { 2 }, 1, 0 }, { values(tp.tap("inner")), runs, inner.traces })
      tp.set_compile(false)
      finally(function() tp.set_compile(true) end)
      assert.same({ { 4 }, 2 }, { values(outer(tp.ones({ 1 }))), runs })
    end)

    it("leaves .grad as the trace did, and accumulates", function()
      local weight = tp.ones({ 2 }, { requires_grad = true })
      local micro = tp.compile(function(x) (weight * x):sum():backward() end)
      local update = tp.compile(function()
        tp.no_grad(weight.sub_, weight, weight.grad)
        weight.grad = nil
      end)
      for round = 1, 3 do
        for _ = 1, 3 do
          micro(tp.tensor({ 1, 2 }))
        end
        local seen = weight.grad
        update()
        assert.is_nil(weight.grad)
        assert.same({ { 3, 6 }, { 1 - 3 * round, 1 - 6 * round } }, { values(seen), values(weight) })
      end
      assert.same({ 2, 1 }, { micro.traces, update.traces })
    end)

    it("replays one device graph for arguments that move", function()
      local f = tp.compile(function(x)
        for _ = 1, 4 do
          x = (x - x:amax(1)):matmul(x):tanh()
        end
        return x
      end)
      local kept = {}
      for i = 1, 10 do
        kept[i] = f(tp.randn({ 8, 8 }))
      end
      assert.equal(device == "cpu" and 0 or 1, f:stats().captures)
      assert.is_false(kept[1]:equal(kept[10]))
    end)
  end)

  describe("a compiled function under eager autograd", function()
    local function gradients(wrap)
      tp.seed(3)
      local x, weight = tp.randn({ 5, 4 }, { requires_grad = true }), tp.randn({ 3, 4 }, { requires_grad = true })
      local hooked = 0
      weight:register_hook(function(grad)
        hooked = hooked + 1
        return grad * 2
      end)
      local f = wrap(function(input)
        local mask = tp.rand({ 5, 3 }):gt(0.3)
        local hidden = tp.recompute(function(inner) return tp.linear(inner, weight):tanh() * mask end, input)
        return hidden:softmax(-1) * input:sum(), input:exp(), input:gt(0)
      end)
      local first, second = f(x * 2), f(x + 1);
      (first:square():sum() + second[1][2]):backward()
      return x.grad, weight.grad, hooked
    end

    it("gives eager's gradients, for two calls on one tape", function()
      local x, weight, hooked = gradients(function(fn) return fn end)
      local compiled_x, compiled_weight, compiled_hooked = gradients(tp.compile)
      assert.close(compiled_x, x, { rtol = 1e-4, atol = 1e-5 })
      assert.close(compiled_weight, weight, { rtol = 1e-4, atol = 1e-5 })
      assert.equal(hooked, compiled_hooked)
    end)

    it("gives a history to the results that a pass inside it has not spent", function()
      local x, w = tp.ones({ 2 }, { requires_grad = true }), tp.ones({ 2 }, { requires_grad = true })
      local results = tp.compile(function()
        local spent, whole = w:exp(), x * 3
        spent:sum():backward()
        return { spent * whole, whole * 2, whole, (spent + 1) * 2 }
      end)()
      assert.same({ false, true, true, false }, {
        results[1].requires_grad, results[2].requires_grad, results[3].requires_grad, results[4].requires_grad,
      });
      (results[2] + results[3]):sum():backward()
      assert.same({ 9, 9 }, values(x.grad))
    end)

    it("refuses backward after a tensor that it needs was changed", function()
      local x, scale = tp.ones({ 2 }, { requires_grad = true }), tp.ones({ 2 })
      local y = tp.compile(function(input) return (input * scale):sum() end)(x)
      scale:mul_(2)
      assert.error_matches(function() y:backward() end, "changed in place")
    end)

    it("refuses to cut a gradient short at an argument", function()
      local x = tp.ones({ 2 }, { requires_grad = true })
      local f = tp.compile(function(input) input:sum():backward() end)
      assert.error_matches(function() f(x * 2) end, "cannot go on through tensor argument 1")
      f(x)
      assert.same({ 1, 1 }, values(x.grad))
    end)
  end)
end)
