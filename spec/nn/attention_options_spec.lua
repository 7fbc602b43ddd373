local cases = require "spec.nn.attention_cases"
local composed = require "taper.nn.composed_attention"
local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn
local attention = nn.scaled_dot_product_attention

local function visible_keys(at, o)
  local behind = at.query - at.key
  local visible = behind:ge(o.causal and 0 or -1e9) * behind:lt(o.window or 1e9)
  if o.lengths then visible = visible * at.key:lt(o.lengths:view({ -1, 1, 1, 1 })) end
  if o.documents then visible = visible * o.documents[{ at.batch, at.query }]:eq(o.documents[{ at.batch, at.key }]) end
  return o.mask and visible * (type(o.mask) == "function" and o.mask(at) or o.mask) or visible
end

---The manual's formula, on whole matrices. With no sinks, a last key of a very low score takes the empty rows.
local function definition(q, k, v, o)
  local batch, heads, queries = unpack(q:shape())
  k, v = k:repeat_interleave(heads / k:size(2), 2), v:repeat_interleave(heads / k:size(2), 2)
  local at = {
    batch = tp.arange(0, batch):view({ -1, 1, 1, 1 }),
    head = tp.arange(0, heads):view({ -1, 1, 1 }),
    query = tp.arange(0, queries):view({ -1, 1 }) + (tp.is_tensor(o.offset) and o.offset:view({ -1, 1, 1, 1 }) or 0),
    key = tp.arange(0, k:size(3)),
  }
  local s = q:matmul(k:transpose(3, 4)) * (o.scale or q:size(4) ^ -0.5)
  s = (o.softcap and o.softcap * (s / o.softcap):tanh() or s) + (o.bias or 0)
  s = tp.where(visible_keys(at, o), o.score and o.score(s, at) or s, -math.huge)
  local sinks = o.sinks or tp.full({ heads }, -1e4, { dtype = "float64" })
  s = tp.cat({ s, sinks:view({ -1, 1, 1 }):expand({ batch, heads, queries, 1 }) }, 4)
  local lse = s:logsumexp(4)
  return s:softmax(4):narrow(4, 1, k:size(3)):matmul(v), o.return_lse and tp.where(lse:eq(-1e4), -math.huge, lse) or nil
end

local function assert_same_results(got, wanted, names)
  assert.equal(#wanted, #got)
  for i in ipairs(wanted) do
    local error = (got[i] - wanted[i]):abs():max():item()
    assert.is_true(error < 1e-9, ("result %d is off by %g with %s"):format(i, error, table.concat(names, ", ")))
  end
end

local function operands(queries, keys)
  local leaf = { requires_grad = true }
  return tp.randn({ 1, 2, queries, 4 }, leaf), tp.randn({ 1, 2, keys, 4 }, leaf), tp.randn({ 1, 2, keys, 4 }, leaf)
end

describe("attention's options", function()
  local most_scores, EXACT = composed.most_scores, { device = "cpu", dtype = "float64" }
  before_each(function() tp.seed(3) end)
  after_each(function() composed.most_scores = most_scores end)

  it("combine as their definitions say, whole and in chunks, with every gradient", function()
    for round = 1, 40 do
      tp.seed(round)
      local n = { batch = 2, heads = 4, key_heads = 2, queries = 5 + round % 7, keys = 9, size = 3, value_size = 2 }
      local names = cases.choose(n)
      composed.most_scores = most_scores
      local whole = cases.results(attention, n, names, EXACT)
      if not table.concat(names):find("dropout") then
        assert_same_results(whole, cases.results(definition, n, names, EXACT), names)
      end
      composed.most_scores = 2 * 4 * 9 * 2
      assert_same_results(cases.results(attention, n, names, EXACT), whole, names)
    end
  end)

  it("drop the given share of the weights, and others in each call", function()
    local zeros, v = tp.zeros({ 1, 2, 40, 40 }), tp.eye(40):expand({ 1, 2, 40, 40 })
    local first, second = attention(zeros, zeros, v, { dropout = 0.25 }), attention(zeros, zeros, v, { dropout = 0.25 })
    assert.near(0.25, first:eq(0):float():mean():item(), 0.03)
    assert.near(1 / 40 / 0.75, first:max():item(), 1e-7)
    for _, pair in ipairs({ { first, second }, first:unbind(2), first:unbind(3) }) do
      assert.is_true(pair[1]:ne(pair[2]):any():item())
    end
  end)

  it("leave out the keys that a chunk's mask hides", function()
    composed.most_scores = 2 * 32 * 8
    local q, k, v = operands(32, 32)
    local widest, documents = 0, tp.arange(0, 32):floor_divide(8):unsqueeze(1)
    local function note(s)
      widest = math.max(widest, s:shape()[4] or 1)
      return s
    end
    attention(q, k, v, { documents = documents, score = note })
    assert.equal(8, widest)
  end)

  it("differentiate a function's tensors in chunks, after the scope that made them", function()
    local q, k, v = operands(8, 8)
    local logs = tp.zeros({ 2 }, { requires_grad = true })
    local function gradient()
      local y = tp.scope(function()
        local slopes = logs:exp()
        return attention(q, k, v, { score = function(s, at) return s - slopes[at.head] * at.key end })
      end)
      return tp.grad(y:sum(), logs)[1]
    end
    local whole = gradient()
    composed.most_scores = 32
    assert.close(gradient(), whole)
  end)

  it("refuse a function that cannot run inside a kernel, and say why", function()
    local q, k, v = operands(3, 3)
    local outside = tp.zeros({})
    for why, score in pairs({
      ["add gives more than one element"] = function(s) return s + tp.ones({ 3 }) end,
      ["cumsum is not an op on single elements"] = function(s) return s:view({ 1 }):cumsum(1) end,
      ["amax is not an op on single elements"] = function(s, at) return s / at.key:amax() end,
      ["one position at a time.*flip"] = function(s) return s:flip(4) end,
      ["one position at a time.*tril"] = function(s) return s:tril() end,
      ["one position at a time"] = function(s) return s:softmax(-1) end,
      ["it has no values yet"] = function(s, at) return at.key:item() > 0 and s or -s end,
      ["writes into a tensor from outside"] = function(s) return s + outside:copy_(s:view({})) end,
      ["must return a floating tensor"] = function(_, at) return at.key end,
    }) do
      assert.error_matches(function() attention(q, k, v, { score = score }) end, why)
    end
  end)

  it("refuse what does not fit", function()
    local q, k, v = operands(3, 4)
    for why, options in pairs({
      ["window must be positive"] = { window = 0 },
      ["as many keys as queries, or an offset"] = { documents = tp.zeros({ 1, 4 }):long() },
      ["documents must be integers of shape %(1, 4%)"] = { documents = tp.zeros({ 4 }):long(), offset = 1 },
      ["lengths must be integers"] = { lengths = tp.ones({ 1 }) },
      ["sinks must be floats of shape %(2%)"] = { sinks = tp.ones({ 3 }) },
      ["add the two"] = { mask = tp.ones({ 4 }), bias = tp.ones({ 4 }) },
      ["must return a bool tensor"] = { mask = function(at) return at.key end },
    }) do
      assert.error_matches(function() attention(q, k, v, options) end, why)
    end
    assert.error_matches(function() nn.sdpa_kernel("tiled", attention, q, k, v) end, "cannot serve: .* needs a GPU")
  end)
end)

testing.each_device(function()
  it("MultiheadAttention passes options through, to a function that can be replaced", function()
    tp.seed(1)
    local layer, x = nn.MultiheadAttention(8, 2, { causal = true, softcap = 3, sinks = true }), tp.randn({ 1, 5, 8 })
    local function score(s, at) return s - at.key end
    local y, lse = layer(x, { score = score, window = 2, return_lse = true })
    assert.same({ 1, 2, 5 }, lse:shape())
    layer.attend = function(q, k, v)
      return attention(q, k, v, { causal = true, softcap = 3, sinks = layer.sinks, window = 2, score = score })
    end
    assert.close(layer(x), y)
    y:sum():backward()
    assert.is_true(layer.sinks.grad:ne(0):all():item())
  end)
end)

it("attention_tiles shows what a mask leaves of each tile", function()
  local x, documents = tp.zeros({ 1, 1, 600, 8 }), tp.arange(0, 600):ge(384):int():unsqueeze(1)
  assert.equal([[
3 full (#), 6 partial (+) and 16 empty (.)
+ . . . .
# + . . .
# # + . .
. . . + .
. . . + +]], tostring(nn.attention_tiles(x, x, { causal = true, documents = documents })))
end)
