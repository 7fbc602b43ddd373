local json = require "taper.io.json"
local plain = require "taper.io"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local function path() return support.folder() .. "/packed.safetensors" end

describe("a packed tensor", function()
  testing.each_device(function(device)
    it("has two codes a byte, the first in the low bits, and shows its scales", function()
      local packed = tp.pack(tp.tensor({ { 1, -12, 0, 3 } }), "mxfp4")
      assert.same({ { 0xF1, 0x30 } }, packed:codes():totable())
      assert.same({ { 2 } }, packed:scales():totable())
      local integers = tp.pack(tp.tensor({ { 0, 15, 30 } }), "int4", { zero_point = true, block = "row" })
      assert.same({ { { 2 } }, { { -8 } } }, { integers:scales():totable(), integers:zero_points():totable() })
    end)

    it("takes new values in a compiled step", function()
      local packed, x = tp.pack(tp.zeros({ 2, 32 }), "mxfp4"), tp.randn({ 2, 32 })
      tp.compile(function(t) packed:copy_(t) end)(x)
      assert.identical(packed:dequantize(), tp.quantize(x, "mxfp4"))
    end)

    it("is saved and loaded beside plain tensors, in a format of the user's too", function()
      local own = tp.format({ values = { 0, 1, 3 }, symmetric = true, block = 8, scale_rule = "absmax", name = "own" })
      local x, file = tp.randn({ 20, 6 }), path()
      local saved = {
        a = tp.pack(x:bfloat16(), "nvfp4", { dim = 1 }),
        b = tp.pack(x, own, { scale_format = tp.format({ exponent = 5, mantissa = 3 }) }),
        c = tp.pack(x, "int8", { block = { 2, math.huge }, zero_point = true }),
      }
      tp.save(file, { a = saved.a, b = saved.b, c = saved.c, x = x }, { metadata = { note = "kept" } })
      local loaded, metadata = tp.load(file, { metadata = true, device = device })
      for name, packed in pairs(saved) do
        assert.identical(loaded[name]:dequantize(), packed:dequantize())
      end
      assert.identical(loaded.x, x)
      assert.same({ "kept" }, { metadata.note, metadata["taper.packed"] })
    end)
  end)

  it("is refused by name where its file is damaged", function()
    local function refuses(message, damage)
      local file = path()
      tp.save(file, { w = tp.pack(tp.ones({ 2, 32 }), "mxfp4") })
      local tensors, metadata = plain.load(file, { metadata = true })
      local notes = json.decode(metadata["taper.packed"])
      plain.save(file, tensors, { metadata = { ["taper.packed"] = damage(notes, tensors) or json.encode(notes) } })
      assert.error_matches(function() tp.load(file) end, "packed.safetensors: its packed tensors .*" .. message)
    end
    refuses("version 2", function(notes) notes.version = 2 end)
    refuses("scale of a packed mxfp4 is missing", function(_, tensors) tensors["w.scale"] = nil end)
    refuses("is uint8 %(2, 16%), not uint8 %(2, 32%)", function(notes) notes.tensors.w.shape = { 2, 64 } end)
    refuses("cannot have the size %-1", function(notes) notes.tensors.w.shape = { -1 } end)
    refuses("must be floating", function(notes) notes.tensors.w.dtype = "int64" end)
    refuses("unknown format", function(notes) notes.tensors.w.format = "mxfp3" end)
    refuses("unknown option", function(notes) notes.tensors.w.options = { colour = 1 } end)
    refuses("w: option parts", function(notes) notes.tensors.w.parts = 3 end)
    refuses("option tensors", function(notes) notes.tensors = "w" end)
    refuses("also a plain tensor", function(_, tensors) tensors.w = tp.ones({ 1 }) end)
    refuses("", function() return "{" end)
  end)

  it("says what cannot be packed or saved", function()
    local x = tp.ones({ 4 })
    assert.error_matches(function() tp.pack(x, tp.format({ block = 2, quantize = tp.round })) end, "has no codes")
    local ruled = tp.pack(x, "int4", { scale_rule = { measure = function(_, amax) return { scale = amax } end } })
    assert.error_matches(function() tp.save(path(), { w = ruled }) end, "has functions, which a file cannot hold")
    assert.error_matches(function() tp.save(path(), { w = tp.pack(x, "nf4"), ["w.codes"] = x }) end, "which is taken")
  end)
end)
