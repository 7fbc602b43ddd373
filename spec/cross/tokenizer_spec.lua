local fs = require "taper.io.fs"
local hub = require "taper.io.hub"
local json = require "taper.io.json"
local support = require "spec.support"
local tp = require "taper"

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

describe("the tokenizers library #published", function()
  local folder, texts

  setup(function()
    local function named(name, model) return name .. "=" .. hub.open(model, "main"):need("tokenizer.json") end
    folder = support.folder()
    local gpt2, smol = named("gpt2", "openai-community/gpt2"), named("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    support.python(fs.read("spec/cross/tokens.py"), folder, manual(), gpt2, smol)
    texts = json.load(folder .. "/texts.json")
    assert.is_true(#table.concat(texts) > 1e7)
  end)

  for _, name in ipairs({ "gpt2", "smollm2", "llama3", "spaced" }) do
    it("gives the ids of " .. name .. " on the Python manual, many scripts and long words", function()
      local tokenizer, wanted =
        tp.tokenizer.load(("%s/%s.json"):format(folder, name)), tp.load(("%s/%s.safetensors"):format(folder, name))
      for i, text in ipairs(texts) do
        local ids = tokenizer:encode_tensor(text)
        assert(ids:tobytes() == wanted[tostring(i)]:tobytes(), ("text %d differs: %q"):format(i, text:sub(1, 60)))
        assert(name ~= "gpt2" or tokenizer:decode(ids) == text, ("text %d does not come back"):format(i))
      end
    end)
  end
end)
