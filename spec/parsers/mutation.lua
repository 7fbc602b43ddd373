-- Seeded mutation of the files that Lua reads. A damaged file must load, or be refused with a message that names it.
local arguments = require "taper.arguments"
local fs = require "taper.fs"
local json = require "taper.json"
local samples = require "spec.io.samples"
local support = require "spec.support"
local tokenizers = require "spec.tokenizer.samples"
local tp = require "taper"

local mutation = {}

local MOST_BYTES = 2 ^ 26

-- ---- Damage ----

local function pick(list) return list[math.random(#list)] end

local VALUES = json.decode [=[[
  0, 1, -1, 2, 3, 0.5, 255, 16777216, 2147483648, 9007199254740992, 4611686018427387904, 1e308, true, false, null,
  {}, [], [1], [[0, 1]], {"type": "Sequence"}, "", "%s%n", "\n\u0000", "../x", "(", "a b",
  "F32", "U64", "float16", "ByteLevel", "Split", "llama", "gpt2", "linear"
]]=]
VALUES[#VALUES + 1] = ("a"):rep(5000)
local FRAGMENTS =
  { "\0", "\255", ",", "(", ")", "'", '"', "{", "[", "-", ">", "V", "9", "99999999999", "1e9", "True", " " }

local function damage_bytes(text)
  local at, length = math.random(#text + 1), pick({ 0, 1, 1, 1, 2, 8, #text })
  local from = math.random(#text + 1)
  local insert = pick({ "", pick(FRAGMENTS), string.char(math.random(0, 255)), text:sub(from, from + length) })
  return text:sub(1, at - 1) .. insert .. text:sub(at + length)
end

---Replaces or removes one value, at any depth. Strings that hold JSON are entered too.
local function damage_value(value)
  local keys = type(value) == "table" and arguments.sorted_keys(value) or {}
  if type(value) == "string" and value:find("^{") and json.parse(value) then
    return json.encode(damage_value(json.parse(value)))
  end
  if #keys == 0 or math.random() < 0.15 then return json.decode(json.encode(pick(VALUES))) end
  local key = pick(keys)
  value[key] = damage_value(value[key])
  if type(key) == "string" and math.random() < 0.1 then value[key] = nil end
  return value
end

local function damage_json(text)
  local value = json.parse(text)
  return value and math.random() < 0.85 and json.encode(damage_value(value)) or damage_bytes(text)
end

local function damage_safetensors(bytes)
  local length = #bytes >= 8 and bytes:byte(1) + 256 * bytes:byte(2)
  if not length or math.random() < 0.2 then return damage_bytes(bytes) end
  return samples.safetensors(damage_json(bytes:sub(9, 8 + length)), bytes:sub(9 + length))
end

-- ---- Readers: each writes sound files, and gives the one to damage, how, and what to do with it ----

local function tensors()
  local tied, codes = samples.matrix("float32"), tp.hif8.wrap(samples.matrix("uint8"), "float16")
  return { a = tied, b = tied, c = codes, d = tp.tensor(true), e = tp.zeros({ 0, 2 }, { dtype = "int64" }) }
end

local function model_reader(class, overrides)
  return function(folder)
    tp.models.save(folder, tp.models[class]({ vocab = 4, context = 4, layers = 1, width = 4, heads = 2 }, overrides))
    return "config.json", damage_json, function() tp.models.load(folder) end
  end
end

mutation.readers = {
  safetensors = function(folder)
    tp.save(folder .. "/x.safetensors", tensors())
    return "x.safetensors", damage_safetensors, tp.load
  end,
  index = function(folder)
    tp.save(folder .. "/x.safetensors", tensors(), { max_shard_size = 10 })
    return "x.safetensors.index.json", damage_json, tp.load
  end,
  npy = function(folder)
    local header = samples.npy_header("|u1", "(2, 3)", "True") .. " # taper: hif8 float16"
    fs.write(folder .. "/x.npy", samples.npy(header, "abcdef", 2))
    return "x.npy", damage_bytes, tp.load
  end,
  tokenizer = function(folder)
    local given = tokenizers.definition({ { "a", "b" }, { " ", "ab" } })
    local split = { type = "Split", behavior = "Isolated", pattern = { Regex = tokenizers.LLAMA3_WORDS } }
    given.pre_tokenizer = { type = "Sequence", pretokenizers = { { type = "Digits" }, split, given.pre_tokenizer } }
    given.added_tokens = { { id = 300, content = "<s>", special = true } }
    given.post_processor = tokenizers.template("<s>", 300)
    json.save(folder .. "/tokenizer.json", given)
    return "tokenizer.json", damage_json, function()
      local tokenizer = tp.tokenizer.load(folder)
      tokenizer:decode(tokenizer:encode("ab ab<s> 12\n"))
    end
  end,
  gpt2 = model_reader("GPT"),
  llama = model_reader("Llama", { rope_scaling = { rope_type = "linear", factor = 2 } }),
}

---Tries seeds from 1 for as long as `continues(seed)`, and gives how many files loaded and how many were refused.
function mutation.run(name, continues)
  local folder, loaded, refused, seed = support.folder(), 0, 0, 1
  local file, damage, read = mutation.readers[name](folder)
  local path, sound = folder .. "/" .. file, fs.read(folder .. "/" .. file)
  while continues(seed) do
    math.randomseed(seed)
    local bytes = sound
    for _ = 1, math.random(3) do
      bytes = damage(bytes)
    end
    local stream = fs.open(path, "wb")
    stream:write(bytes)
    stream:close()
    tp.reset_peak_memory()
    local before, started = tp.memory().live, os.clock()
    local ok, why = pcall(tp.scope, read, path)
    local fault = not ok and (not why:find(folder, 1, true) or why:find("lua/taper/") or why:find("%c")) and why
      or tp.memory().peak - before > MOST_BYTES and "a large allocation"
      or os.clock() - started > 5 and "a hang"
    assert(not fault, ("%s, seed %d: %s"):format(name, seed, fault))
    loaded, refused, seed = loaded + (ok and 1 or 0), refused + (ok and 0 or 1), seed + 1
  end
  return loaded, refused
end

return mutation
