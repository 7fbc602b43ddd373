local fs = require "taper.io.fs"
local samples = require "spec.io.samples"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local entry, pack, refuses = samples.entry, samples.pack, samples.refuses

local function new_path() return support.folder() .. "/w.safetensors" end

local function round_trip(tensors, options)
  local path = new_path()
  tp.save(path, tensors, options)
  return tp.load(path, { metadata = true })
end

local function made(header, data)
  return support.file("w.safetensors", samples.safetensors("{" .. header .. "}", data))
end

describe("safetensors", function()
  testing.each_device(function()
    it("keeps every dtype, and scalars, empty tensors and views", function()
      local tensors = { scalar = tp.tensor(2.5), empty = tp.zeros({ 0, 3 }), wide = tp.ones({ 1, 2 }):expand({ 3, 2 }) }
      for _, dtype in ipairs(samples.DTYPES) do
        local x = samples.matrix(dtype)
        tensors[dtype], tensors[dtype .. " transposed"], tensors[dtype .. " row"] = x, x:t(), x[2]
      end
      local loaded = round_trip(tensors)
      for name, x in pairs(tensors) do
        assert.identical(loaded[name], x)
        assert.equal(x:device(), loaded[name]:device())
      end
    end)

    it("moves a tensor of several pieces, also from a strided view", function()
      local x = tp.arange(0, 1200 * 1000):view({ 1, 1200, 1000 })
      local loaded = round_trip({ plain = x, turned = x:transpose(2, 3) })
      assert.is_true(loaded.plain:tobytes() == x:tobytes())
      assert.is_true(loaded.turned:tobytes() == x:transpose(2, 3):tobytes())
    end)

    it("keeps HiF8 as one byte with its nominal dtype", function()
      local x, path = tp.hif8.wrap(tp.arange(0, 256):to("uint8"):view({ 16, 16 }), "bfloat16"):t(), new_path()
      tp.save(path, { x = x })
      local loaded, metadata = tp.load(path, { metadata = true })
      assert.same({ "hif8", "bfloat16" }, { loaded.x:stored_dtype(), loaded.x:dtype() })
      assert.identical(loaded.x:codes(), x:codes())
      assert.truthy(fs.read(path):find('"dtype":"U8"'))
      assert.is_nil(metadata.taper)
    end)

    it("writes a tied weight once, and a step updates it once after loading", function()
      local weight, path = tp.ones({ 100, 10 }), new_path()
      tp.save(path, { embed = weight, head = weight:detach(), other = weight:clone() })
      assert.is_true(fs.stat(path).size < 3 * 4000)
      local loaded = tp.load(path)
      assert.are_not.equal(loaded.embed:storage_id(), loaded.other:storage_id())
      local model = tp.nn.Module()
      model.embed, model.head = tp.nn.Parameter(loaded.embed), tp.nn.Parameter(loaded.head)
      local loss = model.embed:sum() + model.head:sum()
      loss:backward()
      tp.optim.SGD(model:parameters(), { lr = 0.25 }):step()
      assert.identical(model.head:detach(), tp.full({ 100, 10 }, 0.5))
    end)
  end)

  it("keeps metadata, and names with quotes, line ends and markup", function()
    local name = 'a"},\n<b>\\é'
    local loaded, metadata = round_trip({ [name] = tp.ones({ 1 }) }, { metadata = { [name] = name } })
    assert.equal(1, loaded[name]:item())
    assert.same({ format = "pt", [name] = name }, metadata)
    assert.same({}, (round_trip({})))
  end)

  it("takes no more memory to load than the tensors need", function()
    local path = new_path()
    tp.save(path, { x = tp.zeros({ 2 ^ 20 }) })
    tp.empty_cache()
    tp.reset_peak_memory()
    local before, heap = tp.memory().live, collectgarbage("count")
    tp.load(path)
    assert.equal(4 * 2 ^ 20, tp.memory().peak - before)
    assert.is_true(collectgarbage("count") - heap < 1024)
  end)

  it("widens the integers that have no dtype here, and makes bools 0 or 1", function()
    for _, case in ipairs({
      { "I8", "int8_t", { -128, 127 }, "int32" },
      { "I16", "int16_t", { -32768, 5 }, "int32" },
      { "U16", "uint16_t", { 65535, 1 }, "int32" },
      { "U32", "uint32_t", { 2 ^ 32 - 1, 1 }, "int64" },
      { "U64", "uint64_t", { 2 ^ 53, 1 }, "int64" },
    }) do
      local data = pack(case[2], case[3])
      local x = tp.load(made(entry("x", case[1], "[2]", 0, #data), data)).x
      assert.same({ case[4], case[3] }, { x:dtype(), x:totable() })
    end
    assert.equal("\0\1", tp.load(made(entry("x", "BOOL", "[2]", 0, 2), "\0\255")).x:tobytes())
  end)

  it("reads a header that is unpadded, unordered, spaced, or has null metadata and unknown fields", function()
    local b = '"b": { "shape": [1], "data_offsets": [0, 1], "dtype": "U8", "note": 1 }'
    local path =
      made(entry("a", "F32", "[]", 1, 5) .. ',\n "__metadata__": null, ' .. b, "\7" .. pack("float", { 1.5 }))
    local loaded, metadata = tp.load(path, { metadata = true })
    assert.same({ 1.5, 7, {} }, { loaded.a:item(), loaded.b:item(), metadata })
  end)

  it("names the file and the cause when it is damaged", function()
    local byte = entry("x", "U8", "[1]", 0, 1)
    local function raw(bytes) return support.file("w.safetensors", bytes) end
    local function noted(notes) return made(byte .. (',"__metadata__":{"taper":%q}'):format(notes), "a") end
    for cause, path in pairs({
      ["takes 4000000 bytes, but its range holds 4"] = made(entry("x", "F32", "[1000,1000]", 0, 4), "abcd"),
      ["the file is cut short: the header describes 4000000"] = made(entry("x", "F32", "[1000,1000]", 0, 4e6), "abcd"),
      ["bytes follow the last tensor"] = made(byte, "ab"),
      ["overlaps"] = made(byte .. "," .. entry("y", "U8", "[1]", 0, 1), "a"),
      ["leaves a gap"] = made(entry("x", "U8", "[1]", 1, 2), "ab"),
      ["duplicate object key"] = made(byte .. "," .. byte, "a"),
      ["the dtype C64 is not supported"] = made(entry("x", "C64", "[]", 0, 8), "12345678"),
      ["a size is not a whole number"] = made(entry("x", "U8", "[-1]", 0, 0)),
      ["the shape is not a list"] = made(entry("x", "U8", "{}", 0, 1), "a"),
      ["9 dimensions, and the limit is 8"] = made(entry("x", "U8", "[1,1,1,1,1,1,1,1,1]", 0, 1), "a"),
      ["the limit of 2^48"] = made(entry("x", "U8", "[0,4294967296,4294967296]", 0, 0)),
      ["exceeds int64"] = made(entry("x", "U64", "[1]", 0, 8), ("\255"):rep(8)),
      ["maximum parsing depth"] = made('"x":' .. ("["):rep(3000)),
      ["must map strings to strings"] = made('"__metadata__":{"a":1}'),
      ["has version 2"] = noted('{"version":2}'),
      ['"y" cannot be tied to "z"'] = noted('{"version":1,"tied":{"y":"z"}}'),
      ["not uint8 as int32"] = noted('{"version":1,"hif8":{"x":"int32"}}'),
      ["the limit is 100000000"] = raw(pack("uint64_t", { 2 ^ 40 }) .. "{}"),
      ["at least 1008 are needed"] = raw(pack("uint64_t", { 1000 }) .. "{}"),
      ["the file is empty"] = raw(""),
      ["Git LFS pointer"] = raw("version https://git-lfs.github.com/spec/v1\noid sha256:0"),
      ["zip archive"] = raw("PK\3\4 and more of it"),
      ["web page"] = raw("<!DOCTYPE html><html>"),
      ["not a safetensors file"] = raw("some other thing"),
      ["a folder"] = support.folder(),
      ["No such file"] = new_path(),
    }) do
      assert.truthy(refuses(cause, tp.load, path):find(path, 1, true))
    end
  end)

  it(
    "keeps a name from a file on one line of a message",
    function()
      assert.falsy(refuses("a\\010b\\027", tp.load, made(entry("a\\nb\\u001b", "X", "[]", 0, 0))):find("%c"))
    end
  )

  it("refuses what it cannot write, before it writes", function()
    local path, x = new_path(), tp.ones({ 1 })
    refuses("must end in .safetensors or .npy", tp.save, path .. ".pt", { x = x })
    refuses("a table of tensors by name", tp.save, path, x)
    refuses('"x" is 3, not a tensor', tp.save, path, { x = 3 })
    refuses("state_dict", tp.save, path, tp.nn.Linear(1, 1))
    refuses("cannot be a tensor's name", tp.save, path, { x })
    refuses("cannot be a tensor's name", tp.save, path, { ["\255"] = x })
    refuses("metadata maps", tp.save, path, { x = x }, { metadata = { step = 1 } })
    refuses("reserved", tp.save, path, { x = x }, { metadata = { taper = "" } })
    refuses("unknown option", tp.save, path, { x = x }, { meta = {} })
    refuses("No such file", tp.save, path .. "/deeper.safetensors", { x = x })
    assert.is_nil(fs.kind(path))
  end)
end)
