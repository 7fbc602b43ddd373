local reference = require "spec.precision.reference"
local testing = require "taper.testing"
local tp = require "taper"

local inf, nan, unscale_ = math.huge, 0 / 0, tp.amp.unscale_

testing.each_device(function(device)
  before_each(reference.overflowed)

  for _, how in ipairs({ "eager", "compiled" }) do
    local function run(grads, inverse, mode, found)
      local function call(list, flag, factor) unscale_(list, flag, factor, { mode = mode }) end
      found = tp.tensor({ found or 0 });
      (how == "compiled" and tp.compile(call) or call)(grads, found, tp.tensor({ inverse }))
      return found:item()
    end

    describe("amp.unscale_, " .. how, function()
      it("multiplies gradients of every dtype, size and layout", function()
        local base = tp.randn({ 9, 7 })
        local grads = { tp.randn({ 20001 })[{ { 2, -1 } }], tp.zeros({ 0 }), tp.tensor(3), tp.randn({ 3, 5 }):t() }
        for _, dtype in ipairs({ "float16", "bfloat16", "float64" }) do
          grads[#grads + 1] = tp.randn({ 1003 }, { dtype = dtype })
        end
        for _, list in ipairs({ grads, { base[{ {}, 2 }] } }) do
          local expected = {}
          for i, grad in ipairs(list) do
            expected[i] = grad * 0.375
          end
          assert.equal(0, run(list, 0.375))
          for i, grad in ipairs(list) do
            assert.identical(grad, expected[i])
          end
        end
      end)

      it("finds what is not finite before or after, and never clears the flag", function()
        for _, case in ipairs({ { inf, 0.5 }, { nan, 0.5 }, { -inf, 0 }, { 3e38, 2 } }) do
          local grads = { tp.ones({ 2 }), tp.tensor({ 1, case[1] }) }
          assert.equal(1, run(grads, case[2]))
          assert.same({ case[2], case[2] }, grads[1]:totable())
        end
        assert.equal(1, run({ tp.full({ 1 }, 6e4, { dtype = "float16" }) }, 2))
        assert.equal(1, run({ tp.ones({ 1 }) }, 1, "ieee", 1))
      end)

      it("in saturating mode, leaves every gradient alone after a fault", function()
        local grads = { tp.ones({ 2 }), tp.tensor({ 1, inf }) }
        assert.equal(1, run(grads, 0.5, "saturating"))
        assert.same({ { 1, 1 }, { 1, inf } }, { grads[1]:totable(), grads[2]:totable() })
        tp.hif8.cast(grads[2], { saturate = true })
        assert.same({ 0, 0.5 }, { run({ grads[1] }, 0.5), grads[1][1]:item() })
        assert.same({ 1, 0.5 }, { run({ grads[1] }, 0.5, "saturating"), grads[1][1]:item() })
        assert.same({ 0, 0.25 }, { run({ grads[1] }, 0.5, "saturating", 0), grads[1][1]:item() })
        assert.same({ 1, 0.125 }, { run({ grads[1] }, 0.5, "saturating", 1), grads[1][1]:item() })
      end)

      it("takes any number of tensors", function()
        for _, count in ipairs({ 0, 1, 249, 250, 251, 500, 5000 }) do
          local grads = {}
          for i = 1, count do
            grads[i] = tp.tensor({ i, i == count and inf or 0 })
          end
          assert.equal(math.min(count, 1), run(grads, 0.5))
          for i, grad in ipairs(grads) do
            assert.equal(i / 2, grad:totable()[1])
          end
        end
      end)
    end)
  end

  it("amp.unscale_ follows a list whose tensors are rebound, replaced or freed between calls", function()
    local grads, found, half = { tp.full({ 3 }, 64), tp.full({ 5 }, 64) }, tp.zeros({ 1 }), tp.full({ 1 }, 0.5)
    local function firsts()
      unscale_(grads, found, half)
      return { grads[1][1]:item(), grads[2][-1]:item() }
    end
    assert.same({ 32, 32 }, firsts())
    local squared = (grads[1] * tp.ones({ 3 }, { requires_grad = true })):sum()
    assert.same({ 16, 16 }, firsts())
    assert.error_matches(function() squared:backward() end, "in place")
    local old = grads[2]:detach()
    grads[2].data = tp.full({ 9 }, 6)
    assert.same({ 8, 3 }, firsts())
    assert.equal(16, old[1]:item())
    for size = 1, 3 do -- each new tensor is likely to take the last one's address
      tp.scope(function()
        grads[2] = tp.full({ 100 * size }, 2)
        assert.same({ 8 / 2 ^ size, 1 }, firsts())
      end)
    end
  end)

  it("amp.unscale_ counts as a write to the tensors of its list, and to no others", function()
    local a, b, c, found, half = tp.ones({ 3 }), tp.ones({ 3 }), tp.ones({ 3 }), tp.zeros({ 1 }), tp.full({ 1 }, 0.5)
    local weight = tp.ones({ 3 }, { requires_grad = true })
    local function written_by(list)
      local products, written = { a * weight, b * weight, c * weight }, {}
      unscale_(list, found, half)
      for i, product in ipairs(products) do
        local ok, message = pcall(product.backward, product:sum())
        written[i] = not ok and message:match("in place")
      end
      return written
    end
    for _ = 1, 3 do
      assert.same({ "in place", "in place", false }, written_by({ a, b }))
    end
    assert.same({ false, "in place", "in place" }, written_by({ b, c }))
    assert.same({ false, "in place", false }, written_by({ b }))
    assert.same({ "in place", "in place", false }, written_by({ a, b }))
  end)

  it("amp.unscale_ refuses a tensor that was freed since the last call, and keeps none alive", function()
    local grads, found, half = { tp.ones({ 3 }) }, tp.zeros({ 1 }), tp.full({ 1 }, 0.5)
    tp.scope(function()
      grads[2] = tp.ones({ 3 })
      unscale_(grads, found, half)
    end)
    assert.error_matches(function() unscale_(grads, found, half) end, "freed when its tp.scope ended")
    grads[2] = tp.ones({ 1024 })
    unscale_(grads, found, half)
    tp.empty_cache()
    local before = tp.memory(device).live
    grads[2] = nil
    tp.empty_cache()
    assert.equal(before - 4096, tp.memory(device).live)
  end)

  it("amp.unscale_ names each broken rule before it changes anything", function()
    local grad, one = tp.ones({ 2 }), tp.ones({ 1 })
    local cases = {
      ["found_inf must have one element"] = { { grad }, tp.zeros({ 2 }), one },
      ["inv_scale must have one element"] = { { grad }, one, tp.zeros({ 2 }) },
      ["found_inf must be float32"] = { { grad }, one:half(), one },
      ["inv_scale must be float32"] = { { grad }, one, one:double() },
      ["must be floating"] = { { grad, one:long() }, one, one * 2 },
      ["must share a dtype"] = { { grad, one:half() }, one, one * 2, { mode = "saturating" } },
      ["elements overlap"] = { { grad, one:expand({ 3 }) }, one, one * 2 },
      ["the mode must be"] = { { grad }, one, one, { mode = "fast" } },
      ["expected a tensor"] = { { grad, 1 }, one, one * 2 },
    }
    if device ~= "cpu" then
      cases["must share a device"] = { { grad, one:cpu() }, one, one * 2 }
      cases["found_inf must be on the gradients' device"] = { { grad }, one:cpu(), one * 2 }
      cases["inv_scale must be on the gradients' device"] = { { grad }, one, one:cpu() * 2 }
    end
    for message, case in pairs(cases) do
      assert.error_matches(function() unscale_(unpack(case)) end, message)
      assert.same({ 1, 1 }, grad:totable())
    end
  end)
end)
