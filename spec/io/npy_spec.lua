local fs = require "taper.io.fs"
local samples = require "spec.io.samples"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local header, pack, refuses = samples.npy_header, samples.pack, samples.refuses

local function made(...) return support.file("x.npy", samples.npy(...)) end

describe("npy", function()
  testing.each_device(function()
    it("keeps every dtype and shape, with the data aligned to 64 bytes", function()
      local path = support.folder() .. "/x.npy"
      for _, dtype in ipairs(samples.DTYPES) do
        local matrix = samples.matrix(dtype)
        for _, x in ipairs({ matrix, matrix:t(), matrix[2], matrix[2][3], matrix:narrow(2, 1, 0) }) do
          tp.save(path, x)
          assert.identical(tp.load(path), x)
          assert.equal(0, (fs.stat(path).size - x:numel() * x:element_size()) % 64)
        end
      end
      tp.save(path, tp.hif8.wrap(samples.matrix("uint8"), "float16"))
      assert.identical(tp.load(path):codes(), samples.matrix("uint8"))
      assert.equal("float16", tp.load(path):dtype())
    end)

    it("reads Fortran order as column-major strides", function()
      local x = tp.load(made(header("|u1", "(2, 3)", "True"), "\1\2\3\4\5\6"))
      assert.same({ { 1, 3, 5 }, { 2, 4, 6 } }, x:totable())
      assert.same({ 1, 2 }, x:stride())
    end)

    it("reads big-endian elements of every width", function()
      for descr, ctype in pairs({ i2 = "int16_t", i4 = "int32_t", i8 = "int64_t", f4 = "float", f8 = "double" }) do
        local data = pack(ctype, { -300, 2 }):reverse()
        assert.same({ 2, -300 }, tp.load(made(header(">" .. descr, "(2,)"), data)):totable())
      end
      assert.same({ 65534 }, tp.load(made(header(">u2", "(1,)"), "\255\254")):totable())
    end)
  end)

  it("reads versions 1 to 3, and headers as other writers spell them", function()
    for version = 1, 3 do
      for _, text in ipairs({ header("<u1", "(2L,)"), '{"shape":(2,),"fortran_order":False,"descr":"u1"}' }) do
        assert.same({ 7, 8 }, tp.load(made(text, "\7\8", version)):totable())
      end
    end
    assert.equal(7, tp.load(support.file("no extension", samples.npy(header("|u1", "()"), "\7"))):item())
  end)

  it("asks what untyped elements are", function()
    local path = made(header("<V2", "(1,)"), "\128\63")
    refuses('the option dtype = "bfloat16"', tp.load, path)
    refuses("2-byte elements", tp.load, path, { dtype = "e4m3" })
    assert.identical(tp.load(path, { dtype = "bf16" }), tp.ones({ 1 }, { dtype = "bfloat16" }))
    refuses("it holds uint8, not float32", tp.load, made(header("|u1", "()"), "a"), { dtype = "float32" })
  end)

  it("names the file and the cause when it is damaged", function()
    for cause, path in pairs({
      ["takes 4000000 bytes, and 4 are left"] = made(header("<f4", "(1000, 1000)"), "abcd"),
      ["1 bytes follow the array"] = made(header("|u1", "(1,)"), "ab"),
      ["pickled"] = made(header("|O", "(1,)")),
      ["'<c8' is not supported"] = made(header("<c8", "(0,)")),
      ["records"] = made("{'descr': [('a', '<i4')], 'fortran_order': False, 'shape': (0,)}"),
      ["no valid 'shape'"] = made("{'descr': '<i4', 'fortran_order': False}"),
      ["neither True nor False"] = made(header("<i4", "(0,)", "None")),
      ["a size is not a whole number"] = made(header("<i4", "(1,,2)")),
      ["the limit of 2^48"] = made(header("<i4", "(99999999999, 99999999999)")),
      ["version 4.0"] = made(header("<i4", "(0,)"), "", 4),
      ["the limit is 10000"] = made((" "):rep(20000)),
      ["cut short"] = support.file("x.npy", "\147NUMPY\1"),
      ["zip archive"] = support.file("x.npy", "PK\3\4"),
      ["not an npy file"] = support.file("x.npy", "1,2,3\n"),
    }) do
      assert.truthy(refuses(cause, tp.load, path):find(path, 1, true))
    end
    refuses("holds one tensor", tp.save, support.folder() .. "/x.npy", {})
  end)
end)
