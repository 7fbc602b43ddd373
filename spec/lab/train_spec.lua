local fs = require "taper.io.fs"
local json = require "taper.io.json"
local samples = require "spec.lab.samples"
local support = require "spec.support"
local tp = require "taper"

require "taper.testing"

local lab = tp.lab

local function refused(options, cause) assert.error_matches(function() lab.train(options) end, cause) end

describe("tp.lab.train", function()
  local warnings = samples.eagerly(before_each, after_each)

  it("trains each family of presets, with sizes of its own", function()
    local _, options = samples.folder()
    for name, class in pairs({ tiny = tp.models.GPT, ["llama-small"] = tp.models.Llama }) do
      local model = lab.train(options({ model = name, layers = 1, width = 12, heads = 3, steps = 1 })).model
      assert.same({ true, 12, 1 }, { model:is_a(class), model.config.width, model.config.layers })
    end
    refused(options({ model = "huge" }), 'unknown model "huge" .*llama%-tiny')
  end)

  it("trains the modern preset, which is opened again from its checkpoint", function()
    local folder, options = samples.folder()
    local sizes = { model = "modern", layers = 1, width = 8, heads = 2, vocab = 256, out = folder .. "/run",
      sample = 2 }
    local model = lab.train(options(sizes)).model
    local ids = tp.data.open(folder .. "/text"):tokens(1, 5)
    local found = lab.evaluate(folder .. "/run", { data = folder .. "/text", tokens = 5, device = "cpu" })
    assert.near(tp.models.perplexity(model, ids), found[1].perplexity, 1e-3)
  end)

  it("keeps attention within documents", function()
    local folder, options = samples.folder({ ["short.jsonl"] = ('{"text": "ab"}\n'):rep(200) })
    local attention, seen = require "taper.nn.dot_product", {}
    local attend = attention.scaled_dot_product_attention
    finally(function() attention.scaled_dot_product_attention = attend end)
    function attention.scaled_dot_product_attention(q, k, v, given)
      seen[#seen + 1] = given.documents:max():item()
      return attend(q, k, v, given)
    end
    lab.train(options({ model = "tiny", layers = 1, data = folder .. "/short.jsonl", length = 7, documents = true }))
    assert.same({ 2, 2 }, { seen[1], seen[#seen] })
  end)

  it("checks its options as the command does", function()
    local _, options = samples.folder()
    refused(options({ step = 1 }), 'unknown option "step"')
    refused(options({ lr = "0.1" }), "option lr: expected a number")
    refused(options({ steps = 0 }), "a whole number of at least 1")
    refused(options({ schedule = "steep" }), "one of cosine")
  end)

  describe("with a model's file", function()
    it("learns, and leaves a run to evaluate, sample and fine-tune", function()
      local folder, options = samples.folder()
      local out, model = folder .. "/run", folder .. "/model.lua"
      local result = lab.train(options({ out = out, steps = 30, lr = 0.05, width = 16, sample = 2 }))
      assert.is_true(result.val_loss < 3)
      local found = lab.evaluate(out, { model = model, data = folder .. "/text", tokens = 11, device = "cpu" })
      local ids = tp.data.open(folder .. "/text"):tokens(1, 11):unsqueeze(1)
      local loss = tp.nn.cross_entropy(result.model(ids:narrow(2, 1, 10)), ids:narrow(2, 2, 10)):item()
      assert.near(loss, found[1].loss, 1e-5)
      local tuned = lab.train(options({ init = out, out = folder .. "/tuned", steps = 1, lr = 0 }))
      assert.identical(result.model:parameters()[1]:detach(), tuned.model:parameters()[1]:detach())
      assert.near(loss, lab.evaluate(folder .. "/tuned", { model = model, data = folder .. "/text", tokens = 11,
        device = "cpu" })[1].loss, 1e-5)
      assert.error_matches(function() lab.evaluate(out, { data = folder .. "/text" }) end,
        "give %-%-model .*model.lua again")

      local expected = "t"
      for _ = 1, 6 do
        local logits = result.model(tp.tensor({ { expected:byte(-1) } }, { dtype = "int32" }))
        expected = expected .. string.char(logits:argmax():item())
      end
      assert.equal(expected .. "\n", support.succeed({ support.command, "generate", out, "--model", model, "--prompt=t",
        "--tokens=6", "--temperature=0", "--device=cpu" }))
    end)

    it("trains the manual's model in its own format", function()
      local _, options = samples.folder()
      local given = options({ model = "examples/lab/model.lua", precision = "examples/lab/ternary.lua", lr = 0.03 })
      given.width, given.layers = 16, 1
      local history = lab.train(given).history
      assert.is_true(history[4].loss < history[1].loss)
    end)

    it("takes its objective and its data", function()
      local parts = [[{ model = tp.nn.Linear(4, 1), data = tp.data.batches({ x, x:sum(2) }, { batch = 8 }),
        objective = function(model, a, b) return tp.nn.mse_loss(model(a):squeeze(2), b) end }]]
      local head = 'local tp = require "taper"; local x = tp.randn({ 8, 4 }); '
      for _, source in ipairs({ "return " .. parts, "return function() return " .. parts .. " end" }) do
        local folder = samples.folder({ ["own.lua"] = head .. source })
        local options = { model = folder .. "/own.lua", steps = 40, lr = 0.1, warmup = 0, quiet = true, device = "cpu" }
        options.out = folder .. "/run"
        local history = lab.train(options).history
        assert.is_true(history[40].loss < history[1].loss / 10)
        local found = lab.evaluate(options.out, { model = options.model, device = "cpu" })
        assert.near(history[40].loss, found[1].loss, 0.1 * history[40].loss)
        options.out, options.data = nil, folder .. "/text"
        refused(options, "%-%-data does nothing: .*own.lua does not read options.data")
      end
    end)

    it("refuses a size that the file does not read, and a file that gives no model", function()
      local folder, options = samples.folder({ ["none.lua"] = "return 3", ["typo.lua"] = "return { modle = 1 }" })
      refused(options({ layers = 2 }), "%-%-layers does nothing: .* does not read options.layers")
      refused(options({ model = folder .. "/none.lua" }), "none.lua must return a function .* it gave 3")
      refused(options({ model = folder .. "/typo.lua" }), 'typo.lua: unknown option "modle"')
      refused(options({ model = folder .. "/absent.lua" }), "cannot open .*absent.lua")
      refused(options({ log = folder .. "/model.lua" }), "which is read for %-%-model")
    end)
  end)

  it("takes each optimiser, and gives Muon only the hidden matrices", function()
    local folder, options = samples.folder({
      ["class.lua"] = 'return require("taper").optim.SGD',
      ["made.lua"] = 'return function(list, options) return require("taper").optim.SGD(list, options) end',
      ["deaf.lua"] = 'return function(list) return require("taper").optim.SGD(list) end',
    })
    local function last_loss(name)
      local out = name == "muon" and folder .. "/muon" or nil
      return lab.train(options({ optimizer = name, lr = 0.01, weight_decay = 0, out = out })).val_loss
    end
    local losses = { last_loss("adamw"), last_loss("muon"), last_loss("sgd") }
    assert.is_true(losses[1] ~= losses[2] and losses[2] ~= losses[3])
    assert.equal(last_loss(folder .. "/class.lua"), last_loss(folder .. "/made.lua"))
    local with_momentum = {}
    for name, x in pairs(tp.load(folder .. "/muon/checkpoint.safetensors")) do
      if name:find("^optimizer%.state%.%d+%.momentum$") then with_momentum[#with_momentum + 1] = x:shape() end
    end
    assert.same({ { 8, 8 } }, with_momentum)
    refused(options({ optimizer = folder .. "/deaf.lua", lr = 1 }), "%-%-lr does nothing")
    refused(options({ optimizer = "lion" }), 'unknown optimizer "lion"')
  end)

  it("records its settings, its files' hashes, the versions and the hardware", function()
    local folder, options = samples.folder({ ["empty.lua"] = "" })
    lab.train(options({ out = folder .. "/run", log = folder .. "/log" }))
    local record = json.load(folder .. "/run/run.json")
    assert.same({ 0.002, "adamw", 256 }, { record.options.lr, record.options.optimizer, record.options.vocab })
    assert.equal(require("taper.io.digest").text(samples.MODEL), record.files.model.xxh128)
    assert.equal("99aa06d3014798d86001c324468d497f", require("taper.io.digest").file(folder .. "/empty.lua"))
    assert.same({ require "taper.internal.version", "string" }, { record.versions.taper, type(record.hardware) })
    assert.same(record, tp.train.checkpoint_header(folder .. "/run").notes)
    assert.same(record, json.decode(fs.read(folder .. "/log"):match("[^\n]*")).notes)
  end)

  it("says what was edited before a resume, and goes on when told to", function()
    for name, edit in pairs({ model = { "ReLU", "GELU" }, recipe = { "e4m3", "e5m2" } }) do
      local folder, options = samples.folder({ ["recipe.lua"] = 'return { input = "e4m3" }' })
      local path, recipe = ("%s/%s.lua"):format(folder, name), folder .. "/recipe.lua"
      lab.train(options({ out = folder .. "/run", stop_at = 2, precision = recipe }))
      refused({ resume = folder .. "/run", precision = recipe }, "never runs code by itself, so give %-%-model")
      fs.write(path, (fs.read(path):gsub(unpack(edit))))
      local again = options({ resume = folder .. "/run", precision = recipe })
      local change = ("the %s file .* has changed: line %%d was `.*%s.*` and is now `.*%s"):format(name, unpack(edit))
      refused(again, change .. ".*%-%-allow%-changes")
      again.allow_changes = true
      assert.equal(4, lab.train(again).step)
      assert.matches(change, warnings.text)
    end
  end)

  it("also notices an edit of a file that the model's file loads through another", function()
    local folder, options = samples.folder({ ["inner.lua"] = samples.MODEL })
    fs.write(folder .. "/between.lua", ("return loadfile(%q)()"):format(folder .. "/inner.lua"))
    fs.write(folder .. "/model.lua", ("return dofile %q"):format(folder .. "/between.lua"))
    lab.train(options({ out = folder .. "/run", stop_at = 2 }))
    fs.write(folder .. "/inner.lua", (samples.MODEL:gsub("ReLU", "GELU")))
    refused(options({ resume = folder .. "/run" }), "the model file .*inner.lua has changed: line 4 was")
    lab.evaluate(folder .. "/run", { model = folder .. "/model.lua", data = folder .. "/text", tokens = 9 })
    assert.matches("inner.lua has changed since", warnings.text)
  end)

  it("goes on in another precision on request", function()
    local folder, options = samples.folder()
    lab.train(options({ out = folder .. "/run", stop_at = 2, precision = "fp16" }))
    refused(options({ resume = folder .. "/run", precision = "bf16" }),
      "is fp16 in the checkpoint; add %-%-allow%-changes")
    local continued = lab.train(options({ resume = folder .. "/run", precision = "bf16", allow_changes = true }))
    local switched = lab.train(options({ precision = "fp16+bf16@0.5" }))
    assert.same({ switched.history[3], switched.history[4] }, continued.history)
    assert.equal("bf16", tp.train.checkpoint_header(folder .. "/run").precision)
  end)

  it("keeps a page up to date, and sends the monitor's history to TensorBoard", function()
    local folder, options = samples.folder()
    local page, seen, write = folder .. "/page.html", {}, fs.write
    stub(fs, "write", function(path, bytes)
      if path == page then seen[#seen + 1] = bytes:find('<meta name="refresh-after"', 1, true) ~= nil end
      return write(path, bytes)
    end)
    finally(function() fs.write:revert() end)
    lab.train(options({ html = page, log = folder .. "/log", tensorboard = folder .. "/events", out = folder .. "/run",
      monitor = true, monitor_every = 1, stop_at = 2, precision = "hif8" }))
    assert.same({ true, false }, { seen[1], seen[#seen] })
    assert.matches("snr/2/[%w_/]*weight", fs.read(fs.files(folder .. "/events")[1]))
    lab.train(options({ resume = folder .. "/run" }))
    local figures = json.decode(fs.read(page):match('type="application/json">(.-)</script>'))
    assert.same({ 1, 2, 3, 4 }, figures.trials[1].heat.steps)
    assert.equal(4, #figures.trials[1].runs[1].training)
  end)
end)
