local compare = require "spec.backends.cuda.tiled_attention.compare"
local tp = require "taper"

local form = compare.form

local function leaf(shape) return tp.randn(shape):bfloat16():requires_grad_() end

describe("tiled attention", function()
  local compiles = tp.cuda.version("nvrtc") and it or pending

  compiles("says why it runs", function()
    local q, options = leaf({ 1, 1, 256, 64 }), { documents = tp.zeros({ 1, 256 }):int() }
    local explained = tp.explain(function() return tp.nn.scaled_dot_product_attention(q, q, q, options):detach() end,
      { target = "sm_90" })
    assert.matches("why: only Taper's own kernel takes masks", tostring(explained))
  end)

  compiles("takes plain attention from cuDNN where there are many full tiles", function()
    local function forward_at(shape)
      local q = tp.empty(shape, { dtype = "bfloat16" })
      local function attend() return tp.nn.scaled_dot_product_attention(q, q, q) end
      return tp.explain(attend, { target = "sm_90" }).steps[1]
    end
    assert.equal("attention_forward", forward_at({ 8, 8, 1024, 64 }).name)
    for _, shape in ipairs(tp.cuda.version("cudnn") and { { 1, 2, 1024, 64 }, { 8, 8, 1024, 32 } } or {}) do
      assert.equal("attention", forward_at(shape).name)
    end
  end)

  compare.on_hopper(function()
    it("errs at most twice as much as cuDNN in each result #nosanitize", function()
      for _, changes in ipairs({ { size = 128, packed = true }, { dtype = "float16", keys = 420 } }) do
        local n = compare.sizes(changes)
        local theirs = compare.errors("cudnn", n, { "causal" })
        for i, ours in ipairs(compare.errors("tiled", n, { "causal" })) do
          assert.is_true(ours <= 2 * theirs[i], ("result %d: %g against %g"):format(i, ours, theirs[i]))
        end
      end
    end)

    it("takes new documents with no new trace, and repeats its bits if asked #noracecheck", function()
      tp.deterministic(true)
      finally(function() tp.deterministic(false) end)
      local q, k, v = leaf({ 8, 8, 1024, 64 }), leaf({ 8, 2, 1024, 64 }), leaf({ 8, 2, 1024, 64 })
      local traces = 0
      local function gradients(documents)
        traces = traces + 1
        local y = form("tiled")(q, k, v, { causal = true, documents = documents })
        return tp.cat(tp.grad(y, { q, k, v }, { grad_outputs = q:detach() }), 2)
      end
      local compiled = tp.compile(gradients)
      for _, length in ipairs({ 100, 1024, 384 }) do
        local documents = tp.arange(0, 8 * 1024):floor_divide(length):view({ 8, 1024 })
        local first = compiled(documents)
        assert.is_true(first:tobytes() == compiled(documents):tobytes())
        assert.close(first, gradients(documents), { atol = 0.05 })
      end
      assert.equal(1 + 3, traces)
    end)

    it("gives zeros where a query may look nowhere", function()
      local q, k = leaf({ 1, 1, 200, 64 }), leaf({ 1, 1, 200, 64 })
      local y, lse = form("tiled")(q, k, k, { mask = function(at) return at.query:gt(150) end, return_lse = true })
      local grads = tp.grad(y:sum(), { q, k })
      assert.equal(0, tp.cat({ y, grads[1] }):narrow(3, 1, 151):abs():max():item())
      assert.is_true(lse:narrow(3, 1, 151):eq(-math.huge):all():item() and grads[2]:isfinite():all():item())
    end)

    it("reports a bad index in the user's functions", function()
      local q, short = leaf({ 1, 1, 200, 64 }), tp.ones({ 199 })
      local function mask(at) return short[at.key]:gt(0) end
      for _, options in ipairs({ { mask = mask }, { score = function(s, at) return s * short[at.key] end } }) do
        assert.error_matches(function() form("tiled")(q, q, q, options):sum():item() end, "199")
      end
    end)
  end)
end)
