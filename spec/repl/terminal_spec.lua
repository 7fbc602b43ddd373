local Terminal = require "spec.repl.terminal"

describe("the REPL on a terminal", function()
  local terminal
  local function start(words, history)
    terminal = Terminal.start(words, history)
    terminal:expect("taper> ")
  end
  after_each(function() terminal:close() end)

  it("edits the line, and leaves on Ctrl-D", function()
    start()
    assert.equal("42", terminal:ask("2 * 1\27[D2"))
    assert.equal("7", terminal:ask("+ 4x\127\1" .. "3 "))
    assert.equal("2", terminal:ask('#"é"'))
    terminal:type("\4")
    assert.equal(0, terminal:wait())
  end)

  it("keeps the history for the next session", function()
    local history = os.tmpname()
    finally(function() os.remove(history) end)
    start("", history)
    assert.equal("42", terminal:ask("6 * 7"))
    terminal:close()
    start("", history)
    assert.equal("42", terminal:ask("\27[A"))
  end)

  it("completes names, lists choices, and keeps the rest of the line", function()
    start()
    terminal:ask("local weights = tp.zer\t({2, 3})")
    assert.equal("6", terminal:ask("weig\t:nume\t()"))
    assert.equal("7", terminal:ask("() + 1\1weig\t:nume\t"))
    terminal:type("weights:sig\t")
    terminal:expect("sigmoid_")
    terminal:expect("taper> weights:sig")
    assert.equal("6", terminal:ask("moid():numel()"))
  end)

  it("asks for more lines, and drops them on Ctrl-C", function()
    start()
    terminal:type("local function twice(x)\r")
    terminal:expect("... ")
    terminal:ask("\treturn 2 * x end")
    terminal:type("if twice then\r")
    terminal:expect("... ")
    terminal:type("\3")
    terminal:expect("taper> ")
    assert.equal("8", terminal:ask("twice(4)"))
  end)

  for name, loop in pairs({
    ["a plain loop"] = "while true do end",
    ["a loop of ops"] = "while true do x:add_(0) end",
    ["a loop inside the library's modes"] = "tp.no_grad(tp.scope, tp.fuse, function() while true do x:dim() end end)",
    ["a trace"] = "tp.compile(function() tp.no_grad(function() local y = x + 1 while y do end end) end)()",
  }) do
    it("stops " .. name .. " on Ctrl-C with the state intact", function()
      start()
      terminal:ask("local x = tp.ones({3})")
      terminal:type(loop:gsub("while", "print('run' .. 'ning') while") .. "\r")
      terminal:expect("running\n")
      terminal:type("\3")
      assert.matches("interrupted", terminal:expect("taper> "))
      assert.equal("true\t6", terminal:ask("tp.is_grad_enabled(), (x * 2):sum():item()"))
      assert.equal("3", terminal:ask("tp.compile(function() return x:sum() end)():item()"))
    end)
  end

  it("follows a script with -i", function()
    start("-i -e 'answer = 42'")
    assert.equal("42", terminal:ask("answer"))
  end)

  it("stops a script on Ctrl-C, whether or not it runs ops", function()
    terminal = Terminal.start([[-e 'local x = tp.ones({3}) print("running") while true do x:add_(1) end']])
    terminal:expect("running\n")
    terminal:type("\3")
    terminal:expect("interrupted")
    assert.equal(130, terminal:wait())
    terminal:close()
    terminal = Terminal.start([[-e 'print("running") while true do end']])
    terminal:expect("running\n")
    terminal:type("\3")
    assert.equal(130, terminal:wait())
  end)
end)
