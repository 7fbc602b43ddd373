-- The page in Chromium, which can resolve no host name.
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local report = require "taper.lab.report"
local support = require "spec.support"

local NAME = '</script><img src=x onerror="errors.push(1)">&amp;\1'

local function monitor_rows()
  local rows = {}
  for i, product in ipairs({ "forward", "weight_grad" }) do
    rows[i] = { layer = NAME, product = product, operand = "input", format = NAME, range = { 1, 4 }, amax = 9,
      scale = 1,
      flushed = 0.25 * i, clipped = 0, snr = 3, histogram = { first = -1, counts = { 1, 2, 3, 0, 5 } } }
  end
  return rows
end

---Two seeds whose loss falls from 4 to 3 times `factor`, with a spike and a NaN on the way.
local function trial(name, lr, factor)
  local runs = {}
  for seed = 1, 2 do
    local history = {}
    for step = 1, 100 do
      history[step] = { step = step, loss = (4 - step / 100) * factor ^ seed }
    end
    history[40].loss, history[60].loss = 1e4, 0 / 0
    runs[seed] = { history = history, validation = { history[100] }, val_loss = history[100].loss,
      monitor = monitor_rows() }
    runs[seed].monitor_history = { { step = 50, rows = monitor_rows() }, { step = 100, rows = monitor_rows() } }
  end
  return { precision = name, varied = { "lr" }, vary = { lr = lr }, runs = runs }
end

local function open(page)
  local watching = "<script>errors = []; onerror = (message) => errors.push(message)</script><style>"
  local using = ('<pre id="seen"></pre><script>%s</script></body>'):format(fs.read("spec/browser/user.js"))
  page = page:gsub("<style>", watching, 1):gsub("</body>", function() return using end)
  local folder = support.folder({ ["page.html"] = page })
  local output = support.succeed({ os.getenv("CHROMIUM") or "chromium", "--headless", "--no-sandbox", "--disable-gpu",
    "--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND",
    "--user-data-dir=" .. folder, "--window-size=1280,3000", "--virtual-time-budget=10000", "--dump-dom",
    "file://" .. folder .. "/page.html" })
  local encoded = assert(output:match('<pre id="seen">([^<]+)</pre>'), "the page's script did not finish")
  return json.decode((encoded:gsub("%%(%x%x)", function(hex) return string.char(tonumber(hex, 16)) end)))
end

describe("the page in a browser", function()
  local seen
  lazy_setup(function()
    local trials = { trial("a", 0.01, 1), trial(NAME, 0.01, 1.1), trial("a", 0.1, 1), trial(NAME, 0.1, 1.1) }
    local operands = {
      { layer = NAME, product = "forward", operand = "input", position = 1, error = 0.1, loss = 0.01, cosine = 0.9,
        bias = 0 },
      { layer = "b", product = "forward", operand = "input", position = 2, error = math.huge, cosine = 0, kept = true },
    }
    seen = open(report.page(trials, NAME, NAME, { sensitivity = operands }))
  end)

  it("draws every plot without an error or a request", function()
    assert.same({ {}, 0, 0 }, { seen.errors, seen.requests, seen.broken })
    assert.same({ "Training loss", "Training loss against a, paired by seed", "Validation loss",
      "Validation loss against a, paired by seed", "Validation loss against lr", "SNR in forward",
      "Underflow in forward", "Clipping in forward", "Error of the gradient", "Change of the loss",
      "1 - cosine of the gradient", "Bias of the gradient" }, seen.titles)
    assert.same({ 4, 2, 1 }, { seen.bands, seen.lost, seen.kept })
  end)

  it("keeps names as text", function() assert.same({ NAME .. ", lr=0.1", 0 }, { seen.legend[4], seen.images }) end)

  it("is not flattened by a spike, unless it shows the whole range", function()
    assert.same({ true, 1e4 }, { seen.top < 5, seen.whole_top })
    assert.same({ 10, 100, 1000, 10000 }, seen.log_ticks)
  end)

  it("gives values on hover", function()
    assert.matches("^step 100\na, lr=0.01: 3\n.*lr=0.01: 3.465  %(3.3 to 3.63%)", seen.hover)
    assert.matches("lr=0.1: 15.5%%  %(10 to 21%)$", seen.difference)
    assert.equal(NAME .. " input\nstep 50\nUnderflow: 50%", seen.cell)
  end)

  it("zooms, goes back, and hides a line", function()
    assert.is_true(seen.zoomed[1] >= 50 and seen.zoomed[2] <= 76)
    assert.same({ 100, 3 }, { seen.unzoomed[2], seen.lines_left })
  end)

  it("saves plots as SVG", function()
    assert.same({ { valid = true, marks = 4 }, { valid = true, marks = 2 } }, seen.saved)
  end)
end)
