local fs = require "taper.io.fs"
local json = require "taper.io.json"
local launch = require "spec.mpi.launch"
local support = require "spec.support"

local function run(settings) return launch.taper(2, "spec/train/fixtures/run.lua", json.encode(settings)) end

describe("SIGTERM to one of two ranks", function()
  it("makes both stop at one step and save, and they resume to the same bytes", function()
    local whole, halves = support.folder(), support.folder()
    assert.equal(0, select(2, run({ out = whole, precision = "hif8" })))
    local output, status = run({ out = halves, precision = "hif8", signal = 15, signal_at = 7 })
    assert.matches("saved step 8", output)
    assert.not_equal(0, status)
    assert.equal(0, select(2, run({ out = halves, precision = "hif8", resume = halves })))
    assert.is_true(fs.read(whole .. "/checkpoint.safetensors") == fs.read(halves .. "/checkpoint.safetensors"))
  end)
end)
