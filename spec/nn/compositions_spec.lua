local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

testing.each_device(function()
  it("interpolate repeats or blends its neighbours", function()
    local x = tp.tensor({ { { 0, 4 } } })
    assert.same({ 0, 0, 4, 4 }, nn.interpolate(x:long(), { scale_factor = 2 }):flatten():totable())
    assert.close(nn.interpolate(x, { size = 4, mode = "linear" }):flatten(), { 0, 1, 3, 4 })
    assert.close(nn.interpolate(x, { size = { 3 }, mode = "linear", align_corners = true }):flatten(), { 0, 2, 4 })
    assert.error_matches(function() nn.interpolate(x, { size = 4, mode = "bilinear" }) end, "does not fit")
    assert.error_matches(function() nn.interpolate(x, { size = 4, scale_factor = 2 }) end, "either size or")
  end)

  it("GroupNorm normalises each group of each example", function()
    local x = tp.tensor({ { 1, 3, 10, 30 } })
    assert.close(nn.GroupNorm(2, 4, { eps = 0 })(x), { { -1, 1, -1, 1 } })
    assert.equal("bfloat16", tp.amp.autocast({}, nn.GroupNorm(2, 4), x):dtype())
    assert.same({ 0, 4, 3 }, nn.GroupNorm(2, 4)(tp.zeros({ 0, 4, 3 })):shape())
    assert.error_matches(function() nn.GroupNorm(3, 4) end, "3 groups do not divide 4")
  end)

  it("normalize and cosine_similarity give zeros and finite gradients for a zero vector", function()
    local x = tp.tensor({ { 3, 4 }, { 0, 0 } }, { requires_grad = true })
    assert.close(nn.normalize(x), { { 0.6, 0.8 }, { 0, 0 } })
    local cosines = nn.cosine_similarity(x, tp.tensor({ 1, 0 }))
    assert.close(cosines, { 0.6, 0 })
    assert.is_true(tp.grad(cosines:sum(), x)[1]:isfinite():all():item())
  end)

  it("the losses by element have their values, also at the ends of their ranges", function()
    local each = { reduction = "none" }
    assert.close(nn.huber_loss(tp.tensor({ 0.5, -3 }), tp.zeros({ 2 }), each), { 0.125, 2.5 })
    local logits, target = tp.tensor({ 0, 200, -200 }), tp.tensor({ 0.3, 0, 0 })
    assert.close(nn.binary_cross_entropy_with_logits(logits, target, each), { math.log(2), 200, 0 })
    assert.close(nn.kl_div(tp.tensor({ 0.5, 0.5 }):log(), tp.tensor({ 1, 0 }), each), { math.log(2), 0 })
  end)

  it("cross_entropy takes probabilities as targets", function()
    local logits, targets = tp.randn({ 3, 5 }), tp.randint(0, 5, { 3 })
    local options = { label_smoothing = 0.1, softcap = 2 }
    local expected = nn.cross_entropy(logits, targets, options)
    assert.close(nn.cross_entropy(logits, targets:one_hot(5):float(), options), expected)
  end)

  it("first values stay within their bounds in a narrow dtype", function()
    local x = tp.empty({ 4096 }, { dtype = "bfloat16" })
    assert.is_true(nn.init.uniform_(x, -0.1, 0.1):double():abs():amax():item() <= 0.1)
    assert.is_true(nn.init.trunc_normal_(x, 0, 1, -0.1, 0.1):double():abs():amax():item() <= 0.1)
    assert.near(0.02, nn.init.trunc_normal_(x, 0, 0.02):float():std():item(), 0.001)
    assert.near(0.8796, nn.init.trunc_normal_(x):float():std():item(), 0.03)
  end)

  it("BatchNorm leaves a batch that overflowed out of its averages", function()
    local norm = nn.BatchNorm(1)
    norm(tp.tensor({ { 1 }, { math.huge } }))
    assert.same({ 0, 1, 0 }, { norm.running_mean:item(), norm.running_var:item(), norm.num_batches_tracked:item() })
  end)
end)
