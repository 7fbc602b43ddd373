local arguments = require "taper.internal.arguments"
local cases = require "spec.nn.attention_cases"
local testing = require "taper.testing"
local tp = require "taper"

local amp, nn = tp.amp, tp.nn

local function form(name)
  return function(...) return nn.sdpa_kernel(name, nn.scaled_dot_product_attention, ...) end
end

local function error_of(got, exact)
  got, exact = got:cpu():double(), exact:cpu():double()
  return math.sqrt((got - exact):square():sum():item() / math.max(exact:square():sum():item(), 1e-30))
end

local function under(cache, ...)
  return amp.autocast({ dtype = "bfloat16", recipe = cache and amp.recipe({ cache = cache }) }, tp.no_grad, ...)
end

---Stores new keys and values, and attends over the cache in each of the forms.
local function step(cache, q, k, v, ...)
  local results = {}
  k, v = cache:store("layer", k, v)
  for i, name in ipairs({ ... }) do
    results[i] = form(name)(q, k, v, { causal = true, offset = cache.position })
  end
  return unpack(results)
end

local function randn(...) return tp.randn({ ... }):bfloat16() end

local REVERSED = { -- its elements cannot be restored one at a time
  measure = function(_, amax) return { scale = amax / 448 } end,
  normalize = function(blocks, parts) return (blocks / parts.scale):flip(-1) end,
  restore = function(elements, parts) return elements:flip(-1) * parts.scale end,
}

describe("the kernels of generation", function()
  local compiles = tp.cuda.version("nvrtc") and it or pending

  for name, cache_format in pairs({ bfloat16 = false, mxfp4 = "mxfp4" }) do
    compiles("compile for Hopper with no spills, and never copy a cache of " .. name, function()
      local cache, q, new = nn.KVCache(4096), randn(1, 4, 1, 128), randn(1, 1, 1, 128)
      local explained = under(cache_format or nil, tp.explain, step, cache, q, new, new, "tiled", { target = "sm_90" })
      local last = table.remove(explained.steps)
      assert.same({ "attention_decode", 0 }, { last.name, last.spill_bytes })
      assert.matches(cache_format and "read once in 4 bits" or "read once in 16 bits", last.why)
      for _, other in ipairs(explained.steps) do
        assert.is_true(other.name == "store_rows" or other.bytes < 4096, other.name)
      end
    end)
  end

  testing.on_device("cuda", function()
    if tp.cuda.properties().arch ~= 90 then return pending("it needs a Hopper GPU") end

    for _, case in ipairs({
      { { "causal", "offset" }, keys = 1100 },
      { { "causal", "offset", "window", "softcap", "sinks", "lse" }, size = 128, queries = 3, heads = 6 },
      { { "lengths", "mask", "alibi", "lse" }, size = 72, value_size = 40, key_heads = 1, dtype = "float16" },
      { { "documents", "bias", "scale" }, size = 256, queries = 16, keys = 70, compiled = true },
      { { "prefix", "relative", "window" }, size = 8, queries = 5, keys = 5, packed = true },
    }) do
      it("attend as the composed form does, with " .. table.concat(case[1], ", "), function()
        local n = { batch = 2, heads = 4, key_heads = 2, queries = 1, keys = 300, size = 64, dtype = "bfloat16" }
        n = arguments.merged(arguments.merged(n, case), { forward_only = true })
        local wanted = cases.results(form("composed"), n, case[1], { device = "cpu", dtype = "float64" })
        local how = { device = "cuda", dtype = n.dtype, compiled = n.compiled }
        local got = cases.results(form("tiled"), n, case[1], how)
        assert.equal(#wanted, #got)
        for i, exact in ipairs(wanted) do
          assert.near(0, error_of(got[i], exact), 5e-3)
        end
      end)
    end

    it("give each warp many keys where the batch fills the device", function()
      tp.seed(1)
      local q, k, v = randn(33, 8, 1, 16), randn(33, 8, 300, 16), randn(33, 8, 300, 16)
      local options = { lengths = tp.arange(0, 33) * 9 }
      local function attend(name, dtype)
        return tp.no_grad(form(name), q:to(dtype), k:to(dtype), v:to(dtype), options)
      end
      assert.near(0, error_of(attend("tiled", "bfloat16"), attend("composed", "float64")), 5e-3)
    end)

    for name, case in pairs({
      ["e4m3 with a fixed scale"] = { { format = "e4m3", scale = 3 }, 64 },
      mxfp4 = { "mxfp4", 128 },
      mxfp6 = { "mxfp6", 80 },
      hif4 = { "hif4", 128 },
      ["int8 by rows"] = { { format = "int8", block = "row" }, 96 },
      ["int4 with zero points"] = { { format = "int4", block = 16, zero_point = true, scale_format = "bf16" }, 64 },
      ["a rule that needs whole blocks"] = { { format = "e4m3", block = 32, scale_rule = REVERSED }, 32 },
    }) do
      it("read a cache of " .. name .. " as its values", function()
        tp.seed(1)
        local cache, size = nn.KVCache(200), case[2]
        local function rows(count) return randn(2, 2, count, size) * tp.rand({ 2, 2, count, size }):exp():bfloat16() end
        under(case[1], step, cache, nil, rows(150), rows(150))
        cache:advance(150)
        local got, wanted = under(case[1], step, cache, randn(2, 6, 2, size), rows(2), rows(2), "tiled", "composed")
        assert.near(0, error_of(got, wanted), 5e-3)
      end)
    end

    it("store rows at the position, and report one past the end", function()
      local cache, k, v = nn.KVCache(5), randn(2, 3, 4, 8), randn(2, 4, 3, 5):transpose(2, 3)
      cache:store("layer", k:narrow(3, 1, 1), v:narrow(3, 1, 1))
      cache:advance(1)
      local keys, values = cache:store("layer", k, v)
      assert.same(tp.cat({ k:narrow(3, 1, 1), k }, 3):totable(), keys:totable())
      assert.same(tp.cat({ v:narrow(3, 1, 1), v }, 3):totable(), values:totable())
      cache:advance(1)
      assert.error_matches(function() return cache:store("layer", k, v):totable() end, "index 5")
    end)

    it("multiply a few rows by a matrix", function()
      tp.seed(1)
      for _, case in ipairs({ { 1, 256, 2048 }, { 3, 301, 520, "float16" }, { 2, 300, 4104 }, { 4, 256, 8 } }) do
        local m, n, k, dtype = case[1], case[2], case[3], case[4] or "bfloat16"
        local x, weight = tp.randn({ m, k + 8 }):to(dtype):narrow(2, 9, k), tp.randn({ n, k }):to(dtype)
        local bias = m > 1 and tp.randn({ n }):to(dtype) or nil
        local exact = tp.linear(x:double(), weight:double(), bias and bias:double())
        assert.near(0, error_of(tp.linear(x, weight, bias), exact), 2.5e-3)
      end
    end)

    it("multiply by a matrix as earlier work left it, inside a compiled step and before it", function()
      local x, weight = tp.ones({ 1, 256 }):bfloat16(), tp.zeros({ 256, 256 }):bfloat16()
      local reads = tp.compile(function() return tp.linear(x * 2, weight):amin() end)
      local writes = tp.compile(function() return tp.linear(x * 2, weight:add_(1)):amin() end)
      local got, wanted = {}, {}
      for i = 1, 20 do
        weight:add_(1)
        got[i], wanted[i] = (i % 2 == 0 and reads or writes)(), 512 * (i + math.ceil(i / 2))
      end
      assert.same(wanted, tp.stack(got):totable())
    end)
  end)
end)
