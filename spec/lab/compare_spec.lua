local fs = require "taper.io.fs"
local json = require "taper.io.json"
local merged = require("taper.internal.arguments").merged
local samples = require "spec.lab.samples"
local stats = require "taper.internal.stats"
local summary = require "taper.lab.summary"
local support = require "spec.support"
local tp = require "taper"

local lab = tp.lab

local function losses(comparison)
  local list = {}
  for _, trial in ipairs(comparison.trials) do
    for _, run in ipairs(trial.runs) do
      list[#list + 1] = run.val_loss
    end
  end
  return list
end

describe("a sweep", function()
  local warnings = samples.eagerly(before_each, after_each)

  it("trains every combination as taper train would, and then only what is missing", function()
    local folder, options = samples.folder()
    local sweep = options({ out = folder .. "/sweep", precision = "fp32,bf16", seeds = 2, monitor_every = 0 })
    sweep.vary = { "lr=0.01,0.03", "width=4,8" }
    local first = lab.compare(sweep)
    assert.same({ 16, 8, { lr = 0.03, width = 4 }, 5 },
      { first.trained, #first.trials, first.trials[6].vary, first.trials[6].against })
    local alone = lab.train(options({ precision = "bf16", lr = 0.03, width = 4, seed = 1 }))
    assert.same(alone.history, first.trials[6].runs[2].history)
    assert.same({ "log.jsonl", "result.json" }, fs.list(first.trials[6].runs[2].folder))
    assert.is_true(first.step_share > 0 and first.step_share < 2)

    local again = lab.compare(sweep)
    assert.same({ 0, losses(first) }, { again.trained, losses(again) })
    sweep.precision, sweep.vary, sweep.lr = { "fp16", "bf16" }, nil, 0.03
    sweep.width = 4
    assert.equal(2, lab.compare(sweep).trained)
    assert.same({ "compare.html", "results.csv", "results.json", "runs" }, fs.list(sweep.out))
    assert.equal("bf16", json.load(sweep.out .. "/results.json")[2].runs[2].options.precision)
  end)

  it("gives a run that takes over another's model the results that it has alone", function()
    local _, options = samples.folder()
    local sizes = { model = "tiny", layers = 1, width = 8, heads = 1, steps = 3, dropout = 0.1 }
    for optimizer, precision in pairs({ adamw = "fp8-delayed", muon = "fp16", sgd = "nvfp4" }) do
      local given = options(merged(sizes, { optimizer = optimizer, precision = precision }))
      local sweep = { vary = { "lr=0.1,0.01", "weight-decay=0,0.5" }, monitor_every = 0,
        html = support.file("page", "") }
      local last = lab.compare(merged(given, sweep)).trials[4].runs[1]
      local alone = lab.train(merged(given, { lr = 0.01, weight_decay = 0.5 }))
      assert.same({ alone.history, alone.val_loss }, { last.history, last.val_loss })
    end
  end)

  it("traces a step once for all seeds and rates", function()
    local _, options = samples.folder()
    local Step, steppers = require "taper.train.step", {}
    local new = Step.new
    stub(Step, "new", function(...)
      steppers[#steppers + 1] = new(...)
      return steppers[#steppers]
    end)
    finally(function() Step.new:revert() end)
    tp.set_compile(true)
    local sweep = { model = "tiny", layers = 1, width = 8, heads = 1, precision = "fp32", monitor_every = 0, seeds = 2 }
    lab.compare(options(merged(sweep, { vary = { "lr=0.1,0.01" }, html = support.file("page", "") })))
    assert.same({ 1, 1 }, { #steppers, steppers[1].update.traces })
  end)

  it("never takes a result that other data or code gave, and skips its own files in the data", function()
    local folder, options = samples.folder({ ["texts/a"] = samples.TEXT })
    local sweep = options({ data = folder .. "/texts", out = folder .. "/texts/sweep", precision = "fp32" })
    assert.same({ 1, 0 }, { lab.compare(sweep).trained, lab.compare(sweep).trained })
    for path, edited in pairs({ ["texts/a"] = samples.TEXT:upper(), ["model.lua"] = samples.MODEL .. "\n" }) do
      fs.write(folder .. "/" .. path, edited)
      assert.equal(1, lab.compare(sweep).trained)
    end
    assert.matches("the data or a file has changed", warnings.text)
  end)

  it("makes a row of a run that diverges or fails, and tries the second again", function()
    local folder, options = samples.folder({ ["bad.lua"] = [[return { input = "e4m3", layers = { { "[", false } } }]] })
    local sweep = options({ out = folder .. "/sweep", precision = "fp32", vary = { lr = { 0.01, 1e30 } }, steps = 30 })
    local found = lab.compare(sweep)
    assert.matches("inf or NaN", found.trials[2].runs[1].diverged)
    assert.matches("\nfp32 +0.01 +%d[^\n]*\nfp32 +1e%+30 +%- .* diverged$", summary.tabulate(found.trials))
    sweep.vary, sweep.lr, sweep.precision = nil, 0.01, { "fp32", folder .. "/bad.lua" }
    for _ = 1, 2 do
      found = lab.compare(sweep)
      assert.same({ 1, "failed" }, { found.trained, summary.cells(found.trials)[3][7] })
      assert.matches("bad, seed 0 failed: .*pattern", found.fault)
    end
  end)

  it("keeps the models on request", function()
    local folder, options = samples.folder()
    local sweep = options({ out = folder .. "/sweep", precision = "fp32" })
    lab.compare(sweep)
    sweep.keep_models = true
    local run = lab.compare(sweep).trials[1].runs[1]
    assert.is_number(lab.evaluate(run.folder, { model = sweep.model, data = sweep.data, tokens = 9,
      device = "cpu" })[1].loss)
  end)

  it("refuses a bad plan before it trains", function()
    local folder, options = samples.folder()
    for cause, changes in pairs({
      ["is not an option of training"] = { vary = { "out=a,b" } },
      ["takes NAME=A,B"] = { vary = { "lr" } },
      ["%-%-lr: expected a number"] = { vary = { "lr=1,x" } },
      ["has the value 1.0 twice"] = { vary = { "lr=1,1.0" } },
      ["given more than once"] = { vary = { "steps=1,2" } },
      ["unknown optimizer"] = { vary = { "optimizer=sgd,lion" } },
      ["the limit is 10000"] = { seeds = 1e9 },
    }) do
      changes.out = folder .. "/sweep"
      assert.error_matches(function() lab.compare(options(changes)) end, cause)
    end
    assert.is_nil(fs.kind(folder .. "/sweep"))
  end)
end)

describe("taper compare", function()
  -- With $STOP, the model's file signals the process as the third run starts, or in its second step.
  local STOPPING = [[
    local ffi, tp = require "ffi", require "taper"
    pcall(ffi.cdef, "int raise(int signal);")
    tp.set_compile(false)
    return function(options)
      local model = dofile(%q)(options)
      return { model = model, objective = function(_, ids, targets)
        CALLS = (CALLS or 0) + 1
        if CALLS == 12 and os.getenv("STOP") then ffi.C.raise(tonumber(os.getenv("STOP"))) end
        return tp.nn.cross_entropy(model(ids), targets)
      end }
    end]]

  local function compare(folder, out, variable, ...)
    fs.write(folder .. "/stopping.lua", STOPPING:format(folder .. "/model.lua"))
    return support.run({ "env", variable, support.command, "compare", "--data", folder .. "/text", "--device=cpu",
      "--model", folder .. "/stopping.lua", "--precision=fp32,fp16", "--seeds=2", "--steps=4", "--batch=2",
      "--length=4", "--eval-batches=1", "--out", folder .. "/" .. out, ... })
  end

  local function histories(path)
    local list = {}
    for _, trial in ipairs(json.load(path .. "/results.json")) do
      list[#list + 1] = { trial.runs[1].history, trial.runs[2].history }
    end
    return list
  end

  it("gives the same results after a signal, after a kill, and from several processes", function()
    local folder = samples.folder()
    assert.matches("4 runs in [%d.]+ m?s, %d+%% of it in training steps", (compare(folder, "whole", "A=1")))
    for out, signal in pairs({ stopped = 15, killed = 9 }) do
      assert.equal(128 + signal, select(2, compare(folder, out, "STOP=" .. signal)))
      local saved = table.concat(fs.files(folder .. "/" .. out)):find("checkpoint") ~= nil
      assert.equal(signal == 15, saved)
      assert.matches("2 of 4 runs are done already", (compare(folder, out, "A=1")))
      assert.same(histories(folder .. "/whole"), histories(folder .. "/" .. out))
    end
    local output, status = compare(folder, "shared", "A=1", "--jobs=3")
    assert.same({ 0, 4 }, { status, select(2, output:gsub("seed %d: validation loss", "")) })
    assert.same(histories(folder .. "/whole"), histories(folder .. "/shared"))
  end)
end)

describe("a sweep's figures", function()
  local function trial(name, device, ...)
    local runs = {}
    for i, loss in ipairs({ ... }) do
      runs[i] = { val_loss = loss, device = device, options = { seed = i, prompt = name } }
    end
    return { precision = name, runs = runs }
  end

  it("have Student's interval", function()
    assert.near(4.303 / math.sqrt(3), stats.interval({ 1, 2, 3 }), 1e-9)
    local values = tp.arange(0, 12):totable()
    assert.near(2.201 * math.sqrt(13 / 12), stats.interval(values), 1e-3)
  end)

  it("are paired by seed, so that a small steady gap shows among large ones between seeds", function()
    local rows = summary.cells({ trial("a", "cpu", 2, 3, 4), trial("b", "cpu", 2.02, 3.033, 4.036),
      trial("c", "cpu", 2.02, 2.97, 4.04) })
    assert.same({ "+1.00% ± 0.25", "" }, { rows[3][4], rows[3][8] })
    assert.same({ "+0.33% ± 2.87", "within noise" }, { rows[4][4], rows[4][8] })
  end)

  it("count a GPU's own noise, even with one seed", function()
    local rows = summary.cells({ trial("a", "cuda", 2), trial("b", "cuda", 2.006), trial("c", "cuda", 2.02) })
    assert.same({ "within noise", "" }, { rows[3][7], rows[4][7] })
  end)

  it("keep names as text in the CSV", function()
    local trials = { trial("a", "cpu", 2), trial('=HYPERLINK("x"),\n', "cpu", 1) }
    summary.pair(trials)
    local csv = summary.csv(trials)
    assert.matches("^precision,seed,difference,[^\n]*,prompt\r\na,1,,2,", csv)
    assert.matches('\r\n"\'=HYPERLINK(""x""),\n",1,-0.5,1,-0.5,', csv, 1, true)
  end)
end)
