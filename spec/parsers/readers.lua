-- The readers written in Lua. Each writes sound files into a folder, and gives the one to damage, how to damage it, and
-- what to do with it then.
local Journal = require "taper.train.journal"
local checkpoint = require "taper.train.checkpoint"
local damage = require "spec.parsers.damage"
local flags = require "taper.lab.flags"
local fs = require "taper.io.fs"
local json = require "taper.io.json"
local samples = require "spec.io.samples"
local support = require "spec.support"
local tokenizers = require "spec.tokenizer.samples"
local tp = require "taper"
local utf8 = require "taper.internal.utf8"

local SIZES = { vocab = 4, context = 4, layers = 1, width = 4, heads = 2 }
local YARN = { rope_type = "yarn", factor = 2, original_max_position_embeddings = 2, beta_fast = 4 }
local TEXT = "Café “crème”\r\n日本語 😀\n"
local ENCODINGS = { "utf-8", "utf-16le", "latin1", "shift_jis" }

local function tensors()
  local tied, codes = samples.matrix("float32"), tp.hif8.wrap(samples.matrix("uint8"), "float16")
  return { a = tied, b = tied, c = codes, d = tp.tensor(true), e = tp.zeros({ 0, 2 }, { dtype = "int64" }) }
end

local function model_reader(class, overrides)
  return function(folder)
    tp.models.save(folder, tp.models[class](SIZES, overrides))
    return "config.json", damage.json, function() tp.models.load(folder) end
  end
end

local function packed_reader(name, damage_file)
  return function(folder)
    local model = tp.models.Llama(SIZES, { hidden = 4 })
    tp.models.save(folder, tp.models.pack(model, "int4", { block = 2, zero_point = true }))
    return name, damage_file, function() tp.models.load(folder) end
  end
end

local function tokenizer_reader(name)
  return function(folder)
    local given = tokenizers.definition({ { "a", "b" }, { " ", "ab" } })
    local split = { type = "Split", behavior = "Isolated", pattern = { Regex = tokenizers.LLAMA3_WORDS } }
    given.pre_tokenizer = { type = "Sequence", pretokenizers = { { type = "Digits" }, split, given.pre_tokenizer } }
    given.added_tokens = { { id = 258, content = "<s>", special = true } }
    given.post_processor = tokenizers.template("<s>", 258)
    json.save(folder .. "/tokenizer.json", given)
    json.save(folder .. "/tokenizer_config.json", {
      bos_token = "<s>", eos_token = { content = "<s>" }, additional_special_tokens = { "<x>" },
      add_prefix_space = true, added_tokens_decoder = { ["259"] = { content = "<t>" } },
    })
    return name, damage.json, function()
      local tokenizer = tp.tokenizer.load(folder)
      tokenizer:decode(tokenizer:encode("ab ab<s> 12\n"))
    end
  end
end

local function run_parts()
  local model, data = tp.nn.Linear(2, 2), tp.data.batches({ tp.ones({ 5, 2 }) }, { batch = 2 })
  local optimizer, precision = tp.optim.AdamW(model:parameters()), tp.precision.setup("fp16")
  return { model = model, optimizer = optimizer, precision = precision, data = data, device = "cpu" }
end

local function read_text(path, options)
  for _, document in ipairs(tp.data.documents(path, options)) do
    assert(utf8.repair(document) == document and not document:find("\r"), "the text is not clean")
  end
end

---@type table<string, fun(folder: string): string, (fun(bytes: string): string), fun(path: string)>
return {
  safetensors = function(folder)
    tp.save(folder .. "/x.safetensors", tensors())
    return "x.safetensors", damage.safetensors, tp.load
  end,
  index = function(folder)
    tp.save(folder .. "/x.safetensors", tensors(), { max_shard_size = 10 })
    return "x.safetensors.index.json", damage.json, tp.load
  end,
  npy = function(folder)
    local header = samples.npy_header("|u1", "(2, 3)", "True") .. " # taper: hif8 float16"
    fs.write(folder .. "/x.npy", samples.npy(header, "abcdef", 2))
    return "x.npy", damage.bytes, tp.load
  end,
  tokenizer = tokenizer_reader("tokenizer.json"),
  tokenizer_config = tokenizer_reader("tokenizer_config.json"),
  sentencepiece = function(folder)
    json.save(folder .. "/tokenizer.json", tokenizers.sentencepiece())
    return "tokenizer.json", damage.json, function()
      local tokenizer = tp.tokenizer.load(folder)
      tokenizer:decode(tokenizer:encode("aé  a<s> 世\255"))
    end
  end,
  generation_config = function(folder)
    local model = tp.models.GPT(SIZES)
    model.generation_config = { eos_token_id = { 1, 2 }, temperature = 0.5, do_sample = true, num_beams = 1 }
    tp.models.save(folder, model)
    return "generation_config.json", damage.json, function() tp.models.load(folder) end
  end,
  gpt2 = model_reader("GPT"),
  llama = model_reader("Llama", { rope_scaling = { rope_type = "linear", factor = 2 } }),
  qwen3_moe = model_reader("Qwen3Moe", { experts = 2, hidden = 4, window = 2, rope_scaling = YARN }),
  gemma3 = model_reader("Gemma3", { hidden = 4 }),
  quantization_config = packed_reader("config.json", damage.json),
  packed = packed_reader("model.safetensors", damage.safetensors),
  calibration = function(folder)
    local model, ids = tp.models.GPT(SIZES), tp.arange(0, 4)
    tp.models.save(folder, tp.models.to_hif8(model, tp.models.calibrate(model, ids)))
    return "model.hif8.safetensors", damage.safetensors, function() tp.models.load(folder) end
  end,
  checkpoint = function(folder)
    local notes = { options = flags.remembered(flags.resolve({ data = "/text", model = "tiny", lr = 0.1 })) }
    local trained = run_parts()
    trained.model(tp.ones({ 1, 2 })):sum():backward()
    trained.optimizer:step()
    checkpoint.save(folder, trained, { step = 3, skipped = 1, notes = notes })
    return "checkpoint.safetensors", damage.safetensors, function()
      local parts = run_parts()
      assert(tp.optim.schedules[flags.resolve({ resume = folder }).schedule], "the schedule is unknown")
      local header = checkpoint.restore(folder, parts)
      assert(header.step % 1 == 0 and header.step >= 0 and header.skipped % 1 == 0, "the steps are not counts")
      parts.data:next()
    end
  end,
  log = function(folder)
    fs.write(folder .. "/log.jsonl", '{"step":1,"loss":2.5}\n{"step":2,"loss":null}\n{"step":3,"sample":"a"}\n')
    return "log.jsonl", damage.lines, function(path) Journal.open({ log = path, quiet = true }, 2):close() end
  end,
  shard = function(folder)
    local header = samples.pack("int32_t", { 20240801, 7, 3 }) .. ("\0"):rep(1012)
    fs.write(folder .. "/train.bin", header .. samples.pack("uint32_t", { 1, 70000, 2 }))
    return "train.bin", damage.words, function(path) tp.data.open(path):tokens() end
  end,
  idx = function(folder)
    fs.write(folder .. "/images", "\0\0\8\3\0\0\0\1\0\0\0\2\0\0\0\3abcdef")
    return "images", damage.words, tp.data.idx
  end,
  gzip = function(folder)
    fs.write(folder .. "/text", TEXT:rep(20))
    assert(select(2, support.run({ "gzip", "-n", folder .. "/text" })) == 0)
    return "text.gz", damage.bytes, read_text
  end,
  text = function(folder)
    fs.write(folder .. "/text", TEXT)
    return "text", damage.bytes, function(path)
      read_text(path, { encoding = ENCODINGS[math.random(#ENCODINGS + 1)] })
    end
  end,
  records = function(folder)
    fs.write(folder .. "/x.jsonl", '{"text": "a\\r\\nb", "id": 1}\n{"text": "\\ud83d\\ude00"}\n{"text": "é"}\n')
    return "x.jsonl", damage.lines, read_text
  end,
}
