local fs = require "taper.io.fs"
local json = require "taper.io.json"
local refuses = require("spec.io.samples").refuses
local support = require "spec.support"
local tp = require "taper"

local models = tp.models

---A folder with a model of bytes whose likeliest token is always the next byte, and with these settings.
local function folder_with(settings, older)
  local model = models.Llama("tiny", { vocab = 128, context = 16, layers = 1, hidden = 8, tied = false })
  tp.no_grad(function()
    model.blocks[1].attention.out.weight:zero_()
    model.blocks[1].mlp.down.weight:zero_()
    model.embed.weight:copy_(tp.eye(128))
    model.head.weight:copy_(tp.eye(128):roll(1, 1) / 100)
  end)
  local folder = support.folder()
  models.save(folder, model)
  fs.remove(folder .. "/generation_config.json")
  if settings then json.save(folder .. "/generation_config.json", settings) end
  local config = json.load(folder .. "/config.json")
  for key, value in pairs(older or {}) do
    config[key] = value
  end
  json.save(folder .. "/config.json", config)
  return folder
end

local function resaved(folder)
  local copy = support.folder()
  models.save(copy, models.load(folder))
  return copy
end

describe("a folder's generation settings", function()
  it("end a text at any of their ids, also after a save", function()
    local folder = resaved(folder_with({ eos_token_id = { 100, 123 }, do_sample = false }, { eos_token_id = 123 }))
    assert.equal("abc\n", (support.taper("generate", folder, "--device", "cpu", "--prompt", "a")))
    local model = models.load(folder)
    assert.same({ 121, 122 }, models.generate(model, { 120 }))
    assert.same({ 99, 100, 101 }, models.generate(model, { 98 }, { stop = {}, tokens = 3 }))
    assert.same({ 99, 100 }, models.generate(model, { 98 }, { stop = 101 }))
  end)

  it("come from config.json in an older folder", function()
    local model = models.load(resaved(folder_with(nil, { eos_token_id = 4, top_k = 1 })))
    assert.same({ 2, 3 }, models.generate(model, { 1 }))
  end)

  it("give the defaults of sampling", function()
    for _, settings in ipairs({
      { temperature = 1e-4, max_new_tokens = 3 },
      { top_p = 1e-3, max_length = 4, num_beams = 1, suppress_tokens = json.array({}) },
    }) do
      assert.same({ 2, 3, 4 }, models.generate(models.load(folder_with(settings)), { 1 }))
    end
    local saved = fs.read(resaved(folder_with({ temperature = 2, top_k = 2 })) .. "/generation_config.json")
    assert.truthy(saved:find('"temperature": 2.0,\n  "top_k": 2\n', 1, true), saved)
  end)

  it("penalize repeats, and drop what is far less likely than the best", function()
    local model = models.load(folder_with({ repetition_penalty = 1e4, do_sample = false }))
    tp.no_grad(function() model.head.weight:add_(tp.eye(128):roll(2, 1) / 200) end) -- the second best is two on
    assert.same({ 3, 4, 6 }, models.generate(model, { 2, 5, 1 }, { tokens = 3 }))
    assert.same({ 2, 3, 4 }, models.generate(models.load(folder_with({ min_p = 0.95 })), { 1 }, { tokens = 3 }))
  end)

  it("are refused by name where they cannot be followed", function()
    refuses("num_beams", models.generate, models.load(resaved(folder_with({ num_beams = 4 }))), { 1 })
    refuses("generation_config.json: eos_token_id must be", models.load, folder_with({ eos_token_id = "</s>" }))
    refuses('top_k cannot be "5"', models.load, folder_with({ top_k = "5" }))
  end)
end)
