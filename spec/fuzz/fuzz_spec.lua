local check = require "spec.fuzz.check"
local generate = require "spec.fuzz.generate"
local program = require "spec.fuzz.program"
local shrink = require "spec.fuzz.shrink"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

describe("random programs", function()
  testing.each_device(function(device)
    for seed = 1, 10 do
      it("seed " .. seed .. " keeps the rounding contract", function()
        local p = generate(seed, 50000)
        local failure = check.run(p, device)
        if failure then error(check.script(p, device, failure)) end
      end)
    end
  end)

  it("are the same for a seed", function()
    assert.equal(program.source(generate(7)), program.source(generate(7)))
    assert.not_equal(program.source(generate(7)), program.source(generate(8)))
  end)

  it("catch a planted fault, and shrink it to a script of one step", function()
    local Tensor = require("taper.tensor.handle").Tensor
    local mul, like = Tensor.mul, { way = "eager" }
    finally(function() Tensor.mul = mul end)
    function Tensor.mul(a, b)
      local faulty = tp.is_tensor(a) and tp.is_tensor(b) and not require("taper.internal.core").C.tp_tracing()
      return faulty and mul(a, b) + 1 or mul(a, b)
    end
    local function fails(p) return check.run(p, "cpu", { like = like }) end
    local seed = 0
    local p
    repeat
      seed = seed + 1
      p = generate(seed, 500)
    until seed == 50 or #p.steps >= 10 and fails(p)
    local small, failure = shrink(p, assert(fails(p)), fails)
    assert.equal(1, #small.steps)
    assert.matches("*", small.steps[1].text, 1, true)
    local output, status = support.taper(support.file("shrunk.lua", check.script(small, "cpu", failure)))
    assert.equal(0, status, output) -- that process has no fault
  end)
end)
