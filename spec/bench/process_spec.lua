local Process = require "bench.process"
local support = require "spec.support"

local function start(script) return Process.start({ "sh", "-c", script, "sh" }, support.folder() .. "/it's", { 7 }) end

describe("a benchmark's worker", function()
  it("measures only when told to", function()
    local worker = start('cd "$1"; touch ready; read go; echo "[\\"$go\\", $(cat job.json)]" >timed.json')
    while worker:compiling() do
      Process.pause()
    end
    assert.same({ "go", { 7 } }, worker:time())
  end)

  it("gives its log if it fails", function()
    local worker = start("echo no torch >&2; exit 1")
    assert.same({ nil, "the worker failed:\nno torch\n" }, { worker:time() })
  end)
end)
