local Cast = require "taper.precision.cast"
local formats = require "taper.precision.formats"
local reference = require "spec.precision.reference"
local testing = require "taper.testing"
local tp = require "taper"

local inf, nan = math.huge, 0 / 0

describe("tp.format", function()
  it("works out the range", function()
    for definition, range in pairs({
      [{ exponent = 5, mantissa = 10 }] = { 16, 2 ^ -24, 65504 },
      [{ exponent = 4, mantissa = 3, specials = "nan" }] = { 8, 2 ^ -9, 448 },
      [{ exponent = 3, mantissa = 2, specials = "none" }] = { 6, 0.0625, 28 },
      [{ exponent = 4, mantissa = 3, specials = "none", bias = 8 }] = { 8, 2 ^ -10, 240 },
      [{ values = { 0, 1, 3 }, symmetric = true }] = { 3, 1, 3 },
    }) do
      local format = tp.format(definition)
      assert.same(range, { format.bits, format.smallest, format.largest })
    end
  end)

  it("says what is wrong with a definition", function()
    for message, definition in pairs({
      ["exponent must be from 1 to 8"] = { exponent = 9, mantissa = 1 },
      ["mantissa must be a whole number"] = { exponent = 3 },
      ["beyond float32"] = { exponent = 8, mantissa = 3, specials = "none" },
      ["not both"] = { exponent = 3, values = { 1, 2 } },
      ["there twice"] = { values = { 1, 2, 1 } },
      ["not a finite number"] = { values = { 1, inf } },
      ["unknown format"] = "e9m9",
    }) do
      assert.error_matches(function() tp.format(definition) end, message)
    end
  end)
end)

testing.each_device(function()
  after_each(reference.overflowed)

  describe("tp.quantize", function()
    for _, case in ipairs({
      { "e4m3", 4, 3, nan },
      { "e5m2", 5, 2, inf },
      { "bfloat16", 8, 7, inf },
      { { exponent = 2, mantissa = 1, specials = "none" }, 2, 1, 6 },
      { { exponent = 4, mantissa = 0 }, 4, 0, inf },
    }) do
      local format = tp.format(case[1])
      it("rounds to " .. format.name .. " as a search does", function()
        local x, grid = reference.inputs("float32"), reference.float_grid(case[2], case[3], format.largest)
        for _, rounding in ipairs({ "even", "away", "zero" }) do
          local saturate = rounding == "away"
          local beyond = saturate and format.largest or case[4]
          local y = tp.quantize(x, format, { rounding = rounding, saturate = saturate })
          reference.check(x, y, function(v) return reference.round(grid, v, rounding, beyond) end)
        end
      end)
    end

    it("agrees with the FP8 dtypes, and with their saturating codes", function()
      local x = reference.inputs("float32")
      for _, name in ipairs({ "e4m3", "e5m2" }) do
        local format = tp.format(name)
        assert.identical(x:to(name):float(), tp.quantize(x, name))
        local codes = format:encode(x, nil, format:cast_options("encode", { saturate = true }))
        assert.identical(codes:float(), tp.quantize(x, name, { saturate = true }))
      end
    end)

    it("treats the top of e4m3 alike on every path, and rounds only once", function()
      local function casts(v) return v:to("e4m3"):float(), tp.quantize(v, "e4m3", { saturate = true }) end
      for _, rows in ipairs({ 1, 2001 }) do -- the CPU's evaluator, and kernels with vectors
        local function repeated(values) return tp.tensor(values):expand({ rows, 5 }):contiguous() end
        for _, run in ipairs({ casts, tp.compile(casts) }) do
          local plain, saturated = run(repeated({ 448, 464, 465, 1000, 1 + 2 ^ -4 + 2 ^ -12 }))
          assert.identical(plain, repeated({ 448, 448, nan, nan, 1.125 }))
          assert.identical(saturated, repeated({ 448, 448, 448, 448, 1.125 }))
        end
      end
    end)

    it("rounds to a table as to the same format by widths", function()
      local x = tp.cat({ tp.arange(-8, 8, 0.125), tp.tensor({ inf, -inf, nan }) })
      local by_table = tp.format({ values = { 0.5, 1, 1.5, 2, 3, 4, 6, 0 }, symmetric = true })
      local by_widths = tp.format({ exponent = 2, mantissa = 1, specials = "none" })
      for _, rounding in ipairs({ "even", "away", "zero" }) do
        local options = { rounding = rounding }
        assert.close(tp.quantize(x, by_table, options), tp.quantize(x, by_widths, options), { atol = 0 })
      end
      local lopsided = tp.format({ values = { -1, 0.25, 2 } })
      assert.compiled_equals_eager(function(v) return tp.quantize(v, lopsided) end, { x })
      assert.same({ -1, -1, 0.25, 2, 2 }, tp.quantize(tp.tensor({ -5, -0.5, 1, 1.2, 9 }), lopsided):totable())
    end)

    it("rounds stochastically without bias", function()
      for format, case in pairs({
        bfloat16 = { 1 + 2 ^ -9, 1, 1 + 2 ^ -7 },
        e4m3 = { -2 ^ -11, -2 ^ -9, 0 },
        [tp.format({ values = { 0, 1, 5 } })] = { 2, 1, 5 },
      }) do
        local y = tp.quantize(tp.full({ 20000 }, case[1]), format, { rounding = "stochastic" })
        assert.same({ case[2], case[3] }, { y:amin():item(), y:amax():item() })
        assert.close(y:double():mean(), case[1], { atol = (case[3] - case[2]) * 0.015 })
      end
    end)

    it("scales a tensor by its amax, however small, and by 1 if that is 0, infinite or NaN", function()
      local function cast(x) return tp.quantize(x, "e4m3", { scale = "current" }) end
      for _, run in ipairs({ cast, tp.compile(cast) }) do
        assert.close(run(tp.tensor({ 7e5, -1e5, 1 })), { 7e5, -1e5, 0 }, { rtol = 1e-6 })
        assert.close(run(tp.full({ 3 }, 1e-37)), { 1e-37, 1e-37, 1e-37 }, { rtol = 0.07 })
        assert.same({ 0, 0, 0 }, run(tp.zeros({ 3 })):totable())
        assert.same({ 448, 3, 0 }, run(tp.tensor({ inf, 3.1, 0 })):totable())
        assert.identical(run(tp.tensor({ nan, 3.1, 0 })), tp.tensor({ nan, 3, 0 }))
      end
    end)

    it("gives each block of an MX format a power of two from its own amax", function()
      local x = tp.randn({ 2, 3, 40 }) * tp.tensor({ { 1e-6 }, { 1 }, { 1e6 } })
      local grid, y = reference.float_grid(2, 1, 6), tp.quantize(x, "mxfp4")
      for row = 1, 6 do
        for _, range in ipairs({ { 1, 32 }, { 33, 40 } }) do
          local block = x:view({ 6, 40 })[{ row, range }]
          local unit = 2 ^ (math.floor(math.log(block:abs():amax():item(), 2)) - 2)
          reference.check(
            block,
            y:view({ 6, 40 })[{ row, range }],
            function(v) return reference.round(grid, v / unit, "even", 6) * unit end
          )
        end
      end
    end)

    it("never clips under power-of-two scales", function()
      local x = tp.tensor({ { 448, 1 }, { 449, 1 }, { 511, 2 ^ -9 } })
      assert.same({ { 448, 1 }, { 448, 1 }, { 512, 0 } }, tp.quantize(x, "e4m3", { block = 2 }):totable())
    end)

    it("keeps the dtype, and passes the gradient through", function()
      local x = tp.tensor({ 1.1, 1e9 }, { dtype = "bfloat16", requires_grad = true })
      local y = tp.quantize(x, "mxfp8")
      y:sum():backward()
      assert.same({ "bfloat16", { 1, 1 } }, { y:dtype(), x.grad:totable() })
      assert.same({ 0, 5 }, tp.quantize(tp.zeros({ 0, 5 }), "mxfp8"):shape())
    end)

    it("sets the overflow status on a non-finite input, and on clipping only if asked", function()
      for _, format in ipairs({ "hif8", "e5m2", tp.format({ values = { -1, 1 } }) }) do
        local function sets(value, options)
          tp.quantize(tp.tensor({ 1, value }), format, options)
          return reference.overflowed()
        end
        assert.is_true(sets(inf, { saturate = true }))
        assert.is_true(sets(nan, { saturate = true }))
        assert.is_false(sets(1e9, { saturate = true }))
        assert.is_true(sets(1e9, { saturate = true, report_clipping = true }))
        assert.is_false(sets(-1, { saturate = true, report_clipping = true }))
      end
    end)

    it("sets that status from the amax when it makes codes under a current scale", function()
      local cast = Cast.new("quantize", formats.get("quantize", "e5m2"), { scale = "current" })
      local function codes(x) return cast:round(x, { coded = true }).elements:float() end
      for _, encode in ipairs({ codes, tp.compile(codes) }) do
        for _, value in ipairs({ inf, -inf, nan }) do
          encode(tp.tensor({ 1, value }))
          assert.is_true(reference.overflowed())
        end
        assert.same({ 0, -57344 }, encode(tp.tensor({ 1, -3e38 })):totable())
        assert.is_false(reference.overflowed())
      end
    end)
  end)
end)
