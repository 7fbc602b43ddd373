-- fixtures/release/ holds what commit 53c4c03 wrote for fixtures/run.lua in fp16: its checkpoint after 10 steps, and
-- the weights after it had resumed that to step 20. Never write them again with a later version.
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local support = require "spec.support"
local tp = require "taper"
require "taper.testing"

local RELEASE = "spec/train/fixtures/release"

local function resumed(stop_at)
  local out = support.folder()
  local settings = { resume = RELEASE, out = out, precision = "fp16", stop_at = stop_at }
  support.succeed({ support.command, "spec/train/fixtures/run.lua", json.encode(settings) })
  return tp.load(out .. "/checkpoint.safetensors"), tp.train.checkpoint_header(out)
end

describe("a checkpoint of the first release", function()
  it("loads whole, and no parameter has missed a step", function()
    local before, loaded = fs.read(RELEASE .. "/checkpoint.safetensors"), resumed(10)
    for name, expected in pairs(tp.load(RELEASE .. "/checkpoint.safetensors")) do
      assert.identical(loaded[name], expected)
    end
    assert.same({ 0, 0, 0, 0 }, loaded["optimizer.missed"]:totable())
    assert.is_true(before == fs.read(RELEASE .. "/checkpoint.safetensors"))
  end)

  it("goes on to the weights that the release reached", function()
    local loaded, header = resumed()
    assert.equal(20, header.step)
    for name, expected in pairs(tp.load(RELEASE .. "/final.safetensors")) do
      assert.close(loaded[name], expected, { atol = 1e-4 }) -- another processor may sum in another order
    end
  end)
end)
