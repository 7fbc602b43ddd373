local testing = require "taper.testing"
local tp = require "taper"

describe("printing a tensor", function()
  it("lines up the values in one format", function()
    assert.equal(
      "tensor({{ 1.5000, -2.0000},\n        {    nan,     inf}})",
      tostring(tp.tensor({ { 1.5, -2 }, { 0 / 0, 1 / 0 } }))
    )
    assert.equal("tensor({ 1., 20.})", tostring(tp.tensor({ 1, 20 })))
    assert.equal("tensor({1.0000e-06, 1.0000e+00})", tostring(tp.tensor({ 1e-6, 1 })))
    assert.equal("tensor({ true, false})", tostring(tp.tensor({ true, false })))
    assert.equal("loss tensor(0.2500, requires_grad=true)", "loss " .. tp.tensor(0.25, { requires_grad = true }))
  end)

  it(
    "shows every digit of an int64",
    function()
      assert.equal("tensor(1152921504606846977, dtype=int64)", tostring(tp.tensor(2 ^ 60, { dtype = "int64" }) + 1))
    end
  )

  it("wraps long rows, and leaves a line between matrices", function()
    for line in tostring(tp.randn({ 100 })):gmatch("[^\n]+") do
      assert.is_true(#line <= 80)
    end
    assert.equal("tensor({{{1.}},\n\n        {{1.}}})", tostring(tp.ones({ 2, 1, 1 })))
  end)

  it("summarises a large tensor without copying it", function()
    local x = tp.arange(0, 7, { dtype = "int32" }):expand({ 2 ^ 40, 7 })
    local row = "{0, 1, 2, ..., 4, 5, 6}"
    local rows = (row .. ",\n        "):rep(3) .. "...,\n        " .. (row .. ",\n        "):rep(2) .. row
    assert.equal("tensor({" .. rows .. "}, shape=(1099511627776, 7), dtype=int32)", tostring(x))
  end)

  it(
    "shows the shape of an empty tensor",
    function() assert.equal("tensor({}, shape=(2, 0))", tostring(tp.ones({ 2, 0 }))) end
  )

  it(
    "shows the values of HiF8 codes",
    function() assert.equal("tensor({1.1250, 3.0000}, stored=hif8)", tostring(tp.hif8.cast(tp.tensor({ 1.1, 3 })))) end
  )

  it("describes a tensor that has no values", function()
    local inside, escaped, freed
    tp.compile(function(x)
      escaped = x * 2
      inside = tostring(escaped)
    end)(tp.ones({ 2, 3 }))
    tp.scope(function() freed = tp.ones({ 2 }) end)
    assert.equal("tensor(<traced>, shape=(2, 3), dtype=float32)", inside)
    assert.equal("tensor(<from a finished trace>)", tostring(escaped))
    assert.equal("tensor(<freed>)", tostring(freed))
  end)

  testing.on_device("cuda", function()
    it("names the GPU", function() assert.equal("tensor({1., 1.}, device=cuda:0)", tostring(tp.ones({ 2 }))) end)
  end)
end)
