local support = require "spec.support"
local tp = require "taper"

local function numbers(count, options) return tp.data.batches({ tp.arange(0, count) }, options) end

local function draw(loader, batches)
  local list = {}
  for _ = 1, batches do
    for _, value in ipairs(loader:next():totable()) do
      list[#list + 1] = value
    end
  end
  return list
end

describe("a loader", function()
  it("visits each example once an epoch, in a new order each time", function()
    for _, count in ipairs({ 1, 2, 17, 100 }) do
      local loader = numbers(count, { batch = count })
      local first, second = draw(loader, 1), draw(loader, 1)
      if count > 2 then assert.not_same(first, second) end
      table.sort(first)
      table.sort(second)
      assert.same(tp.arange(0, count):totable(), first)
      assert.same(first, second)
    end
  end)

  it("follows its seed", function()
    assert.same(draw(numbers(50, { batch = 7, seed = 3 }), 9), draw(numbers(50, { batch = 7, seed = 3 }), 9))
    assert.not_same(draw(numbers(50, { batch = 7, seed = 3 }), 9), draw(numbers(50, { batch = 7, seed = 4 }), 9))
  end)

  it("goes on from a saved position, unless the data has changed", function()
    local loader, resumed = numbers(50, { batch = 7, seed = 3 }), numbers(50, { batch = 7 })
    draw(loader, 5)
    resumed:load_state_dict(loader:state_dict())
    assert.same(draw(loader, 9), draw(resumed, 9))
    local other = numbers(51, { batch = 7 })
    assert.error_matches(function() other:load_state_dict(loader:state_dict()) end, "had 50 examples .* has 51 now")
    assert.error_matches(function() loader:load_state_dict({ examples = 50, position = -1 }) end, "not be negative")
    assert.error_matches(function() loader:load_state_dict({ examples = 50, position = 0, seed = true }) end, "seed")
  end)

  it("shares a doubled batch between two ranks", function()
    local whole = numbers(50, { batch = 6 })
    local first, second = numbers(50, { batch = 3 }):split(0, 2), numbers(50, { batch = 3 }):split(1, 2)
    for _ = 1, 12 do
      assert.same(whole:next():totable(), tp.cat({ first:next(), second:next() }, 1):totable())
    end
  end)

  it("walks one epoch with a short last batch, and keeps its position", function()
    local loader, seen = numbers(5, { batch = 2, shuffle = false }), {}
    for batch in loader:each() do
      seen[#seen + 1] = batch:totable()
    end
    assert.same({ { 0, 1 }, { 2, 3 }, { 4 } }, seen)
    assert.equal(3, loader:count())
    assert.same({ 0, 1 }, loader:next():totable())
  end)

  it("cuts windows whose targets are the next tokens, and reaches every token", function()
    local corpus = tp.data.open(support.folder({ a = "abcdefghi", b = "klmnopqrstuvw" }))
    local text, loader, starts = "abcdefghi\nklmnopqrstuvw\n", tp.data.windows(corpus, { batch = 1, length = 4 }), {}
    for _ = 1, 400 do
      local inputs, targets = loader:next()
      local at = text:find(inputs:to("uint8"):tobytes(), 1, true)
      assert.equal(text:sub(at + 1, at + 4), targets:to("uint8"):tobytes())
      starts[at] = true
    end
    assert.equal(#text - 4, #starts)
  end)

  it("holds out the end of a corpus", function()
    local train, validation = tp.data.open(support.file("a", "abcdefghi")):split(0.2)
    assert.same({ 8, { 105, 10 } }, { train:count(), validation:tokens():totable() })
  end)

  it("refuses what cannot be batched", function()
    local path = support.file("a", "abc")
    assert.error_matches(function() tp.data.windows(path, { batch = 1, length = 4 }) end, "needs 5 tokens, but .* 4")
    assert.error_matches(function() tp.data.windows(path, { length = 2 }) end, "batch must be a whole number")
    assert.error_matches(function() numbers(3, { batch = 0 }) end, "batch must be at least 1")
    assert.error_matches(function() tp.data.batches({ tp.zeros({ 2 }), tp.zeros({ 3 }) }, { batch = 1 }) end, "3 rows")
  end)
end)
