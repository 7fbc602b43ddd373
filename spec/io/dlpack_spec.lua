local dlpack = require "taper.io.dlpack"
local ffi = require "ffi"
local samples = require "spec.io.samples"
local testing = require "taper.testing"
local tp = require "taper"

local refuses = samples.refuses

local Managed = ffi.typeof [[struct {
  uint32_t major, minor; void *context; void (*deleter)(void *); uint64_t flags;
  void *data; int32_t device_type, device_index, rank; uint8_t code, bits; uint16_t lanes;
  int64_t *shape, *strides; uint64_t byte_offset;
}]]
local Pointer = ffi.typeof("$ *", Managed)

describe("DLPack", function()
  testing.each_device(function(device)
    it("lends a view, which outlives its tensor until the deleter runs", function()
      assert.leaks_nothing(function()
        local lent = tp.scope(function() return ffi.cast(Pointer, dlpack.to_dlpack(samples.matrix("e4m3"):t())) end)
        assert.same({ 1, 2, 10, 8, 1 }, { lent.major, lent.rank, lent.code, lent.bits, lent.lanes })
        assert.equal(device == "cpu" and 1 or 2, lent.device_type)
        assert.same({ 3, 3 }, { tonumber(lent.shape[0]), tonumber(lent.strides[1]) })
        local foreign = Managed(lent[0])
        foreign.deleter = nil
        tp.scope(function() assert.identical(tp.from_dlpack(foreign), samples.matrix("e4m3"):t()) end)
        foreign.deleter = lent.deleter
        foreign.deleter(lent)
      end)
    end)

    it("gets its own storage back, in every dtype and both forms", function()
      for i, dtype in ipairs(samples.DTYPES) do
        local x, options = samples.matrix(dtype)[2], { legacy = i % 2 == 0 }
        local back = tp.from_dlpack(dlpack.to_dlpack(x, options), options)
        assert.identical(back, x)
        assert.equal(x:storage_id(), back:storage_id())
      end
    end)
  end)

  describe("from another library", function()
    local values, shape = ffi.new("float[5]", 9, 1, 2, 3, 4), ffi.new("int64_t[2]", 2, 2)

    local function offer(changes)
      local managed = Managed({ major = 1, data = values, device_type = 1, rank = 2, code = 2, bits = 32, lanes = 1 })
      managed.shape, managed.byte_offset = shape, 4
      for key, value in pairs(changes) do
        managed[key] = value
      end
      return managed
    end

    it("shares the memory, and calls the deleter when the last view goes", function()
      local deleted = 0
      local deleter = ffi.cast("void (*)(void *)", function() deleted = deleted + 1 end)
      local managed = offer({ deleter = deleter })
      jit.flush() -- compiled code must not reach a callback
      jit.off()
      finally(function()
        jit.on()
        deleter:free()
      end)
      tp.scope(function()
        local row = tp.scope(function() return tp.from_dlpack(managed)[2] end)
        row:mul_(10)
        assert.same({ 1, 30, 0 }, { values[1], values[3], deleted })
      end)
      assert.same({ 1, 1 }, { deleted, managed.major })
    end)

    it("refuses what a tensor cannot be", function()
      local backwards = ffi.new("int64_t[2]", 2, -1)
      refuses("negative", tp.from_dlpack, offer({ strides = backwards }))
      refuses("strides reach past", tp.from_dlpack, offer({ strides = ffi.new("int64_t[2]", 2 ^ 62, 1) }))
      refuses("offset reaches past", tp.from_dlpack, offer({ byte_offset = 2 ^ 63 }))
      refuses("address is null", tp.from_dlpack, offer({ data = ffi.cast("void *", 0) }))
      refuses("shape is null", tp.from_dlpack, offer({ shape = ffi.cast("int64_t *", 0) }))
      refuses("version 2", tp.from_dlpack, offer({ major = 2 }))
      refuses("read-only", tp.from_dlpack, offer({ flags = 1 }))
      refuses("code 5, 32 bits", tp.from_dlpack, offer({ code = 5 }))
      refuses("4 lanes", tp.from_dlpack, offer({ lanes = 4 }))
      refuses("type 8", tp.from_dlpack, offer({ device_type = 8 }))
      refuses("at most 8 dimensions", tp.from_dlpack, offer({ rank = 9 }))
      refuses("multiple of 4", tp.from_dlpack, offer({ byte_offset = 1 }))
      refuses("expected a pointer", tp.from_dlpack, tp.ones({ 1 }))
      refuses("no HiF8", dlpack.to_dlpack, tp.hif8.wrap(samples.matrix("uint8"), "float32"))
      assert.equal(-1, tonumber(backwards[1]))
    end)
  end)
end)
