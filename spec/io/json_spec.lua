local json = require "taper.io.json"
local support = require "spec.support"

describe("json", function()
  it("keeps doubles exact, in their shortest form", function()
    for _, number in ipairs({ 0.1, 1 / 3, 5e-324, 1.7976931348623157e308, -2 ^ 53, 2 ^ 53 + 2, 2 ^ 63, 1e22 }) do
      local decoded = json.decode(json.encode(number))
      assert.is_number(decoded)
      assert.equal(number, decoded)
    end
    assert.equal("[0.1,3,-0.0,null,null]", json.encode({ 0.1, 3, 1 / -math.huge, 0 / 0, math.huge }))
  end)

  it("keeps a whole float a float when it is marked", function()
    assert.equal("[2,2.0,0.5]", json.encode({ 2, json.float(2), json.float(0.5) }))
    assert.same({ 0.1, 1 / 3 }, json.decode(json.encode({ 0.1, 1 / 3 })))
    assert.error_matches(function() json.encode(2ULL ^ 63) end, "exceeds int64")
  end)

  it("keeps 64-bit integers exact", function()
    local text = "[9007199254740993,-9223372036854775808,7]"
    assert.is_true(json.decode(text)[1] == 9007199254740993LL)
    assert.equal(text, json.encode(json.decode(text)))
    assert.same({ 1e30, 2 }, json.decode("[1000000000000000019884624838656, 2]"))
  end)

  it("tells empty arrays, empty objects and null apart", function()
    assert.equal('{"a":[],"b":{},"c":[null,false]}', json.encode(json.decode('{"c":[null,false],"b":{},"a":[]}')))
    assert.same({}, json.decode('{"absent":null}'))
  end)

  it("escapes strings, and writes only valid UTF-8", function()
    local text = 'quote" slash\\ line\n nul\0 é😀'
    assert.equal(text, json.decode(json.encode(text)))
    assert.equal("😀", json.decode('"\\ud83d\\ude00"'))
    assert.equal('"a\239\191\189b"', json.encode("a\255b"))
  end)

  it("saves indented files, and loads them with or without a byte order mark", function()
    local path = support.folder() .. "/a.json"
    json.save(path, { list = { 1, 2 } })
    assert.equal('{\n  "list": [\n    1,\n    2\n  ]\n}\n', require("taper.io.fs").read(path))
    assert.same({ list = { 1, 2 } }, json.load(path))
    assert.same({ 1 }, json.load(support.file("b.json", "\239\187\191[1]\r\n")))
  end)

  it("nests to 2,048 levels and no further", function()
    local function nested(levels) return ("["):rep(levels) .. ("]"):rep(levels) end
    assert.equal(nested(2048), json.encode(json.decode(nested(2048))))
    assert.error_matches(function() json.decode(nested(2049)) end, "maximum parsing depth")
  end)

  it("names the cause of a fault", function()
    local cycle = {}
    cycle[1] = cycle
    assert.error_matches(function() json.load(support.file("c.json", "{\n,}")) end, "c.json: invalid JSON on line 2")
    assert.error_matches(function() json.decode('{"a":1,"a":2}', { unique_keys = true }) end, "duplicate")
    assert.error_matches(function() json.decode(("["):rep(100000)) end, "depth")
    assert.error_matches(function() json.encode({ 1, a = 2 }) end, 'has the key "a"')
    assert.error_matches(function() json.encode(cycle) end, "contains itself")
    assert.error_matches(function() json.encode(print) end, "cannot write a function")
  end)
end)
