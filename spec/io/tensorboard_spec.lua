local core = require "taper.internal.core"
local ffi = require "ffi"
local fs = require "taper.io.fs"
local samples = require "spec.io.samples"
local support = require "spec.support"
local tensorboard = require "taper.io.tensorboard"
local tp = require "taper"

local pack = samples.pack

---The events without their times, after checking each record's two checksums.
local function events(path)
  local bytes, at, list = fs.read(path), 1, {}
  local function take(count)
    local data, stored = bytes:sub(at, at + count - 1), bytes:sub(at + count, at + count + 3)
    local crc = core.C.tp_crc32c(data, count)
    assert.equal(pack("uint32_t", { (math.floor(crc / 2 ^ 15) + crc % 2 ^ 15 * 2 ^ 17 + 0xA282EAD8) % 2 ^ 32 }), stored)
    at = at + count + 4
    return data
  end
  while at <= #bytes do
    local length = take(8)
    list[#list + 1] = take(tonumber(ffi.cast("const uint64_t *", length)[0])):sub(10)
  end
  return list
end

describe("TensorBoard event files", function()
  it("use CRC-32C", function() assert.equal(0xE3069283, core.C.tp_crc32c("123456789", 9)) end)

  it("hold a version, then scalars, texts and histograms", function()
    local writer = tensorboard.open(support.folder() .. "/runs/1")
    writer:add_scalar("loss", tp.tensor(1.5), 300)
    writer:add_text("sample", "hello", 1)
    writer:add_histogram("w", tp.tensor({ 1, 1, 0 / 0, 65 }), 1)
    writer:flush()
    local list = events(writer.path)
    assert.truthy(writer.path:find("tfevents"))
    assert.equal("\26\13brain.Event:2", list[1])
    assert.equal("\16\172\2\42\13\10\11\10\4loss\21" .. pack("float", { 1.5 }), list[2])
    assert.truthy(list[3]:find("\66\5hello", 1, true))
    assert.equal(pack("double", { 2 }) .. ("\0"):rep(62 * 8) .. pack("double", { 1 }), list[4]:sub(-64 * 8))
    writer:close()
  end)

  it("keep a tag of any bytes inside its field, as UTF-8", function()
    local writer, tag = tensorboard.open(support.folder()), 'a"\n\0<b>\21'
    writer:add_scalar(tag .. "\255", 1, 0)
    writer:close()
    local field = "\10\11" .. tag .. "\239\191\189"
    assert.equal("\16\0\42\20\10\18" .. field .. "\21" .. pack("float", { 1 }), events(writer.path)[2])
  end)

  it("get a new name for each writer, and refuse bad calls", function()
    local folder = support.folder()
    local writer, other = tensorboard.open(folder), tensorboard.open(folder)
    assert.equal(2, #fs.list(folder))
    other:close()
    samples.refuses("the step must be a whole number", writer.add_scalar, writer, "x", 1)
    samples.refuses("expected a number", writer.add_scalar, writer, "x", "1", 1)
    samples.refuses("no finite values", writer.add_histogram, writer, "x", tp.zeros({ 0 }), 1)
    writer:close()
    samples.refuses("closed", writer.add_scalar, writer, "x", 1, 1)
  end)
end)
