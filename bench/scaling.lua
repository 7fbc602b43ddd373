-- usage: taper bench/scaling.lua [CASE...]
-- Processor time and memory at a usual size and at ten times that, each in a process of its own. Linear work gives
-- ratios near 10 or below.
local grid = require("taper.internal.text").grid
local support = require "spec.support"
local tokenizers = require "spec.tokenizer.samples"
local tp = require "taper"
local usage = require "bench.usage"

local nn = tp.nn

local RUNS = 3

local function traced(fn, ...)
  local compiled, given = tp.compile(fn), { ... }
  return function() compiled:variant(unpack(given)) end
end

local function chain(x, steps)
  for _ = 1, steps do
    x = x:sin() * x
  end
  return x
end

local function ones(count, options)
  local list = {}
  for i = 1, count do
    list[i] = tp.ones({ 64 }, options)
  end
  return list
end

local function named(list)
  local map = {}
  for i, x in ipairs(list) do
    map["blocks." .. i .. ".weight"] = x
  end
  return map
end

local function word_encoder(unit, bytes)
  local merges, token = { { "a", "b" }, { " ", " " } }, "ab"
  for i = 3, 8 do
    merges[i], token = { token, token }, token .. token
  end
  local tokenizer, text = tokenizers.load(tokenizers.definition(merges)), unit:rep(bytes / #unit)
  return function() tokenizer:encode_tensor(text) end
end

local function opener(name, line, bytes)
  local path = support.folder() .. "/" .. name
  local file = tp.fs.open(path, "wb")
  for i = 1, bytes / #line:format(1) do
    file:write(line:format(i))
  end
  file:close()
  return function() tp.data.open(path) end
end

-- Each has a name, the usual size and its unit, and a function that prepares the work and gives it.
local CASES = {
  { "compile-model", 24, "layers", function(layers)
    local model = tp.models.GPT({ vocab = 64, context = 16, layers = layers, width = 32, heads = 2 })
    local optimizer = tp.optim.AdamW(model:parameters())
    return traced(function(ids)
      nn.cross_entropy(model(ids), ids):backward()
      nn.clip_grad_norm_(model:parameters(), 1)
      optimizer:step()
      optimizer:zero_grad()
    end, tp.zeros({ 2, 16 }, { dtype = "int64" }))
  end },
  { "compile-chain", 10000, "ops", function(ops)
    return traced(function(x) chain(x, ops / 2):sum():backward() end, tp.ones({ 64 }, { requires_grad = true }))
  end },
  { "compile-fan", 5000, "readers", function(readers)
    return traced(function(x)
      local shared, results = x:softmax(1), {}
      for i = 1, readers do
        results[i] = shared * i
      end
      return results
    end, tp.ones({ 64 }))
  end },
  { "compile-cat", 2000, "tensors", function(count)
    return traced(function(list) tp.cat(list):exp():sum():backward() end, ones(count, { requires_grad = true }))
  end },
  { "compile-states", 2000, "results", function(count)
    return traced(function(x)
      local states = {}
      for i = 1, count do
        states[i] = (states[i - 1] or x):sin()
      end
      return states
    end, tp.ones({ 64 }, { requires_grad = true }))
  end },
  { "compile-rows", 2000, "views", function(count)
    local step, rows = tp.compile(function(list)
      for _, row in ipairs(list) do
        row:mul_(0.5)
      end
    end), tp.ones({ count, 64 }):unbind(1)
    return function() step(rows) end
  end },
  { "tape-chain", 20000, "ops", function(ops)
    local x = tp.ones({ 4 }, { requires_grad = true })
    return function() chain(x, ops / 2):sum():backward() end
  end },
  { "tape-fan", 10000, "leaves", function(count)
    local leaves = ones(count, { requires_grad = true })
    return function() tp.grad(tp.stack(leaves):sum(), leaves) end
  end },
  { "modules", 1000, "layers", function(count)
    return function()
      local model = nn.Sequential()
      for _ = 1, count do
        model:append(nn.Linear(2, 2))
      end
      model:load_state_dict(model:state_dict())
    end
  end },
  { "save", 2000, "tensors", function(count)
    local tensors, path = named(ones(count)), support.folder() .. "/x.safetensors"
    return function() tp.save(path, tensors) end
  end },
  { "load", 2000, "tensors", function(count)
    local path = support.folder() .. "/x.safetensors"
    tp.save(path, named(ones(count)))
    return function() tp.load(path) end
  end },
  { "text", 1e7, "bytes", function(bytes) return opener("x.txt", "Café crème, line %08d\r\n", bytes) end },
  { "records", 2e6, "bytes", function(bytes) return opener("x.jsonl", '{"text": "Café crème %08d"}\n', bytes) end },
  { "word", 1e6, "bytes", function(bytes) return word_encoder("ab", bytes) end },
  { "spaces", 1e6, "bytes", function(bytes) return word_encoder(" ", bytes) end },
}

local function measure(case, size)
  local work = case[4](size)
  collectgarbage()
  local before, started = usage.reset_peak(), os.clock()
  work()
  print(os.clock() - started, usage.peak_bytes() - before)
end

---The least of a few runs, the first of which may compile kernels.
local function least(index, size)
  local seconds, bytes = math.huge, math.huge
  for _ = 1, RUNS do
    local output, status = support.taper(arg[0], "--measure", index, size)
    assert(status == 0, output)
    local own_seconds, own_bytes = output:match("(%S+)\t(%S+)\n$")
    seconds, bytes = math.min(seconds, tonumber(own_seconds)), math.min(bytes, tonumber(own_bytes))
  end
  return seconds, bytes / 2 ^ 20
end

local names, chosen = {}, {}
for i, case in ipairs(CASES) do
  names[i] = case[1]
end
local parser = require("argparse")("bench/scaling.lua", "Measures time and memory at one and at ten times a size.")
parser:argument("cases", "All by default."):args("*"):choices(names)
parser:option("--measure"):args(2):convert(tonumber):hidden(true)
local given = parser:parse(arg)

if given.measure then
  measure(CASES[given.measure[1]], given.measure[2])
  return support.clean_up()
end
for _, name in ipairs(given.cases[1] and given.cases or names) do
  chosen[name] = true
end
local rows = { { "name", "usual size", "", "seconds", "at 10x", "ratio", "MiB", "at 10x", "ratio" } }
for index, case in ipairs(CASES) do
  if chosen[case[1]] then
    local usual, tenfold = { least(index, case[2]) }, { least(index, 10 * case[2]) }
    local row = { case[1], ("%d"):format(case[2]), case[3] }
    for i, format in ipairs({ "%.3f", "%.1f" }) do
      row[#row + 1], row[#row + 2], row[#row + 3] =
        format:format(usual[i]), format:format(tenfold[i]), ("%.1f"):format(tenfold[i] / usual[i])
    end
    rows[#rows + 1] = row
  end
end
print(grid("lrlrrrrrr", rows))
