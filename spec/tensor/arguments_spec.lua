-- What the checks on arguments let through. errors_spec.lua has what they refuse, call by call.
local arguments = require "taper.internal.arguments"
local handle = require "taper.tensor.handle"
local pointwise = require "taper.tensor.pointwise"
local tp = require "taper"
require "taper.testing"

describe("arguments", function()
  it("after the last parameter are refused by every tensor function and method", function()
    local x, checked = tp.ones({ 2, 2 }), 0
    for _, owner in ipairs({ require "taper.tensor", handle.Tensor, require "taper.compile" }) do
      for name, fn in pairs(owner) do
        local info, row = debug.getinfo(arguments.original(fn), "u"), pointwise.rows[name:gsub("_$", "")]
        local method = handle.Tensor[name] and (handle.Tensor[name:gsub("_$", "")] or handle.Tensor[name])
        if info.isvararg and method then info = debug.getinfo(arguments.original(method), "u") end
        if not info.isvararg then
          local args = {}
          for i = 1, row and row.arity or info.nparams do
            args[i] = x
          end
          args[#args + 1], checked = "surplus", checked + 1
          assert.error_matches(function() fn(unpack(args)) end, 'got "surplus" as well', nil, true)
        end
      end
    end
    assert.is_true(checked > 400)
  end)

  it("after the last parameter are refused for files and formats, but for the count of gsub", function()
    local path = require("spec.support").file("text", "old")
    assert.error_matches(function() tp.fs.write(path, "a", "b") end, 'got "b" as well')
    assert.error_matches(function() tp.fs.remove(path, "other") end, 'got "other" as well')
    assert.error_matches(function() tp.quantize(tp.ones({ 1 }), "e4m3", {}, true) end, "got true as well")
    tp.fs.write(path, tp.fs.read(path):gsub("o", "bo"))
    assert.equal("bold", tp.fs.read(path))
  end)

  it("may end with the positions that max, sort and topk also return", function()
    local x = tp.tensor({ { 1, 4 }, { 9, 0 } })
    assert.close(tp.sqrt(x:max(2)), { 2, 3 })
    assert.close(x[1]:dot(x[2]:sort()), 36)
    assert.close(tp.ones_like(x[1], nil, nil), { 1, 1 })
  end)

  it("may end with the message that assert also returns", function()
    assert.close(tp.sqrt(assert(tp.tensor({ 4 }), "there is no tensor")), { 2 })
    assert.close(tp.nn.ReLU()(assert(tp.tensor({ -4 }), "no batch")), { 0 })
  end)

  it("may be numbers at the ends of a dtype's range, or ones that round or truncate into it", function()
    assert.same({ -2 ^ 31, 2 ^ 31 - 1, 2 }, tp.tensor({ -2 ^ 31, 2 ^ 31 - 1, 2.9 }, { dtype = "int32" }):totable())
    assert.same({ 65504, -math.huge, 0 }, tp.tensor({ 65519, -math.huge, 1e-30 }, { dtype = "float16" }):totable())
    assert.is_true(tp.full({}, 2, { dtype = "bool" }):item())
  end)

  it("may be a mask's stand-in for -infinity, in a dtype that is too narrow for it", function()
    local scores, hidden = tp.zeros({ 2 }, { dtype = "float16" }), tp.tensor({ true, false })
    assert.same({ 0, 1 }, scores:masked_fill(hidden, -1e9):softmax(-1):totable())
    assert.same({ -math.huge, 0 }, scores:clone():masked_fill_(hidden, -1e30):totable())
    assert.same({ -math.huge, -math.huge }, tp.full_like(scores, -1e6):totable())
  end)

  it("may be numbers outside a dtype's range where the result is inside it", function()
    local bytes = tp.tensor({ 1, 200 }, { dtype = "uint8" })
    assert.same({ { 0, 199 }, { 255, 56 } }, { (bytes + -1):totable(), (256 - bytes):totable() })
    assert.same({ { 1, 200 }, { 1, 200 } }, { bytes:clamp(-1, 300):totable(), (bytes % 256):totable() })
    assert.close(tp.tensor({ 2 ^ -10 }, { dtype = "float16" }) * 2 ^ 20, { 1024 })
  end)

  it("keep their values when booleans and numbers mix, and their options after a nil", function()
    assert.same({ 1, 2.5 }, tp.tensor({ true, 2.5 }):totable())
    assert.equal("int32", tp.arange(3, nil, nil, { dtype = "int32" }):dtype())
  end)

  it("index a tensor with no dimensions by a mask, and an empty one by a whole range", function()
    local x = tp.tensor(3)
    assert.same({ 3 }, x[x:gt(0)]:totable())
    assert.same({ 0, 2 }, tp.ones({ 2 })[x:lt(0)]:shape())
    x[x:lt(0)] = 4
    assert.equal(3, x:item())
    x[x:gt(0)] = 5
    assert.equal(5, x:item())
    assert.same({ 0 }, tp.zeros({ 0 })[{ { 1, -1 } }]:shape())
  end)

  it("give each caller its own copy of an option that is a table", function()
    local defaults, given = { betas = { 0.9 } }, { betas = { 0.8 } }
    arguments.options("f", nil, defaults).betas[1] = 0
    arguments.options("f", given, defaults).betas[1] = 0
    assert.same({ 0.9, 0.8 }, { defaults.betas[1], given.betas[1] })
  end)
end)
