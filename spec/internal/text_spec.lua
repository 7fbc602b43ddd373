local Progress = require "taper.internal.progress"
local stats = require "taper.internal.stats"
local text = require "taper.internal.text"

describe("text for a terminal", function()
  it("aligns columns by characters, not bytes", function()
    assert.equal("né    1\nabc  10", text.grid("lr", { { "né", 1 }, { "abc", 10 } }))
  end)

  it("shortens counts and durations", function()
    assert.same({ "0", "999", "1.2k", "124M" }, { text.short(0), text.short(999), text.short(1234), text.short(124e6) })
    assert.same({ "0:05", "1:02:05" }, { text.clock(5.9), text.clock(3725) })
  end)

  it("shows progress as about twenty lines where there is no terminal", function()
    local lines = {}
    local progress = Progress.new({ write = function(_, _, line) lines[#lines + 1] = line end, flush = tostring }, 1000)
    local getenv = stub(os, "getenv", "dumb")
    finally(function() getenv:revert() end)
    for done = 1, 1000 do
      progress:show(done, tostring, done)
    end
    assert.same({ 21, "1\n", "50\n", "1000\n" }, { #lines, lines[1], lines[2], lines[21] })
  end)
end)

describe("the median of a list", function()
  it("is its middle value, or the mean of the two, and leaves its order", function()
    local values = { 9, 1, 4, 2 }
    assert.same({ 3, 4, 7 }, { stats.median(values), stats.median({ math.huge, 4, 1 }), stats.median({ 7 }) })
    assert.same({ 9, 1, 4, 2 }, values)
  end)
end)
