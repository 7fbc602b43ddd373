local Session = require "taper.repl.session"
local annotations = require "taper.repl.annotations"
local help = require "taper.repl.help"
local names = require "taper.repl.names"
local support = require "spec.support"
local tp = require "taper"

describe("annotations", function()
  it("split a type from its description", function()
    local block = annotations.parse([[
-- The header.
---Adds.
---Twice.
---@param fn? fun(a: integer, b: string): boolean what to call
---@param mode "a b" | "c"
---@return {x: number}, string the parts
local function f(fn, mode) end]]).above[7]
    assert.equal("Adds.\nTwice.", block.text)
    assert.same({ name = "fn?", type = "fun(a: integer, b: string): boolean", text = "what to call" }, block.params[1])
    assert.equal('"a b" | "c"', block.params[2].type)
    assert.same({ name = "", type = "{x: number}, string", text = "the parts" }, block.returns[1])
  end)
end)

describe("?name", function()
  local session = Session.new()
  local function ask(topic) return help.text(session.environment, topic) end
  session.declared.x = { value = tp.ones({ 2 }) }

  it("shows a function's signature, text and options", function()
    assert.matches("^tp.compile%(fn, options%?%)\n  Records everything", ask("tp.compile"))
    assert.matches("requires_grad%?: boolean", ask("tp.zeros"))
  end)

  it("shows methods, and ops from the op table", function()
    assert.matches("^x:sum%(dim%?, options%?%)", ask("x:sum"))
    assert.matches("^tp.lerp%(a, b, c%).*a %+ c %* %(b %- a%)", ask("lerp"))
    assert.matches("^Tensor:add_%(b%).*into a", ask("add_"))
  end)

  it("shows classes, other forms of a method, and types", function()
    assert.matches("^nn.Linear%(in_features, out_features, options%?%)\n  `x` times", ask("nn.Linear"))
    assert.matches("^optim.AdamW%(parameters, options%?%)\n  Adam with", ask("AdamW"))
    assert.matches("^tp.cumsum%(x, dim%)\n  Running sums", ask("tp.cumsum"))
    assert.matches("^x:clamp_%(low%?, high%?%)\n  Like clamp", ask("x:clamp_"))
    assert.matches("option cold%?: boolean", ask("tp.bench"))
    assert.matches("median: number", ask("taper.Timing"))
  end)

  it("has a chapter for every module that tp offers", function()
    local listed = " " .. table.concat(names.MODULES, " ") .. " "
    local modules = require("taper.io.fs").read("lua/taper/init.lua"):match("local MODULES = (%b{})")
    for name in modules:gmatch("([%w_]+) = ") do
      assert.matches(" " .. name .. " ", listed)
    end
  end)

  it("is also written out as the reference manual", function()
    local path = support.folder() .. "/reference.md"
    assert.equal(0, select(2, support.taper("tools/reference.lua", path)))
    local manual = require("taper.io.fs").read(path)
    for _, wanted in ipairs({ "### `tp.compile(fn, options?)`", "| `lerp(a, b, c)` |", "### `amp.GradScaler(",
      "### `Module:parameters()`", "### `Explanation:ptx(step?)`", "- `cold?` `boolean`: " }) do
      assert.matches(wanted, manual, 1, true)
    end
    assert(manual == require("taper.io.fs").read("docs/reference.md"), "docs/reference.md is stale; run make reference")
  end)

  it("lists a module", function() assert.matches("^tp\n  Taper: .*explain", ask("tp")) end)

  it("reads the user's own annotations", function()
    local path = support.file("mine.lua", "---Doubles.\nreturn function(n) return 2 * n end")
    session.declared.mine = { value = dofile(path) }
    assert.equal("mine(n)\n  Doubles.", ask("mine"))
  end)

  it("offers similar names, and runs nothing", function()
    assert.matches('^No help on "sigmo".*tp.sigmoid', ask("sigmo"))
    assert.matches("^No help", ask("error('run') .. 1"))
  end)
end)

describe("completion", function()
  local session = Session.new()
  local Base = { inherited = true }
  session.declared.model = { value = { blocks = { setmetatable({ inner = 1 }, { __index = Base }) } } }
  local function complete(line) return (names.complete(session, line)) end

  it("knows locals, globals, keywords and modules that have not loaded", function()
    assert.same({ "model", "module" }, complete("f(mod"))
    assert.same({ "function" }, complete("func"))
    assert.same({ "GradScaler" }, complete("amp.Grad"))
    assert.same({ "explain" }, complete("?tp.expl"))
  end)

  it("follows indices and inheritance", function()
    assert.same({ "inherited", "inner" }, complete("'a'..model.blocks[1].in"))
    assert.same({}, complete("nothing.here."))
  end)

  it("takes a call's result for a tensor", function() assert.same({ "numel" }, complete("error():nume")) end)
end)
