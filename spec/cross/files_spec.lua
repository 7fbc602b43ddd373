local fs = require "taper.io.fs"
local json = require "taper.io.json"
local samples = require "spec.io.samples"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local function python(...) return support.python(fs.read("spec/cross/files.py"), ...) end

local WIDENED = { int8 = "int32", int16 = "int32", uint16 = "int32", uint32 = "int64", uint64 = "int64" }

describe("Python's tools", function()
  it("write safetensors and npy that we read", function()
    local folder, checked = support.folder(), 0
    python("write", folder)
    local function check(name, x)
      assert.identical(x, samples.matrix(WIDENED[name] or name))
      checked = checked + 1
    end
    local tensors, metadata = tp.load(folder .. "/all.safetensors", { metadata = true })
    assert.same({ 2.5, { 0, 3 }, { note = "é" } }, { tensors.scalar:item(), tensors["é\n"]:shape(), metadata })
    for _, file in ipairs(fs.list(folder)) do
      local name = file:match("^(%w+)[.%d]*%.npy$")
      local dtype = (name == "bfloat16" or name == "e4m3") and name or nil
      if name then
        check(name, tp.load(folder .. "/" .. file, { dtype = dtype }))
        check(name, tensors[name])
      end
    end
    assert.equal(2 * (15 + 3 * 12), checked)
  end)

  it("read the safetensors and npy that we write", function()
    local folder, tensors = support.folder(), { hif8 = tp.hif8.wrap(samples.matrix("uint8"), "bfloat16") }
    for _, dtype in ipairs(samples.DTYPES) do
      tensors[dtype] = samples.matrix(dtype):t()
      tp.save(("%s/%s.npy"):format(folder, dtype), tensors[dtype])
    end
    tensors.tied = tensors.float32
    tp.save(folder .. "/all.safetensors", tensors, { metadata = { note = '"é"' } })
    assert.equal('"é"\n', python("read", folder))
  end)

  it("read our event files", function()
    local folder, started = support.folder(), os.time()
    local writer = require("taper.io.tensorboard").open(folder)
    writer:add_scalar("loss", 2.5, 0)
    writer:add_scalar("loss", -0.125, 2 ^ 40)
    writer:add_text("sample", ("é"):rep(100), 1)
    writer:add_histogram("w", tp.arange(0, 100), 1)
    writer:close()
    local found = json.decode(python("events", folder))
    assert.same({ { 0, 2.5 }, { 2 ^ 40, -0.125 } }, found.loss)
    assert.same({ ("é"):rep(100), "text", { 0, 99, 100, 4950, 100 } }, { found.text, found.plugin, found.histogram })
    assert.is_true(found.time >= started and found.time <= os.time() + 1)
  end)

  testing.each_device(function(device)
    it(
      "share memory with us through DLPack",
      function() assert.equal("shared\n", python("dlpack", package.searchpath("libtaper", package.cpath), device)) end
    )
  end)
end)
