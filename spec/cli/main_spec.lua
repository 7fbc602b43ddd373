local support = require "spec.support"

local taper = support.taper

describe("the taper command", function()
  it("runs a file with its arguments", function()
    local script = support.file("script.lua", "#!/usr/bin/env taper\nprint(arg[0]:match('[^/]*$'), #arg, ...)")
    assert.same({ "script.lua\t2\t-e\ttwo words\n", 0 }, { taper(script, "-e", "two words") })
  end)

  it("runs code with the prelude, and standard input", function()
    assert.same({ "3\n", 0 }, { taper("-e", "n = 3", "-e", "print(tp.ones({n}):numel())") })
    assert.same({ "a\n", 0 }, { support.run("echo 'print(...)' | " .. support.quote(support.command) .. " - a") })
  end)

  it("passes on a script's own status", function() assert.same({ "", 7 }, { taper("-e", "os.exit(7)") }) end)

  it("reports an error with the user's frames alone", function()
    local script = support.file("bad.lua", [[
local tp = require "taper"
local function add() local y = tp.ones({2}) + tp.ones({3}) end
add()]])
    local output, status = taper(script)
    assert.matches("^taper: [^\n]*bad.lua:2: add: [^\n]*\n  from [^\n]*bad.lua:3\n$", output)
    assert.equal(1, status)
  end)

  it("names what is wrong with a command line", function()
    for words, expected in pairs({
      [{ "trian" }] = { '"trian" is neither a command nor a file', 2 },
      [{ "--fast" }] = { "unknown option --fast", 2 },
      [{ "-e" }] = { "-e needs code", 2 },
      [{ "-e", "1 +" }] = { "(command line):1:", 1 },
      [{ "absent.lua" }] = { "cannot open absent.lua", 1 },
    }) do
      local output, status = taper(unpack(words))
      assert.matches(expected[1], output, 1, true)
      assert.equal(expected[2], status)
    end
  end)

  it("has --help and --version", function()
    assert.matches("^usage: taper.*commands:", (taper("--help")))
    assert.matches("^taper %d+%.%d+%.%d+\n$", (taper("--version")))
  end)
end)
