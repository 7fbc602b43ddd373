local file = require "taper.io.file"
local fs = require "taper.io.fs"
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

  it("removes the drafts of killed processes, but not one that is fresh or still being written", function()
    local source = support.file("stop.c", "#include <signal.h>\nint rename(void) { return raise(SIGNAL); }")
    local function stopping(signal)
      local library = source .. signal .. ".so"
      local build = { "cc", "-shared", "-fPIC", "-DSIGNAL=" .. signal, source, "-o", library }
      assert.same({ "", 0 }, { support.run(build) })
      return "LD_PRELOAD=" .. library
    end
    local script = [[
      cd "$1" && taper=$2 && save='require("taper.io.fs").write("w.npy", "new")'
      for i in 1 2; do env "$3" "$taper" -e "$save"; done 2>/dev/null
      env "$4" "$taper" -e "$save" &
      while [ -e /proc/$! ] && ! grep -q '^State:.[TZ]' /proc/$!/status; do sleep 0.01; done
      "$taper" -e "$save"; ls -A | wc -l
      touch -d '2 minutes ago' .taper-* .taper-notes.tmp
      "$taper" -e "$save"; ls -A | sed "s/-$!-/-stopped-/"
      kill -9 $!]]
    local output = support.run({ "env", "LC_ALL=C", "sh", "-c", script, "sh", folder, support.command,
      stopping("SIGKILL"), stopping("SIGSTOP") })
    assert.equal("4\n.taper-stopped-0.tmp\n.taper-notes.tmp\nw.npy\n", output)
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
