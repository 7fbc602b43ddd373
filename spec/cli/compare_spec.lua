local fs = require "taper.io.fs"
local json = require "taper.io.json"
local report = require "taper.lab.report"
local summary = require "taper.lab.summary"
local support = require "spec.support"
local tp = require "taper"

describe("taper compare", function()
  local function compare(folder, ...)
    local args = { "--data", folder .. "/text", "--html", folder .. "/page.html", "--device=cpu", "--quiet", ... }
    local printed = stub(_G, "print")
    tp.set_compile(false)
    finally(function()
      printed:revert()
      tp.set_compile(true)
    end)
    assert.equal(0, require "taper.cli.compare"(args))
    return printed.calls[1].vals[1]
  end

  it("trains each precision from the same seed and batches", function()
    local folder = support.folder({ text = ("the quick brown fox. "):rep(100), ["plain.lua"] = "return {}" })
    local output = compare(folder, "--precision=bf16," .. folder .. "/plain.lua", "--json", folder .. "/runs",
      "--layers=1", "--width=8", "--heads=1", "--batch=1", "--length=4", "--steps=2", "--eval-batches=1", "--seeds=2")
    assert.matches("precision +validation loss +range over 2 seeds +against bf16 +step, ms +peak MiB +skipped", output)
    local trials = json.load(folder .. "/runs")
    assert.same({ "bf16", "plain" }, { trials[1].precision, trials[2].precision })
    assert.same(trials[1].runs[2].history, trials[2].runs[2].history)
    assert.are_not.same(trials[1].runs[1].history, trials[1].runs[2].history)
    local page = fs.read(folder .. "/page.html")
    assert.matches('"layer":"blocks.1.mlp.up"', page)
    assert.not_matches("<[^>]*src=", (page:gsub("<script>.-</script>", "")))
  end)

  it("refuses a bad name or path before it trains", function()
    local folder = support.folder()
    assert.matches('unknown precision "fp9"', (support.taper("compare", "--precision", "bf16,fp9")))
    assert.matches("there is no folder", (support.taper("compare", "--json", folder .. "/missing/runs")))
  end)
end)

describe("a comparison's report", function()
  local function trial(name, loss)
    local row = { layer = name, operand = "grad", format = name, range = { 1, 4 }, amax = 9, scale = 1, flushed = 0.5 }
    row.clipped, row.snr, row.histogram = 0, 3, { first = -1, counts = { 1, 2, 3, 0, 5 } }
    local history = { { step = 1, loss = 4 }, { step = 2, loss = loss } }
    local run =
      { history = history, validation = {}, val_loss = loss, peak_bytes = 2 ^ 21, skipped = 3, monitor = { row } }
    return { precision = name, runs = { run } }
  end

  it(
    "sets losses against the first",
    function()
      assert.same({ "b", "2.0500", "+2.50%", "-", "2", "3" }, summary.cells({ trial("a", 2), trial("b", 2.05) })[3])
    end
  )

  it("keeps names as text, and survives a NaN", function()
    local page = report.page({ trial("a", 2), trial('<img src="x">', 0 / 0) }, "</code><img>", "the CPU")
    assert.not_matches("<img", page)
    assert.matches("&lt;img src=&quot;x&quot;&gt;", page)
    assert.matches('"training":[[1,4],[2,null]]', page, 1, true)
  end)
end)
