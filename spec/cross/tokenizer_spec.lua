local fs = require "taper.io.fs"
local hub = require "taper.io.hub"
local json = require "taper.io.json"
local support = require "spec.support"
local tp = require "taper"
local utf8 = require "taper.internal.utf8"

---The sources of the Python manual: where PYDOC says, or from its Debian package.
local function manual()
  local given = os.getenv("PYDOC")
  if given then return given end
  local root = support.command:gsub("bin/taper$", "manual")
  local package = support.run("apt-cache show python3.11-doc"):find("Filename") and "python3.11-doc" or "python3.12-doc"
  local output, status = support.run({ "tools/fetch.sh", root, package })
  assert(status == 0, output)
  local sources = ("/usr/share/doc/%s/html/_sources"):format(package:match("^[^-]+"))
  return fs.kind(root .. sources) and root .. sources or sources
end

local PUBLISHED = {
  gpt2 = "openai-community/gpt2",
  smollm2 = "HuggingFaceTB/SmolLM2-135M-Instruct",
  pythia = "EleutherAI/pythia-70m",
  roberta = "FacebookAI/roberta-base",
}

describe("the tokenizers library #published", function()
  it("gives our ids and our decoded text, on the Python manual, many scripts and long words", function()
    local folder, words, faults = support.folder(), {}, {}
    for name, model in pairs(PUBLISHED) do
      words[#words + 1] = name .. "=" .. hub.open(model, "main"):need("tokenizer.json")
    end
    support.python(fs.read("spec/cross/tokens.py"), folder, manual(), unpack(words))
    local texts, names = json.load(folder .. "/texts.json"), fs.list(folder .. "/tokenizers")
    assert.is_true(#table.concat(texts) > 1e7 and #names > 40)
    for _, name in ipairs(names) do
      local place = folder .. "/tokenizers/" .. name
      local tokenizer, decoded = tp.tokenizer.load(place), json.load(place .. "/decoded.json")
      for number, wanted in pairs(tp.load(place .. "/ids.safetensors")) do
        local text, decoded_text = texts[tonumber(number)], decoded[tonumber(number)]
        local ids = tokenizer:encode_tensor(text)
        local agrees = ids:tobytes() == wanted:tobytes()
          and (not decoded_text or utf8.repair(tokenizer:decode(ids)) == decoded_text)
          and (name ~= "gpt2" or tokenizer:decode(ids) == text)
        if not agrees then faults[name] = ("text %s: %q"):format(number, text:sub(1, 60)) end
      end
    end
    assert.same({}, faults)
  end)
end)
