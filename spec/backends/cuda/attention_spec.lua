local fused = require("taper.cuda.attention").fused
local testing = require "taper.testing"
local tp = require "taper"

local function random(shape, dtype) return tp.randn(shape, { device = "cpu" }):to(dtype) end

local function leaf(x)
  x.requires_grad = true
  return x
end

local function plain(q, k, v, options)
  local group, cpu = q:size(2) / k:size(2), { device = "cpu" }
  local scores = q:matmul(k:repeat_interleave(group, 2):transpose(3, 4)) * (options.scale or q:size(4) ^ -0.5)
  if options.causal then
    scores = scores:masked_fill(tp.arange(0, k:size(3), cpu):gt(tp.arange(0, q:size(3), cpu):unsqueeze(2)), -math.huge)
  end
  return scores:softmax(-1):matmul(v:repeat_interleave(group, 2))
end

---Compares the output and the gradients of `sources` with float32 on the CPU. `split` makes q, k and v from them.
local function check(sources, split, options)
  local actual, expected = {}, {}
  for i, source in ipairs(sources) do
    actual[i], expected[i] = leaf(source:cuda()), leaf(source:float())
  end
  local q, k, v = split(unpack(actual))
  local output = assert(fused(q, k, v, options))
  q, k, v = split(unpack(expected))
  local wanted, grad = plain(q, k, v, options), random(output:shape(), output:dtype())
  output:backward(grad:cuda())
  wanted:backward(grad:float())

  local function close(a, b)
    assert.close(a, b, { atol = (a:dtype() == "float16" and 3e-3 or 2e-2) * b:abs():max():item() })
  end
  close(output:detach(), wanted:detach())
  for i in ipairs(sources) do
    close(actual[i].grad, expected[i].grad)
  end
end

local function as_given(...) return ... end

local function separate(dtype, heads, kv_heads, length, kv_length, size)
  local keys = { 2, kv_heads, kv_length, size }
  return { random({ 2, heads, length, size }, dtype), random(keys, dtype), random(keys, dtype) }
end

---Splits (batch, length, width) into heads of 32.
local function unpacker(heads, kv_heads)
  return function(qkv)
    local parts = qkv:split({ heads * 32, kv_heads * 32, kv_heads * 32 }, 3)
    for i, part in ipairs(parts) do
      parts[i] = part:view({ qkv:size(1), qkv:size(2), -1, 32 }):transpose(2, 3)
    end
    return unpack(parts)
  end
end

describe("fused attention", function()
  it("declines on the CPU, and says why", function()
    local x = random({ 1, 1, 4, 8 }, "bfloat16")
    assert.same({ nil, "fused attention needs a GPU" }, { fused(x, x, x) })
  end)

  it("refuses shapes that do not fit", function()
    local q, k = random({ 1, 3, 4, 8 }, "bfloat16"), random({ 1, 2, 4, 8 }, "bfloat16")
    assert.error_matches(function() fused(q, k, k) end, "G divides H, got %(1, 3, 4, 8%), %(1, 2, 4, 8%)")
    assert.error_matches(function() fused(q, q, q, { casual = true }) end, 'unknown option "casual"')
  end)

  testing.on_device("cuda", function()
    if not tp.cuda.version("cudnn") then return pending(select(2, tp.cuda.version("cudnn"))) end

    it("matches the formula when causal", function()
      check(separate("bfloat16", 2, 2, 70, 70, 64), as_given, { causal = true })
    end)

    it("matches it in float16, not causal, with another scale", function()
      check(separate("float16", 2, 2, 33, 33, 24), as_given, { scale = 0.3 })
    end)

    it("lets query heads share keys and values", function()
      check(separate("bfloat16", 4, 2, 40, 40, 32), as_given, { causal = true })
      check(separate("bfloat16", 3, 1, 40, 40, 32), as_given, {})
    end)

    it("takes more keys than queries, or fewer", function()
      check(separate("bfloat16", 1, 1, 20, 150, 16), as_given, { causal = true })
      check(separate("bfloat16", 1, 1, 150, 20, 16), as_given, { causal = true })
      check(separate("bfloat16", 2, 2, 1, 30, 16), as_given, {})
    end)

    it("keeps gradients finite when every score is very negative and the last tile of keys is partial", function()
      local q = leaf(tp.full({ 1, 1, 70, 64 }, 4, { dtype = "bfloat16" }))
      local k, v = leaf(tp.full({ 1, 1, 70, 64 }, -4, { dtype = "bfloat16" })), leaf(tp.ones_like(q))
      assert(fused(q, k, v)):backward(tp.ones_like(q))
      assert.close(v.grad, tp.ones_like(q), { atol = 2e-2 })
      assert.is_true(q.grad:isfinite():all():item() and k.grad:isfinite():all():item())
    end)

    it("copies operands that the kernel cannot read in place", function()
      local sources = { random({ 2, 2, 70, 65 }, "bfloat16"), random({ 2, 2, 64, 70 }, "bfloat16") }
      local function split(a, b)
        return a:narrow(4, 2, 64), b:transpose(3, 4), b[1]:transpose(2, 3):expand({ 2, 2, 70, 64 })
      end
      check(sources, split, { causal = true })
    end)

    it("reads and differentiates packed operands", function()
      check({ random({ 2, 48, 6 * 32 }, "bfloat16") }, unpacker(2, 2), { causal = true })
      check({ random({ 1, 48, 8 * 32 }, "bfloat16") }, unpacker(4, 2), { causal = true })
    end)

    it("needs no kernel to repack the gradient or to join the heads", function()
      local function step(qkv, grad)
        local q, k, v = unpacker(2, 2)(qkv)
        local joined = fused(q, k, v, { causal = true }):transpose(2, 3):reshape({ 2, 48, 64 })
        joined:backward(grad)
        return joined:detach()
      end
      local qkv, grad = leaf(random({ 2, 48, 192 }, "bfloat16"):cuda()), random({ 2, 48, 64 }, "bfloat16"):cuda()
      assert.fuses_into(0, step, { qkv, grad })
      assert.compiled_equals_eager(step, { qkv, grad })
    end)

    it("does not take views that overlap for packed ones", function()
      local function split(qkv)
        local q, k = unpacker(2, 2)(qkv)
        return q, k, k
      end
      check({ random({ 2, 48, 192 }, "bfloat16") }, split, { causal = true })
    end)

    it("gives the same gradient every time in deterministic mode #nosanitize", function()
      tp.deterministic(true)
      finally(function() tp.deterministic(false) end)
      check(separate("bfloat16", 4, 2, 40, 40, 32), as_given, { causal = true })
      local source, grad = tp.randn({ 4, 1024, 384 }):bfloat16(), tp.randn({ 4, 4, 1024, 32 }):bfloat16()
      local function gradient()
        local qkv = leaf(source:clone())
        local q, k, v = unpacker(4, 4)(qkv)
        assert(fused(q, k, v)):backward(grad)
        return qkv.grad:tobytes()
      end
      local first = gradient()
      for _ = 1, 5 do
        assert.is_true(first == gradient())
      end
    end)

    it("declines float32 and odd head sizes, and says why", function()
      local wide, odd = random({ 1, 1, 4, 8 }, "float32"):cuda(), random({ 1, 1, 4, 20 }, "bfloat16"):cuda()
      assert.matches("not float32", select(2, fused(wide, wide, wide)))
      assert.matches("multiple of 8", select(2, fused(odd, odd, odd)))
    end)
  end)
end)
