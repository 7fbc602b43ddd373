-- Names stay text, wherever they go.
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local report = require "taper.lab.report"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

-- It ends a string, a comment and a line in C, JSON, HTML and the shell, and drives a terminal. It can name a file.
local NAME = [[x"'\*}<img src=y>&$(touch z)`id`%s%n;]] .. "\nFORGED\r\27[2J\194\155é"

local Holder = nn.Module:extend("Holder")
function Holder:init(name) self[name] = nn.Sequential(nn.Linear(4, 4), nn.GELU()) end
function Holder:forward(x) return self:modules()[2](x) end

---For a terminal or a plain log: the name is there, but starts no line and holds no control code.
local function assert_plain(text)
  assert.matches("FORGED", text)
  assert.not_matches("\nFORGED", text)
  assert.not_matches("[\r\27]", text)
  assert.not_matches("\194\155", text)
end

describe("a name with quotes, line ends and markup", function()
  testing.each_device(function()
    it("changes no generated source", function()
      local function sources(name)
        local model, list = Holder(name), {}
        local function step(x) return tp.tap(name, tp.probe.range(name, model, x)) end
        local found = tp.explain(step, tp.ones({ 4, 4 }))
        for i, kernel in ipairs(found.kernels) do
          list[i] = kernel.name .. kernel.source
        end
        return list, found
      end
      local hostile, found = sources(NAME)
      assert.is_true(#hostile > 0)
      assert.same(sources("plain"), hostile)
      assert_plain(tostring(found))
    end)

    it("is one string in a Perfetto trace, and one cell of a profile", function()
      local path, layers = ("%s/%s.json"):format(support.folder(), NAME), {}
      local profile = tp.profile(Holder(NAME), tp.ones({ 4, 4 }), { trace = path })
      for _, event in ipairs(json.load(path).traceEvents) do
        if event.ph == "B" then layers[#layers + 1] = event.name end
      end
      assert.same({ NAME, NAME .. ".1", NAME .. ".2" }, layers)
      assert_plain(tostring(profile))
    end)
  end)

  it("forges no line of an error", function()
    assert_plain(select(2, pcall(Holder(NAME), tp.ones({ 3 }))))
    assert_plain(select(2, pcall(tp.load, ("%s/%s.npy"):format(support.folder(), NAME))))
  end)

  it("is refused as a kernel's", function()
    assert.error_matches(function() tp.kernel({ name = NAME, source = "int x;" }) end, "must be a C identifier")
  end)

  it("reaches the compiler as a path, and never as an option or a command", function()
    local folder = support.folder()
    for _, name in ipairs({ NAME, "-o", "@file" }) do
      fs.mkdir(folder .. "/" .. name)
      local output = support.run({ "env", "-C", folder, "TMPDIR=" .. name, "TAPER_CACHE_DIR=" .. name .. "/cache",
        support.command, "-e", "print(tp.ones({ 100000 })[1]:item())" })
      assert.equal("1\n", output)
      assert.same({ "cache" }, fs.list(folder .. "/" .. name))
    end
    assert.equal(3, #fs.list(folder))
  end)

  it("forges no warning", function()
    local cache = support.file(NAME, "") .. "/cache"
    local script = 'require("taper.internal.core").warn("%s", os.getenv("TAPER_CACHE_DIR")) tp.ones({ 100000 })'
    local output = support.run({ "env", "TAPER_CACHE_DIR=" .. cache, support.command, "-e", script })
    assert.matches("^taper: warning: [^\n]*\ntaper: warning: [^\n]*\n$", output)
    assert_plain(output)
  end)

  describe("in a training run", function()
    local folder, result, printed

    lazy_setup(function()
      folder, printed = support.folder() .. "/" .. NAME, {}
      local model, x, stdout = Holder(NAME), tp.ones({ 4, 4 }), io.stdout
      local recipe = tp.amp.recipe({ base = "hif8", name = NAME })
      local options = { model = model, optimizer = tp.optim.SGD(model:parameters()), loss = nn.mse_loss, steps = 2,
        data = tp.data.batches({ x, x }, { batch = 4 }), precision = recipe, monitor = true, out = folder,
        log = folder .. "/log", tensorboard = folder .. "/events", sample = function() return "<b>\n# title" end }
      local function write(_, ...) printed[#printed + 1] = table.concat({ ... }) end
      rawset(io, "stdout", { write = write, flush = function() end })
      tp.set_compile(false)
      local ok, outcome = pcall(tp.train.fit, options)
      tp.set_compile(true)
      rawset(io, "stdout", stdout)
      result = assert(ok, outcome) and outcome
    end)

    it("forges no line of progress", function()
      local text = table.concat(printed)
      assert.matches("saved step 2 in [^\n]*FORGED", text)
      assert.matches("FORGED[^\n]* weight ", text)
      assert_plain(text)
    end)

    it("is one string in the log and in the checkpoint", function()
      local records = {}
      for line in fs.read(folder .. "/log"):gmatch("[^\n]+") do
        records[#records + 1] = json.decode(line)
      end
      assert.same({ 2, NAME .. ".1" }, { #records, records[2].monitor[1].layer })
      assert.is_true(tp.is_tensor(tp.load(folder .. "/checkpoint.safetensors")["model." .. NAME .. ".1.weight"]))
    end)

    it("is no Markdown to TensorBoard, in a sample", function()
      assert.matches("    <b>\n    # title", fs.read(fs.files(folder .. "/events")[1]), 1, true)
    end)

    it("adds no tag and no attribute to the report", function()
      local function markup(name)
        for _, row in ipairs(result.monitor) do
          row.layer, row.format = name, name
        end
        local trials = { { precision = name, runs = { result } } }
        local page = report.page(trials, name, name)
        return page:gsub(">[^<]*", ">"), page, require("taper.lab.summary").tabulate(trials)
      end
      local tags, page, table_text = markup(NAME)
      assert.equal((markup("plain")), tags)
      assert.matches("x&quot;&#39;\\*}&lt;img src=y&gt;&amp;", page, 1, true)
      assert_plain(table_text)
    end)
  end)
end)
