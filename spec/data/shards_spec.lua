local ffi = require "ffi"
local fs = require "taper.io.fs"
local support = require "spec.support"
local tp = require "taper"

local function pack(type, list) return ffi.string(ffi.new(type .. "[?]", #list, list), #list * ffi.sizeof(type)) end
local function header(...) return ffi.string(ffi.new("int32_t[256]", ...), 1024) end
local function tokens(path) return tp.data.open(path):tokens():totable() end

local SMALL = header(20240520, 1, 3) .. pack("uint16_t", { 1, 65535, 3 })
local WIDE = header(20240801, 7, 2) .. pack("uint32_t", { 128000, 5 })

describe("token shards", function()
  it("come with 16-bit or 32-bit tokens, or bare", function()
    assert.same({ 1, 65535, 3 }, tokens(support.file("a.bin", SMALL)))
    assert.same({ 128000, 5 }, tokens(support.file("any_name", WIDE)))
    assert.same({ 7, 50256 }, tokens(support.file("a.bin", pack("uint16_t", { 7, 50256 }))))
  end)

  it("join in a folder, where validation and test shards are set aside", function()
    local train, validation = tp.data.open(support.folder({
      ["web_train_1.bin"] = SMALL, ["web_train_2.bin"] = WIDE, ["val.bin"] = pack("uint16_t", { 9, 8 }),
      ["test.bin"] = SMALL, ["prepare.py"] = "print(1)",
    })):split()
    collectgarbage()
    assert.same({ 1, 65535, 3, 128000, 5 }, train:tokens():totable())
    assert.same({ 9, 8 }, validation:tokens():totable())
    local inputs, targets = tp.data.windows(train, { batch = 2, length = 2, shuffle = false }):next()
    assert.same({ { 1, 65535 }, { 3, 128000 } }, inputs:totable())
    assert.same({ { 65535, 3 }, { 128000, 5 } }, targets:totable())
  end)

  it("are saved in the narrowest format", function()
    local path = support.folder() .. "/out.bin"
    for _, bytes in ipairs({ SMALL, WIDE }) do
      tp.data.save_shard(path, tp.data.open(support.file("a.bin", bytes)))
      assert.equal(bytes, fs.read(path))
    end
  end)

  it("are refused with the cause when damaged", function()
    for bytes, cause in pairs({
      [SMALL:sub(1, -2)] = "promises 3 tokens of 2 bytes, but the file has 1029 bytes",
      [SMALL:sub(1, 8)] = "but the file has 8 bytes",
      [header(20240520, 1, -1)] = "promises 4294967295 tokens",
      [header(20240520, 2, 0)] = "version 2",
      ["\1\2\3"] = "3 bytes are not bare uint16",
      ["\31\139\8\0"] = "gunzip it",
      [""] = "no token",
    }) do
      assert.error_matches(function() tokens(support.file("bad.bin", bytes)) end, "bad.bin: .*" .. cause)
    end
  end)
end)

describe("IDX files", function()
  local IMAGES, LABELS = "\0\0\8\3\0\0\0\2\0\0\0\1\0\0\0\2\0\255\51\102", "\0\0\8\1\0\0\0\2\9\0"

  it("give images from 0 to 1, and labels", function()
    local _, test = tp.data.fashion_mnist(support.folder({
      ["train-images-idx3-ubyte"] = IMAGES, ["train-labels-idx1-ubyte"] = LABELS,
      ["t10k-images-idx3-ubyte"] = IMAGES, ["t10k-labels-idx1-ubyte"] = LABELS,
    }))
    assert.same(tp.tensor({ { { 0, 1 } }, { { 0.2, 0.4 } } }):totable(), test[1]:totable())
    assert.same({ 9, 0 }, test[2]:totable())
  end)

  it("are refused with the cause when damaged or absent", function()
    assert.error_matches(function() tp.data.idx(support.file("a", IMAGES .. "x")) end, "needs 4 bytes, but .* has 5")
    assert.error_matches(function() tp.data.idx(support.file("a", IMAGES:sub(1, 9))) end, "ends within its header")
    assert.error_matches(function() tp.data.idx(support.file("a", "text")) end, "not an IDX file")
    local deep, vast = "\0\0\8\9" .. ("\0\0\0\1"):rep(9) .. "x", "\0\0\8\3\0\0\0\0" .. ("\255"):rep(8)
    assert.error_matches(function() tp.data.idx(support.file("a", deep)) end, "a: it has 9 dimensions, .* limit is 8")
    assert.error_matches(function() tp.data.idx(support.file("a", vast)) end, "a: .* limit of 2^48 elements")
    assert.error_matches(function() tp.data.fashion_mnist(support.folder()) end, "install Debian's dataset")
  end)
end)
