local testing = require "taper.testing"
local tp = require "taper"

local LEVELS = { -2, -1, 0, 1, 2 }

-- A format that scales each block's amax to 2, and then rounds with `round`.
local function by_function(round)
  return tp.format({
    block = 8,
    quantize = function(blocks)
      local scale = blocks:abs():amax(-1, { keepdim = true }) / 2
      return round(blocks / scale) * scale
    end,
  })
end

local function by_rule(rule)
  rule.measure = function(_, amax) return { scale = amax / 7 } end
  return tp.format({ integer = 4, block = 8, scale_rule = rule })
end

local function fails(message, format, options)
  assert.error_matches(function() testing.format_is_sound(format, options) end, message)
end

describe("format_is_sound", function()
  testing.each_device(function()
    before_each(function() tp.seed(1) end)

    it("passes formats that are", function()
      assert.format_is_sound("mxfp4", { values = { -6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6 } })
      assert.format_is_sound(by_function(function(x) return (x + tp.rand(x:shape())):floor():clamp(-2, 2) end), {
        values = LEVELS,
      })
    end)

    it("finds a result that is none of the values", function()
      fails("not one scale times its values", by_function(function(x) return (x * 4):round() / 4 end), {
        values = LEVELS,
      })
      fails("codes and scales do not hold", by_rule({ storage = { scale = tp.format("e4m3") } }))
    end)

    it("finds a bias", function()
      local timid = by_function(function(x) return (x + 0.8 * tp.rand(x:shape())):floor():clamp(-2, 2) end)
      fails("is biased", timid, { values = LEVELS })
      fails("is biased", by_rule({ restore = function(elements, parts) return elements * parts.scale * 0.95 end }))
    end)

    it("finds a format that depends on Lua state which a trace freezes", function()
      local flip = coroutine.wrap(function()
        for count = 1, math.huge do
          coroutine.yield(count % 2 == 0)
        end
      end)
      local wavering = by_function(function(x) return flip() and x:floor() or x:ceil() end)
      fails("differs between compiled and eager", wavering, { values = LEVELS })
    end)
  end)

  it("asks for a function's values", function() fails("give its `values`", by_function(tp.round)) end)
end)
