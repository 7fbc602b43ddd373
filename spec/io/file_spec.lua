local file = require "taper.io.file"
local fs = require "taper.fs"
local samples = require "spec.io.samples"
local support = require "spec.support"
local tp = require "taper"

describe("writing a file", function()
  local folder, path

  before_each(function()
    folder = support.folder({ ["w.npy"] = "old" })
    path = folder .. "/w.npy"
  end)

  local function assert_untouched()
    assert.equal("old", fs.read(path))
    assert.same({ "w.npy" }, fs.list(folder))
  end

  it("leaves the old one after an error", function()
    samples.refuses("midway", file.writing, path, function(target)
      target:write("new")
      error("midway")
    end)
    assert_untouched()
  end)

  it("leaves the old one when the process is killed", function()
    local _, status = support.taper(
      "-e",
      ([[require("taper.io.file").writing(%q, function(target)
      target:write("new")
      os.execute("kill -9 $PPID")
    end)]]):format(path)
    )
    assert.equal(128 + 9, status)
    assert.equal("old", fs.read(path))
  end)

  it("leaves the old one when there is no room for the new", function()
    local code = support.quote(("tp.save(%q, tp.empty({2 ^ 20}))"):format(path))
    local output = support.run(("trap '' XFSZ; ulimit -f 1024; %s -e %s"):format(support.quote(support.command), code))
    assert.truthy(output:find(path .. ": cannot write it: File too large", 1, true), output)
    assert_untouched()
  end)

  it("says when the disk is full", function()
    file.link(path, "/dev/full")
    samples.refuses(path .. ": the disk is full", tp.save, path, tp.ones({ 2 }))
  end)

  it("replaces a link, not what it points to, and keeps a private file private", function()
    support.run({ "chmod", "600", path })
    file.link(folder .. "/link", "w.npy")
    file.write(folder .. "/link", "new")
    assert.equal("old", fs.read(path))
    file.write(path, "new")
    assert.equal("600\n", (support.run({ "stat", "-c", "%a", path })))
  end)

  it("is refused inside a compiled function, as is reading", function()
    samples.refuses("compiled", tp.compile(function(x) tp.save(path, x + 1) end), tp.ones({ 1 }))
    assert_untouched()
    tp.save(path, tp.ones({ 1 }))
    samples.refuses("cannot read a file", tp.compile(function() return tp.load(path) end))
  end)
end)
