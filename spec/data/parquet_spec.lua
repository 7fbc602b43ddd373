local core = require "taper.internal.core"
local fs = require "taper.io.fs"
local parquet = require "taper.data.parquet"
local support = require "spec.support"
local tp = require "taper"

local found, advice = parquet.library()
if not found then return pending("Parquet is not tested without DuckDB's library: " .. advice) end

local ROWS = {} -- those of tables/write.py, without the nulls
for i = 0, 299 do
  local row = i == 100 and ("long "):rep(30000) or ("Café %d "):format(i % 40) .. ("日本"):rep(i % 5)
  if i % 50 ~= 7 then ROWS[#ROWS + 1] = row end
end

local function path_of(name) return "spec/data/tables/" .. name .. ".parquet" end
local TABLE = fs.read(path_of("snappy"))

describe("Parquet", function()
  local warnings
  before_each(function()
    warnings = {}
    stub(core, "warn", function(format, ...) warnings[#warnings + 1] = format:format(...) end)
  end)
  after_each(function() core.warn:revert() end)

  for _, name in ipairs({ "snappy", "zstd_large", "gzip_categories", "binary", "hub" }) do
    it("gives the rows that pyarrow wrote, as " .. name, function()
      assert.same(ROWS, tp.data.documents(path_of(name)))
      assert.matches("left out 6 records .* such as number 8", warnings[1])
    end)
  end

  it("names the file and its columns for a wrong one, and takes a column's name as text", function()
    for _, field in ipairs({ "body", "id", "meta", "TEXT", "#3", 'text" FROM x; --' }) do
      local _, why = pcall(tp.data.documents, path_of("snappy"), { field = field })
      assert.matches(('snappy.parquet: it has no column of strings named "%s"'):format(field), why, 1, true)
      assert.matches("its columns are id %(bigint%), meta %(struct.*%), text %(string%)", why)
    end
  end)

  it("takes no encoding", function()
    assert.error_matches(function() tp.data.open(path_of("hub"), { encoding = "latin1" }) end, "takes no encoding")
  end)

  it("takes a file's name as text, whatever it is", function()
    for _, name in ipairs({ "it's.parquet", "*.parquet", "[a].parquet", "text=1/a\\b.parquet", "\255", "bare" }) do
      local folder = support.folder({ [name] = TABLE, ["a.parquet"] = "not this one" })
      assert.equal(#ROWS, #tp.data.documents(folder .. "/" .. name))
    end
  end)

  it("names a damaged file, and its columns if they can be read", function()
    local function fault(bytes) return select(2, pcall(tp.data.documents, support.file("a.parquet", bytes))) end
    assert.matches("a.parquet: it is damaged, or not Parquet", fault(TABLE:sub(1, -100)))
    local overwritten = TABLE:sub(1, 2000) .. ("\255"):rep(2000) .. TABLE:sub(4001)
    assert.matches("a.parquet: it is damaged.*its columns are id", fault(overwritten))
    assert.matches("a.parquet: the file is empty", fault(""))
    assert.matches("a.parquet: it is a Git LFS pointer", fault("version https://git-lfs.github.com/spec/v1\n"))
  end)

  it("is read, tokenized and trained on from a folder as the hub lays it out", function()
    local folder = support.folder({
      ["README.md"] = "---\nconfigs:\n- config_name: default\n---\n# Card\n", [".gitattributes"] = "*.parquet",
      ["data/train-00000-of-00002.parquet"] = TABLE, ["data/train-00001-of-00002.parquet"] = TABLE,
      ["data/validation-00000-of-00001.parquet"] = TABLE, ["data/test-00000-of-00001.parquet"] = TABLE,
    })
    local size, train, validation = #table.concat(ROWS, "\n") + 1, tp.data.open(folder):split()
    assert.same({ 2 * size, size }, { train:count(), validation:count() })
    local counts = tp.data.tokenize(folder, support.folder(), { quiet = true })
    assert.same({ tokens = 2 * size, validation_tokens = size, shards = 2 }, counts)
    local output, status = support.taper("train", "--data", folder, "--steps", "1", "--layers", "1", "--length", "8")
    assert.equal(0, status, output)
  end)
end)
