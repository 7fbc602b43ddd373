local support = require "spec.support"

local function repl(input)
  local path = support.file("input", input)
  return support.run(("cat %s | %s"):format(support.quote(path), support.quote(support.command)))
end

describe("the REPL on piped input", function()
  it("prints expressions without prompts", function()
    assert.same({ "3\ntext\n1\tnil\n", 0 }, { repl('1 + 2\n"text"\n\n-- nothing\n1, nil\nx = 5') })
  end)

  it("prints tables and every digit of a number", function()
    assert.equal('{1, "a\\n", {k = {}}, [true] = 2, ["no name"] = 0.1}\n',
      (repl('{1, "a\\n", {k = {}}, [true] = 2, ["no name"] = 0.1}')))
    assert.equal("{<cycle>}\n0.30000000000000004\n", (repl("t = {} t[1] = t\nt\n0.1 + 0.2")))
  end)

  it("joins the lines of an unfinished input", function()
    assert.equal("3\n1\n2\na\nb\n", (repl("1 +\n2\nfor i = 1, 2 do\nprint(i)\nend\n[[a\nb]]")))
  end)

  it("keeps the last result in _", function() assert.equal("6\n7\n", (repl("2 * 3\n_ + 1"))) end)

  it("keeps top-level locals, shared with closures and out of the globals", function()
    local input = "local n, unset = 1\nlocal function bump() n = n + 1 end\nbump()\nn, unset, _G.n, _G.bump"
    assert.equal("2\tnil\tnil\tnil\n", (repl(input)))
    assert.equal("2\t1\n", (repl("x = 1\nlocal x = x + 1\nx, _G.x")))
    assert.equal("nil\t3\tnil\n", (repl("local a, c = 1, 1\nlocal a local b = 3; local c; \na, b, c")))
  end)

  it("leaves inner locals, strings and comments alone", function()
    local input = [==[
do local a = 1 end if true then local b = 2 end repeat local c = 3 until c local d = 4
local s = "local \" end" .. 'local' .. [=[ local ]] do ]=] --[[ do ]] local e = 5 -- do
a, b, c, d, e, s]==]
    assert.equal('nil\tnil\tnil\t4\t5\tlocal " endlocal local ]] do \n', (repl(input)))
  end)

  it("goes on after an error with its state intact, and then exits with 1", function()
    local output, status = repl [[
local x = tp.ones({2})
tp.no_grad(tp.compile(function() return tp.scope(function() return x + tp.ones({3}) end) end))
x = = 1
"unfinished
error({})
tp.is_grad_enabled(), (x + x):sum():item()
if x then]]
    assert.matches("^stdin:1: add: [^\n]*\nstdin:1: unexpected symbol near '='\n", output)
    assert.matches("unfinished string.*table: .*\ntrue\t4\nstdin:2: 'end' expected", output)
    assert.equal(1, status)
  end)
end)
