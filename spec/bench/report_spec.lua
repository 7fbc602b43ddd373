local report = require "bench.report"
local support = require "spec.support"

local function row_of(case, result, others)
  case.name, others = "case", others or {}
  others.case = result
  return unpack(report.rows({ case }, others))
end

describe("the benchmark's report", function()
  local peers = { eager = { ms = 90, peak_bytes = 30 }, graph = { ms = 60, peak_bytes = 14 } }

  it("holds a time against the peer's fastest mode", function()
    local row = row_of({ speedup = 1.1 }, { taper = { ms = 50 }, peers = peers })
    assert.same({ "graph", 1.2, true }, { row.mode, row.speedup, row.met })
    assert.is_false(row_of({ speedup = 1.1 }, { taper = { ms = 55 }, peers = peers }).met)
    assert.is_nil(row_of({ speedup = 1.1 }, { taper = { ms = 1 }, peers = {} }).met)
  end)

  it("also holds it against another case, and memory against the leanest mode", function()
    local result = { taper = { ms = 40, peak_bytes = 15 }, peers = peers }
    assert.is_false(row_of({ speedup = 1.3, beats = "plain" }, result, { plain = { taper = { ms = 39 } } }).met)
    local _, memory = row_of({ speedup = 1, memory = 1 }, result)
    assert.same({ 14, false }, { memory.pytorch, memory.met })
    for ms, met in pairs({ [36] = false, [37] = true }) do
      local row = row_of({ near = { "plain", 1.1 }, aim = true }, result, { plain = { taper = { ms = ms } } })
      assert.same({ "aim: 1.1x plain's time", met }, { row.target, row.met })
    end
  end)

  it("holds a time to some milliseconds over another case's", function()
    for ms, met in pairs({ [53] = true, [53.5] = false }) do
      local result, plain = { taper = { ms = ms }, peers = {} }, { taper = { ms = 50 } }
      local row = row_of({ over = { "plain", 3 } }, result, { plain = plain })
      assert.same({ "plain +3 ms", met }, { row.target, row.met })
    end
  end)

  it("holds the geometric mean of some cases to a target, once it has them all", function()
    local mean = { name = "mean", count = 3, speedup = 1.1 }
    local cases, results = {}, {}
    for i, ms in ipairs({ 15, 60, 120 }) do
      cases[i], results["case" .. i] = { name = "case" .. i, mean = mean }, { taper = { ms = ms }, peers = peers }
    end
    local row = report.rows(cases, results)[4]
    assert.near(2 ^ (1 / 3), row.speedup, 1e-12)
    assert.is_true(row.met)
    results.case1.taper.ms = 30
    assert.is_false(report.rows(cases, results)[4].met)
    results.case3 = { problem = "wrong" }
    row = report.rows(cases, results)[4]
    assert.same({ "2 of 3 cases" }, { row.figure, row.met })
  end)

  it("never rounds a share of copy up to its target", function()
    local row = row_of({ copy_share = 0.9 }, { taper = { ms = 1, bytes = 899e3 }, peers = {}, bandwidth = 1e9 })
    assert.same({ "89% of copy", false }, { row.figure, row.met })
  end)

  it("shows a wrong result as a failure, with no time", function()
    local text = report.text({ row_of({ speedup = 1 }, { problem = "the loss rose" }) })
    assert.matches("case +FAILED\n\ncase: the loss rose$", text)
  end)
end)

describe("taper bench", function()
  it("refuses an unknown case", function()
    local output, status = support.taper("bench", "gpt3")
    assert.matches('unknown case "gpt3" %(known: gpt2, ', output)
    assert.equal(1, status)
  end)
end)
