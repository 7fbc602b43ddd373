-- Inputs on which fused code has gone wrong in other runtimes. Each is run eagerly and compiled.
local core = require "taper.internal.core"
local testing = require "taper.testing"
local tp = require "taper"

local NAN, INF = 0 / 0, math.huge

local function specs(device, wrap)
  it("keeps NaN through maxima, relu and clamp", function()
    local fn = wrap(function(nan, one)
      local row = tp.cat({ one, nan, one })
      return nan:maximum(one), one:maximum(nan), one:minimum(nan), nan:relu(), nan:clamp(0, 1), row:amax(), row:amin()
    end)
    for _, y in ipairs({ fn(tp.full({ 9001 }, NAN), tp.ones({ 9001 })) }) do
      assert.is_true(y:isnan():all():item())
    end
  end)

  it("rounds at a cast between two float32 ops", function()
    local y = wrap(function(x) return (x + 2 ^ -10):bfloat16():float() - 1 end)(tp.ones({ 9001 }))
    assert.identical(y, tp.zeros({ 9001 }))
  end)

  it("keeps all the bits of a constant", function()
    local y = wrap(function(x) return x * 0.1 + 2 ^ -50 end)(tp.ones({ 9001 }, { dtype = "float64" }))
    assert.equal(0.1 + 2 ^ -50, y[-1]:item())
  end)

  it("gives empty tensors their shapes, and an empty product zeros", function()
    local fn = wrap(function(none, row, a, b) return none:exp(), row + tp.zeros({ 0, 0 }), a:matmul(b) end)
    local none, broadcast, product = fn(tp.ones({ 0 }), tp.ones({ 1, 0 }), tp.ones({ 2, 0 }), tp.ones({ 0, 3 }))
    assert.same({ { 0 }, { 0, 0 } }, { none:shape(), broadcast:shape() })
    assert.identical(product, tp.zeros({ 2, 3 }))
  end)

  it("launches nothing for empty tensors", function()
    local fn = wrap(function(none, row, wide) return none:exp(), row + wide, wide:matmul(wide), wide:sum(1) end)
    local none, row, wide = tp.ones({ 0 }), tp.ones({ 1, 0 }), tp.ones({ 0, 0 })
    assert.same({}, tp.profile(fn, none, row, wide, { warmup = 0, repeats = 1 }).calls[1])
  end)

  it("reaches offsets past 2^31 #nosanitize", function()
    finally(tp.empty_cache)
    local bytes = tp.empty({ 2 ^ 31 + 5 }, { dtype = "uint8" }) -- only a few of its pages are touched
    local sparse, tail = bytes:as_strided({ 2, 4500 }, { 2 ^ 31 - 4495, 1 }), bytes[{ { -9001, -1 } }]
    local fn = wrap(function()
      sparse:zero_()
      tail:fill_(1)
      bytes[-1] = 7
      return sparse:sum(), (tail + 1):sum(), bytes[tp.full({ 1 }, 2 ^ 31 + 4, { dtype = "int64" })]
    end)
    local tree = require "taper.tensor.tree"
    assert.same({ 4499 + 7, 2 * 9000 + 8, 7 }, tree.map({ fn() }, function(y) return y:item() end))
  end)

  it("sums 300 strided tensors", function()
    local parts = {}
    for i = 1, 300 do
      parts[i] = tp.full({ 6, 4 }, i):t()[{ {}, { 1, -1, 2 } }]
    end
    local total = wrap(function(list)
      local sum = 0
      for _, part in ipairs(list) do
        sum = sum + part
      end
      return sum
    end)(parts)
    assert.identical(total, tp.full({ 4, 3 }, 45150))
  end)

  it("draws a new dropout mask in each call, the same as eager code", function()
    local function masks(fn)
      tp.seed(5)
      return { fn(tp.ones({ 9001 })), fn(tp.ones({ 9001 })), fn(tp.ones({ 9001 })) }
    end
    local dropout = tp.nn.Dropout(0.5)
    local eager, wrapped = masks(dropout), masks(wrap(function(x) return dropout(x) end))
    for i = 1, 3 do
      assert.identical(wrapped[i], eager[i])
      assert.is_not.identical(wrapped[i], wrapped[i % 3 + 1])
    end
  end)

  it("follows a learning rate that changes at every step, with one trace", function()
    local weight = tp.nn.Parameter(tp.zeros({ 3 }))
    local opt = tp.optim.SGD({ weight }, { lr = 1 })
    local step = wrap(function()
      weight:sum():backward()
      opt:step()
      opt:zero_grad()
    end)
    for rate = 1, 10 do
      opt:set_lr(rate)
      step()
    end
    assert.close(weight, { -55, -55, -55 })
    if type(step) == "table" then assert.equal(1, step:stats().traces) end
  end)

  it("turns dropout off after a switch to eval", function()
    local dropout, ones = tp.nn.Dropout(0.5), tp.ones({ 100 })
    local fn = wrap(function(x) return dropout(x) end)
    assert.is_not.identical(fn(ones), ones)
    dropout:eval()
    assert.identical(fn(ones), ones)
  end)

  it("gives NaN for the softmax of a row of -inf, at any length", function()
    local fn = wrap(function(x) return x:softmax(-1), x:logsumexp(-1) end)
    for _, length in ipairs({ 127, 128, 5000 }) do
      local x = tp.full({ 2, length }, -INF)
      x[{ 2, -1 }] = 3
      local y, total = fn(x)
      assert.same({ true, 1, 1 }, { y[1]:isnan():all():item(), y[2][-1]:item(), y[2]:sum():item() })
      assert.same({ -INF, 3 }, total:totable())
    end
  end)

  it("reports an id or a label that is out of range, with its value, and goes on", function()
    local embedding = tp.nn.Embedding(10, 4)
    local fn = wrap(function(ids, labels) return tp.nn.cross_entropy(embedding(ids), labels) end)
    local function loss(id, label)
      return fn(tp.tensor({ 0, id }, { dtype = "int64" }), tp.tensor({ label, 1 }, { dtype = "int64" })):item()
    end
    local good = loss(9, 3)
    for value, args in pairs({ [-1] = { -1, 3 }, [10] = { 10, 3 }, [-4] = { 9, -4 } }) do
      assert.error_matches(function() loss(unpack(args)) end, "index " .. value .. " ", 1, true)
      assert.equal(good, loss(9, 3))
    end
  end)

  it("survives finalisers that run in the middle", function()
    local programs = { tp.compile(function(x) return x:matmul(x) + 1 end) }
    programs[1](tp.ones({ 2, 2 }))
    local fn = wrap(function(x)
      for _ = 1, 5 do
        table.remove(programs) -- its finaliser frees memory, kernels and a device graph
        x = (x * 2):view({ -1 }) + tp.tensor({ 1 })
        core.collect()
      end
      return x
    end)
    for _ = 1, 3 do
      tp.ones({ 100 })
      assert.same({ 63, 63 }, fn(tp.ones({ 2 })):totable())
    end
  end)

  it("unwinds scopes, modes and conditions when the function raises", function()
    local x, failing = tp.zeros({ 2 }), true
    local fn = wrap(function()
      tp.amp.autocast({ dtype = "bfloat16" }, function()
        tp.no_grad(tp.scope, tp.when, tp.tensor(not failing), tp.fuse, function()
          x:add_(1)
          if failing then error("on purpose") end
        end)
      end)
    end)
    assert.error_matches(function() fn() end, "on purpose")
    assert.same({ true, -1, false }, { tp.is_grad_enabled(), core.modes.autocast, core.C.tp_tracing() })
    assert.same({ 5, 5 }, x:add_(5):totable())
    failing = false
    fn()
    assert.same({ 6, 6 }, x:totable())
    assert.matches(device, x:device())
  end)
end

testing.each_device(function(device)
  describe("eager code", function()
    specs(device, function(fn) return fn end)
  end)
  describe("compiled code", function() specs(device, tp.compile) end)
end)
