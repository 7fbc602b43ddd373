local fs = require "taper.io.fs"
local json = require "taper.io.json"
local samples = require "spec.io.samples"
local support = require "spec.support"
local tp = require "taper"

local refuses = samples.refuses

describe("sharded safetensors", function()
  local folder, path, index

  local function save(value, limit)
    local tied = tp.full({ 10 }, value)
    local tensors = { a = tied, b = tp.full({ 10 }, value), c = tp.full({ 30 }, value), z = tied }
    tp.save(path, tensors, { max_shard_size = limit, metadata = { note = "kept" } })
  end

  before_each(function()
    folder = support.folder()
    path, index = folder .. "/m.safetensors", folder .. "/m.safetensors.index.json"
    save(1, 80)
  end)

  it("are laid out as Hugging Face does, and load by the name or by the index", function()
    local first, second = "m-00001-of-00002.safetensors", "m-00002-of-00002.safetensors"
    assert.same({ first, second, "m.safetensors.index.json" }, fs.list(folder))
    local map = { a = first, b = first, c = second }
    assert.same({ metadata = { total_size = 200 }, weight_map = map }, json.load(index))
    for _, name in ipairs({ path, index }) do
      local loaded, metadata = tp.load(name, { metadata = true })
      assert.same({ 30, "kept" }, { loaded.c:sum():item(), metadata.note })
      assert.equal(loaded.a, loaded.z)
    end
  end)

  it("replace an earlier save and leave nothing of it", function()
    for value, case in ipairs({ { 80, 3 }, { 40, 4 }, { 1000, 1 }, { 80, 3 } }) do
      save(value + 1, case[1])
      assert.equal(value + 1, tp.load(path).c[1]:item())
      assert.equal(case[2], #fs.list(folder))
    end
  end)

  it("leave the earlier save whole when a later shard fails", function()
    fs.mkdir(folder .. "/m-00002-of-00002-b.safetensors")
    refuses("m-00002-of-00002-b.safetensors", save, 2, 80)
    assert.equal(1, tp.load(path).a[1]:item())
    assert.equal(4, #fs.list(folder))
  end)

  it("refuse an index that is wrong or that leads out of its folder", function()
    local good = json.load(index)
    local function load_with(name, shard)
      json.save(index, { weight_map = { a = good.weight_map.a, [name] = shard } })
      tp.load(path)
    end
    refuses("in the same folder", load_with, "c", "../m.safetensors")
    refuses("gone.safetensors: cannot open", load_with, "c", "gone.safetensors")
    refuses('"c" is missing from', load_with, "c", good.weight_map.a)
    fs.write(folder .. "/twin.safetensors", fs.read(folder .. "/" .. good.weight_map.a))
    refuses('"a" is in both', load_with, "c", "twin.safetensors")
    json.save(index, {})
    refuses("no weight_map", tp.load, path)
  end)
end)
