local fs = require "taper.io.fs"
local support = require "spec.support"
local tp = require "taper"

local TEXT = ("the quick brown fox jumps over the lazy dog\n"):rep(40)
local MODEL = "--device cpu --layers 1 --width 32 --heads 2 --length 16 --batch 8"

---Runs a line for the shell in a folder, with TRAIN and TAPER standing for the commands.
local function within(folder, line)
  local taper = support.quote(support.succeed({ "realpath", support.command }):match("[^\n]+"))
  line = line:gsub("TRAIN", "TAPER train " .. MODEL):gsub("TAPER", function() return taper end)
  return support.run(("cd %s && %s"):format(support.quote(folder), line))
end

local function refused(folder, line, cause)
  local output, status = within(folder, line)
  assert.matches(cause, output)
  assert.equal(1, status)
end

local function succeed(folder, line)
  local output, status = within(folder, line)
  assert.equal(0, status, output)
  return output
end

describe("a command's outputs", function()
  it("never replace its data, however the path is spelled", function()
    local folder = support.folder({ ["texts/mine.txt"] = TEXT })
    succeed(folder, "ln texts/mine.txt hard && ln -s texts/mine.txt soft && ln -s texts folder")
    for _, log in ipairs({ "texts/mine.txt", "./texts//mine.txt", "new/../texts/mine.txt", "hard", "soft",
      "folder/mine.txt" }) do
      for _, data in ipairs({ "texts/mine.txt", "texts" }) do
        refused(folder, ("TRAIN --steps 1 --data %s --log %s"):format(data, log), "%-%-log would write over")
      end
    end
    refused(folder, "TRAIN --steps 1 --data /dev/stdin --log hard < soft", "%-%-log would write over")
    refused(folder, "TAPER compare --steps 1 --data texts --html soft", "%-%-html would write over")
    refused(folder, "TAPER compare --steps 1 --data texts --json hard", "%-%-json would write over")
    assert.equal(TEXT, fs.read(folder .. "/texts/mine.txt"))
  end)

  it("never replace a recipe, a model or each other", function()
    local folder = support.folder({ text = TEXT, ["mine.lua"] = "return {}" })
    succeed(folder, "TRAIN --data text --steps 1 --out base")
    local config, tune = fs.read(folder .. "/base/config.json"), "TAPER train --device cpu --data text --init base "
    refused(folder, "TRAIN --data text --precision mine.lua --log mine.lua", "which is read for %-%-precision")
    refused(folder, "TAPER compare --data text --precision mine.lua --html mine.lua", "read for %-%-precision")
    refused(folder, tune .. "--log base/config.json", "which is read for %-%-init")
    refused(folder, tune .. "--out base/.", "holds a model already")
    refused(folder, "TAPER train --resume base --out other --log base/checkpoint.safetensors", "would write over")
    refused(folder, "TAPER eval base --data text --save base", "which is read for the model")
    refused(folder, "TRAIN --data text --out run --log run/config.json", "both %-%-log and %-%-out would write it")
    refused(folder, "TAPER compare --data text --html a --json ./a", "both %-%-html and %-%-json would write it")
    assert.same({ config, "return {}" }, { fs.read(folder .. "/base/config.json"), fs.read(folder .. "/mine.lua") })
  end)

  it("are kept from the data of tp.train.fit and tp.data.save_shard too", function()
    local path, model = support.file("text", TEXT), tp.nn.Embedding(256, 256)
    local options = { model = model, optimizer = tp.optim.SGD(model:parameters()), steps = 1, log = path }
    options.data = tp.data.windows(path, { batch = 1, length = 4 })
    assert.error_matches(function() tp.train.fit(options) end, "log would write over")
    assert.error_matches(function() tp.data.save_shard(path, tp.data.open(path)) end, "would write over")
    assert.equal(TEXT, fs.read(path))
  end)

  it("are not read back as data", function()
    local folder, whole = support.folder({ text = TEXT }), support.folder({ text = TEXT })
    local options = "--data . --steps 4 --log run.jsonl --tensorboard events --out run"
    succeed(whole, "TRAIN " .. options)
    succeed(folder, "TRAIN --stop-at 2 " .. options)
    succeed(folder, "TAPER train --resume run --device cpu > printed.txt")
    assert.not_matches("warning", fs.read(folder .. "/printed.txt"))
    assert.is_true(fs.read(whole .. "/run/model.safetensors") == fs.read(folder .. "/run/model.safetensors"))
  end)

  it("belong to one run at a time", function()
    local folder = support.folder({ text = TEXT, ["run/notes"] = "", log = "" })
    for path, option in pairs({ run = "--out run", log = "--log log" }) do
      fs.holding(folder .. "/" .. path, refused, folder, "TRAIN --data text " .. option, "another run is using it")
    end
    succeed(folder, "TRAIN --data text --steps 1 --out run --log log")
  end)
end)

describe("a command on its way out", function()
  it("saves when its pipe is closed", function()
    local folder = support.folder({ text = TEXT })
    succeed(folder, "(env --default-signal=PIPE TRAIN --data text --steps 100000 --log /dev/stdout --out run; "
      .. "echo $? > status) | head -3")
    assert.equal("141\n", fs.read(folder .. "/status"))
    assert.is_true(tp.train.checkpoint_header(folder .. "/run").step < 100000)
  end)

  it("fails if anything could not be written, and keeps the work", function()
    local folder = support.folder({ text = TEXT })
    refused(folder, "TRAIN --data text --steps 1 --log /dev/full --out a", "the run is done, but the log /dev/full")
    for _, line in ipairs({ "TRAIN --data text --steps 1 --out b", "TAPER generate a --tokens 1", "TAPER --version",
      "TAPER eval b --data text --tokens 9", "TAPER train --help", "TAPER -e 'print(1) os.exit(0)'" }) do
      refused(folder, line .. " > /dev/full", "cannot write to standard output")
    end
  end)
end)

describe("a resumed run", function()
  it("refuses other text of the same size, unless it is told to go on", function()
    local folder = support.folder({ text = TEXT })
    succeed(folder, "TRAIN --data text --steps 3 --stop-at 2 --out run")
    fs.write(folder .. "/text", (TEXT:gsub("fox", "cat", 1)))
    refused(folder, "TAPER train --resume run --device cpu", "the data has changed.*%-%-allow%-changes")
    assert.matches("saved step 3", succeed(folder, "TAPER train --resume run --device cpu --allow-changes"))
    refused(folder, "TAPER train --resume run --device cpu --steps 2", "at step 3, beyond the 2 steps")
  end)
end)

describe("an option that would do nothing", function()
  it("is refused", function()
    local folder = support.folder({ text = TEXT, ["bins/train.bin"] = TEXT, ["bins/val.bin"] = TEXT })
    succeed(folder, "TRAIN --data text --steps 1 --out model")
    for line, cause in pairs({
      ["TRAIN --data text --prompt a"] = "%-%-prompt does nothing without %-%-sample",
      ["TRAIN --data text --sample-every 2"] = "without %-%-sample",
      ["TRAIN --data text --save-every 2"] = "without %-%-out",
      ["TRAIN --data text --log-every 2"] = "without %-%-log or %-%-tensorboard",
      ["TRAIN --data text --allow-changes"] = "without %-%-resume",
      ["TRAIN --data text --field body"] = "holds no JSON records",
      ["TRAIN --data text --token-type uint32"] = "takes no token type",
      ["TRAIN --data bins --encoding latin1"] = "takes no encoding",
      ["TRAIN --data bins --val-fraction 0.2"] = "has validation shards of its own",
      ["TAPER eval model --data text --calibration text"] = "%-%-calibration does nothing without",
      ["TAPER eval model --data text --calibration-tokens 9"] = "needs %-%-calibration",
      ["TAPER generate model --revision v2"] = "is a folder here",
    }) do
      refused(folder, line, cause)
    end
  end)
end)
