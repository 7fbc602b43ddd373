local cases = require "spec.nn.attention_cases"
local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

local function form(name)
  return function(...) return nn.sdpa_kernel(name, nn.scaled_dot_product_attention, ...) end
end

local function sizes(changes)
  local n = { batch = 2, heads = 4, key_heads = 2, queries = 300, keys = 300, size = 64, dtype = "bfloat16" }
  return require("taper.internal.arguments").merged(n, changes)
end

---The error of each result and gradient in the norm, relative to the composed form in float64.
local function errors(name, n, names, compiled)
  local wanted = cases.results(form("composed"), n, names, { device = "cpu", dtype = "float64" })
  local got = cases.results(form(name), n, names, { device = "cuda", dtype = n.dtype, compiled = compiled })
  assert.equal(#wanted, #got)
  for i, exact in ipairs(wanted) do
    got[i] = math.sqrt((got[i] - exact):square():sum():item() / math.max(exact:square():sum():item(), 1e-30))
  end
  return got
end

local function leaf(shape) return tp.randn(shape):bfloat16():requires_grad_() end

describe("tiled attention", function()
  local compiles = tp.cuda.version("nvrtc") and it or pending

  compiles("compiles for Hopper with no spills and no serialised products, and says why it runs", function()
    local qkv, documents, slopes = leaf({ 2, 256, 6, 128 }), tp.zeros({ 2, 256 }):int(), tp.ones({ 2 }):requires_grad_()
    local explained = tp.explain(function()
      local q, k, v = unpack(qkv:transpose(2, 3):chunk(3, 2))
      local options = { causal = true, window = 200, documents = documents }
      options.score = function(s, at) return s * slopes[at.head] end
      return tp.grad(nn.scaled_dot_product_attention(q, k, v, options):sum(), { qkv, slopes })
    end, { target = "sm_90" })
    local names = {}
    for _, step in ipairs(explained.steps) do
      if step.name:find("^attention") then
        names[#names + 1] = step.name:match("_(.*)")
        assert.equal(0, step.spill_bytes)
        assert.is_nil(step.log:find("(C75", 1, true))
      end
    end
    assert.same({ "tiles", "forward", "query_gradient", "key_gradient" }, names)
    assert.matches("why: only Taper's own kernel takes masks", tostring(explained))
  end)

  testing.on_device("cuda", function()
    if tp.cuda.properties().arch ~= 90 then return pending("it needs a Hopper GPU") end

    it("errs at most twice as much as cuDNN", function()
      for _, n in ipairs({ sizes({ size = 128, packed = true }), sizes({ dtype = "float16", keys = 420 }) }) do
        local theirs = errors("cudnn", n, { "causal" })
        for i, ours in ipairs(errors("tiled", n, { "causal" })) do
          assert.is_true(ours <= 2 * theirs[i], ("result %d: %g against %g"):format(i, ours, theirs[i]))
        end
      end
    end)

    local SHAPES = {
      { size = 128, queries = 256, keys = 384 },
      { packed = true },
      { size = 72, value_size = 40, queries = 333, keys = 150, key_heads = 1 },
      { dtype = "float16", size = 128, queries = 1, keys = 520, key_heads = 4 },
      { size = 256, queries = 130, forward_only = true },
      { size = 128, rounded = "mxfp4" },
      { rounded = "hif8" },
      { queries = 3, keys = 1000, forward_only = true },
    }
    for round = 1, 16 do
      it("agrees with the composed form on random options, round " .. round, function()
        tp.seed(round)
        local n = sizes(SHAPES[round % #SHAPES + 1])
        local names = cases.choose(n)
        local most = 2 * tp.finfo(n.dtype).eps
        for i, error in ipairs(errors("tiled", n, names, round % 2 == 0)) do
          assert.is_true(error <= most, ("result %d is off by %g with %s"):format(i, error, table.concat(names, ", ")))
        end
      end)
    end

    it("takes new documents with no new trace, and repeats its bits", function()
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
