local support = require "spec.support"

describe("the GEMM's tile scheduler", function()
  it("computes each step once, and gathers each partial sum", function()
    local program = support.folder() .. "/work_check"
    local build = "${CC:-cc} -O1 -D_GNU_SOURCE -Icore -Ikernels "
      .. "spec/backends/cuda/gemm/work_check.c core/backends/cuda/gemm/work.c -lm -o "
    assert.same({ "", 0 }, { support.run(build .. support.quote(program)) })
    local output, status = support.run({ program })
    assert.equal(0, status, output)
    local split, helped = output:match("^(%d+) split, (%d+) with tails")
    assert.is_true(tonumber(split) > 1000 and tonumber(helped) > 1000)
  end)
end)
