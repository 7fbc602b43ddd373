local turns = require "bench.turns"

---Takes turns whose workers compile for as many looks as `delay` says. Gives the starts and the turns, in order.
local function events_of(list, has_room)
  local events = {}
  for _, turn in ipairs(list) do
    local looks = turn.delay or 0
    local function compiling()
      looks = looks - 1
      return looks >= 0
    end
    function turn.start()
      events[#events + 1] = "+" .. turn[1]
      return { compiling = compiling }
    end
  end
  local machine = { cores = 8, has_room = function() return not has_room or has_room(table.concat(events, " ")) end }
  turns.take_all(list, machine, function() end, function(turn) events[#events + 1] = turn[1] end)
  return table.concat(events, " ")
end

describe("the benchmark's turns", function()
  it("pass a worker that still compiles, unless they need quiet", function()
    assert.equal("+a +b +c c a b", events_of({ { "a", delay = 20 }, { "b", quiet = 0 }, { "c" } }))
  end)

  it("need no quiet from a straggler that yields, and wait for a worker that uses the GPU", function()
    assert.equal("+a +b b a", events_of({ { "a", delay = 20, light = true }, { "b", quiet = 1 } }))
    assert.equal("+a +b a b", events_of({ { "a", delay = 20 }, { "b", quiet = 1 } }))
    assert.equal("+a +b a b", events_of({ { "a", delay = 20, first = true }, { "b" } }))
  end)

  it("keep few models on the GPU, and one large one", function()
    local list = {}
    for name in ("abcde"):gmatch(".") do
      list[#list + 1] = { name, holds = true, large = name <= "b" }
    end
    assert.equal("+a +c +d a +b c +e b d e", events_of(list))
  end)

  it("wait for room while others can make it, and no longer", function()
    local function list() return { { "a", large = true }, { "b" }, { "c" } } end
    assert.equal("+a +b +c b a c", events_of(list(), function(events) return events:find(" b") end))
    assert.equal("+a +b +c b c a", events_of(list(), function() return false end))
  end)

  it("time a start on an idle machine", function()
    assert.equal("+b b +a a", events_of({ { "a", alone = true }, { "b", delay = 9 } }))
  end)
end)
