-- Our GEMM against cuBLASLt, under sustained load: taper bench/gemm.lua [products] [fp8] [epilogues] [--tables]
-- It saves no winner.
local text = require "taper.internal.text"
local tp = require "taper"

local TOKENS, WIDTH = 32768, 768
-- Inputs and outputs, in widths.
local LAYERS = { { "qkv", 1, 3 }, { "out", 1, 1 }, { "up", 1, 4 }, { "down", 4, 1 } }

local wanted = {}
for _, word in ipairs(arg) do
  wanted[word] = true
end
local everything = not (wanted.products or wanted.fp8 or wanted.epilogues)
tp.set_default_device("cuda")
print(tp.cuda.properties().name .. ", cuBLASLt " .. tp.cuda.version("cublaslt"))

-- ---- Plain products ----

local function compare(problems)
  local rows = { { "product", "m", "n", "k", "cuBLASLt", "ours", "TFLOP/s", "of cuBLASLt", "config" } }
  for _, named in ipairs(problems) do
    local problem = named[2]
    local tuning = tp.gemm.tune(problem, { save = false, quiet = not wanted["--tables"] })
    local ours = tuning.timings[tuning.timings[1].config and 1 or 2]
    local config, library = assert(ours.config), tuning.library.seconds
    local tile, cluster = table.concat(config.tile, "x"), table.concat(config.cluster, "x")
    rows[#rows + 1] = {
      named[1],
      problem.m,
      problem.n,
      problem.k,
      text.time(library),
      text.time(ours.seconds),
      text.figure(ours.tflops),
      ("%.0f%%"):format(100 * library / ours.seconds),
      table.concat({ tile, cluster, config.schedule, config.tile_scheduler }, " "),
    }
  end
  print(text.grid("lrrrrrrrl", rows))
end

if everything or wanted.products then
  local problems = { { "square", { m = 8192, n = 8192, k = 8192 } } }
  for _, layer in ipairs(LAYERS) do
    local name, inputs, outputs = layer[1], layer[2] * WIDTH, layer[3] * WIDTH
    local weights = { m = outputs, n = inputs, k = TOKENS, a_layout = "column", b_layout = "row", out = "float32" }
    table.insert(problems, { name .. " forward", { m = TOKENS, n = outputs, k = inputs, bias = true } })
    table.insert(problems, { name .. " input gradient", { m = TOKENS, n = inputs, k = outputs, b_layout = "row" } })
    table.insert(problems, { name .. " weight gradient", weights })
  end
  compare(problems)
end

if everything or wanted.fp8 then
  local problems = {}
  for _, fast in ipairs({ false, true }) do
    local kind = fast and "e4m3, fast" or "e4m3"
    table.insert(problems, { kind, { m = 8192, n = 8192, k = 8192, a = "e4m3", fast_accumulation = fast } })
    table.insert(problems, { kind, { m = TOKENS, n = 4 * WIDTH, k = WIDTH, a = "e4m3", fast_accumulation = fast } })
  end
  compare(problems)
end

-- ---- Epilogues ----

local function seconds(step, inputs, calls)
  local start, stop = tp.cuda.Event(), tp.cuda.Event()
  local function call() step(unpack(inputs)) end
  start:record()
  for _ = 1, calls do
    tp.scope(call)
  end
  return start:elapsed_time(stop:record()) / 1e3 / calls
end

-- The same function compiled without and with epilogues, in turns. The first round only warms the card.
local function race(name, fn, inputs)
  local steps, totals, rounds = {}, { 0, 0 }, 3
  for i, fused in ipairs({ false, true }) do
    tp.gemm.set_epilogues(fused)
    tp.gemm.set_automatic(fused)
    steps[i] = tp.compile(fn)
    seconds(steps[i], inputs, 1)
  end
  for round = 0, rounds do
    for i, step in ipairs(steps) do
      totals[i] = totals[i] + seconds(step, inputs, 300) * math.min(round, 1) / rounds
    end
  end
  return { name, text.time(totals[1]), text.time(totals[2]), ("%.2fx"):format(totals[1] / totals[2]) }
end

local function forward(x, weight, bias)
  local hidden = tp.linear(x, weight, bias)
  return hidden, hidden:gelu({ approximate = "tanh" })
end

local function backward(grad, weight, hidden)
  local leaf = hidden:detach()
  leaf.requires_grad = true
  leaf:gelu({ approximate = "tanh" }):backward(grad:matmul(weight))
  return leaf.grad, leaf.grad:float():sum(1)
end

if everything or wanted.epilogues then
  local function random(...) return tp.randn({ ... }):bfloat16() end
  local x, hidden = random(TOKENS, WIDTH), random(TOKENS, 4 * WIDTH)
  print(text.grid("lrrr", {
    { "MLP product", "cuBLASLt and a kernel", "fused", "speed-up" },
    race("bias and GELU, both stored", forward, { x, random(4 * WIDTH, WIDTH) / WIDTH ^ 0.5, random(4 * WIDTH) }),
    race("GELU's gradient and the bias gradient", backward, { x, random(WIDTH, 4 * WIDTH) / WIDTH ^ 0.5, hidden }),
  }))
end
