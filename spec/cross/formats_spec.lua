-- The casts against other programs. TAPER_HIF8_REFERENCE names a folder with a reference model, oracle.py, and with
-- vectors/*.bin, whose byte i is the code that another program gives for the 16-bit pattern i.
local fs = require "taper.io.fs"
local reference = require "spec.precision.reference"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local folder = os.getenv("TAPER_HIF8_REFERENCE")
local DTYPES = { fp16 = "float16", bf16 = "bfloat16", fp32 = "float32" }

local ORACLE = [[
import struct, sys
folder, path, source, mode = sys.argv[1:]
sys.dont_write_bytecode = True
sys.path.insert(0, folder)
import oracle
words = [word for (word,) in struct.iter_unpack("<I" if source == "fp32" else "<H", open(path, "rb").read())]
bits = words if source == "fp32" else [oracle.widen(word, source) for word in words]
for saturate in (False, True):
    sys.stdout.buffer.write(bytes(oracle.encode(word, mode, source, saturate) for word in bits))
sys.stdout.buffer.write(struct.pack("<256f", *map(oracle.decode, range(256))))
]]

local ML_DTYPES = [[
import sys, ml_dtypes, numpy
x = numpy.fromfile(sys.argv[1], numpy.float32)
with numpy.errstate(all="ignore"):
    sys.stdout.buffer.write(x.astype(getattr(ml_dtypes, sys.argv[2])).astype(numpy.float32).tobytes())
]]

local function eager_and_compiled(fn, x, expected)
  assert.identical(fn(x), expected)
  assert.identical(tp.compile(fn)(x), expected)
end

testing.each_device(function()
  after_each(reference.overflowed)

  for name, format in pairs({
    float8_e4m3fn = "e4m3",
    float8_e5m2 = "e5m2",
    float8_e3m4 = { exponent = 3, mantissa = 4 },
    float6_e3m2fn = { exponent = 3, mantissa = 2, specials = "none" },
    float4_e2m1fn = { exponent = 2, mantissa = 1, specials = "none" },
  }) do
    it("rounds as ml_dtypes." .. name, function()
      local x = tp.cat({ reference.inputs("float32"), reference.inputs("float16"):float() })
      if type(format) == "table" then x = x:nan_to_num() end -- some of these have no NaN to give
      local expected = tp.frombytes(support.python(ML_DTYPES, support.file("x", x:tobytes()), name), "float32")
      eager_and_compiled(function(v) return tp.quantize(v, tp.format(format)) end, x, expected)
      if type(format) == "string" then eager_and_compiled(function(v) return v:to(format):float() end, x, expected) end
    end)
  end

  if not folder then
    pending("HiF8 against a reference model and vectors: TAPER_HIF8_REFERENCE is not set")
    return
  end

  for source, dtype in pairs(DTYPES) do
    for mode, rounding in pairs({ TA = "away", HR = "hybrid" }) do
      it(("HiF8 equals the reference model for %s inputs in %s mode"):format(dtype, rounding), function()
        local x = reference.inputs(dtype)
        local bytes = support.python(ORACLE, folder, support.file("x", x:tobytes()), source, mode)
        local values = tp.frombytes(bytes:sub(-1024), "float32")
        assert.identical(tp.hif8.wrap(tp.arange(0, 256, { dtype = "uint8" })):float(), values)
        for i, saturate in ipairs({ false, true }) do
          local codes = tp.frombytes(bytes:sub((i - 1) * #x + 1, i * #x), "uint8")
          local options = { rounding = rounding, saturate = saturate, nan_to_zero = saturate }
          eager_and_compiled(function(v) return tp.hif8.cast(v, options):codes() end, x, codes)
          eager_and_compiled(function(v) return tp.quantize(v, "hif8", options):float() end, x, values[codes:long()])
        end
      end)
    end
  end

  for _, name in ipairs(fs.list(folder .. "/vectors")) do
    it("HiF8 equals " .. name, function()
      local options = { saturate = name:find("_sat") ~= nil }
      local x, codes = reference.inputs(DTYPES[name:match("_(%a+16)_")]), fs.read(folder .. "/vectors/" .. name)
      eager_and_compiled(function(v) return tp.hif8.cast(v, options):codes() end, x, tp.frombytes(codes, "uint8"))
    end)
  end
end)
