-- The cases, with their peers and targets.

---`precision` is Taper's and `peer.precision` PyTorch's. `speedup` is the target against the fastest of `peer.modes`,
---and `tolerance` how far each of the first losses may be from the peer's, relatively. `memory` is the most of
---the peer's peak, `near` the most of another case's time and perhaps of its peak, and `over` the most milliseconds
---beyond another's. An `aim` is a target that Taper does not promise. `group` names the case's groups, with spaces
---between them; by default that is its kind. A group holds the cases that its own are compared with.
---A `short` step is one in which the host's time may count, and a `large` one takes over half of the GPU's memory.
---`lr` replaces AdamW's usual rate on both sides.
local function training(name, model, preset, precision, peer, speedup)
  return { name = name, kind = "training", device = "cuda", model = model, preset = preset, precision = precision,
    peer = peer, speedup = speedup, tolerance = 0.01, short = preset == "tiny" or preset == "small",
    large = preset == "billion" }
end

local function with(case, fields)
  for key, value in pairs(fields) do
    case[key] = value
  end
  return case
end

local function peer(precision, ...) return { precision = precision, modes = { ... } } end

local COMPILED, GRAPH, FP8 = peer("bf16", "reduce-overhead", "graph"), peer("bf16", "graph"), peer("fp8", "graph")

local cases = {
  with(training("gpt2", "gpt", "gpt2", "bf16", COMPILED, 1.2), { memory = 1 }),
  with(training("gpt2_lean", "gpt", "gpt2", "bf16", COMPILED),
    { variant = "lean", aim = true, memory = 0.6, near = { "gpt2", 1.1 } }),
  training("gpt2_eager", "gpt", "gpt2", "bf16", peer("bf16", "eager"), 1),
  with(training("gpt2_fp8", "gpt", "gpt2", "fp8-delayed", FP8, 1.3), { beats = "gpt2" }),
  with(training("gpt2_fp8_head", "gpt", "gpt2", "fp8-delayed", COMPILED, 1.5), { variant = "head", aim = true }),
  training("gpt2_fp8_current", "gpt", "gpt2", "fp8-current", FP8),
  training("gpt2_hif8", "gpt", "gpt2", "hif8", peer("hif8", "graph"), 1.15),
  training("llama", "llama", "124m", "bf16", COMPILED, 1.05),
  with(training("resnet", "resnet", "18", "bf16", COMPILED, 1), { memory = 1.1 }),
  with(training("resnet_hif8", "resnet", "18", "hif8", peer("bf16")), { near = { "resnet", 1.2 } }),
  training("tiny", "gpt", "tiny", "bf16", GRAPH, 1.2),
}

local function add(group, list)
  for _, case in ipairs(list) do
    cases[#cases + 1] = with(case, { group = case.group or group })
  end
end

---A model in bf16 and under each recipe, given as {suffix, precision, time, peak, ...}.
local function add_recipes(group, baseline, recipes)
  add(group, { baseline })
  for _, recipe in ipairs(recipes) do
    local suffix, precision, time, peak = unpack(recipe)
    local case = training(baseline.name .. "_" .. suffix, baseline.model, baseline.preset, precision, recipe.peer)
    case.near, case.variant, case.aim = { baseline.name, time, peak }, recipe.variant, recipe.aim
    add(group, { case })
  end
end

local modern = with(training("modern", "modern", "modern", "bf16", GRAPH, 1.2), { group = "recipes workloads" })
add_recipes("recipes", modern, {
  { "fp8_block", "fp8-block", 1, 1 },
  { "mxfp8", "mxfp8", 1.15, 1 },
  { "mxfp4", "mxfp4", 1.15, 1, peer = peer("mxfp4", "graph") },
  { "nvfp4", "nvfp4", 1.25, 1 },
  { "hif4", "hif4", 1.25, 1 },
  { "user", "mxfp4", 1.25, 1, variant = "user" },
  { "mxfp4_packed", "mxfp4", 1.25, 0.7, variant = "packed", aim = true },
  { "mxfp4_fp8", "mxfp4", 1, 1, variant = "fp8_products", aim = true },
})
add_recipes("recipes", training("small", "gpt", "small", "bf16"),
  { { "mxfp8", "mxfp8", 1.35 }, { "mxfp4", "mxfp4", 1.35 } })

add("workloads", {
  training("packed", "modern", "packed", "bf16", GRAPH, 1.15),
  with(training("muon", "modern", "modern", "bf16", GRAPH), { optimizer = "muon", over = { "modern", 3 } }),
  training("experts", "llama", "experts", "bf16", GRAPH, 1.25),
  with(training("experts_fp8", "llama", "experts", "fp8", GRAPH), { near = { "experts", 0.909 } }),
  with(training("experts_skewed", "llama", "skewed", "bf16", GRAPH), { near = { "experts", 1.1 } }),
})

add_recipes("large", training("billion", "llama", "billion", "bf16", GRAPH, 1.12),
  { { "fp8_block", "fp8-block", 0.88, 1 } })
-- At the usual rate this model's loss climbs for several steps, and two FP8 runs that round differently drift apart.
local function billion8(name, against, speedup, fields)
  return with(with(training(name, "llama", "billion", "fp8", against, speedup), { lr = 1e-4 }), fields)
end
add("large", {
  billion8("billion8", FP8, 1.28, { memory = 0.95 }),
  billion8("billion8_torchao", peer("torchao", "graph"), 1.28, { memory = 0.95 }),
  billion8("billion8_state", FP8, nil, { variant = "state", aim = true, memory = 0.6 }),
  billion8("billion8_delayed", nil, nil, { precision = "fp8-delayed", over = { "billion8" } }),
  billion8("billion8_ahead", nil, nil,
    { precision = "fp8-delayed", variant = "delay_weights", over = { "billion8_delayed" } }),
})

-- No target: these show whether the gains hold at other sizes.
add("shapes", {
  training("other", "llama", "other", "bf16", GRAPH),
  training("other_fp8", "llama", "other", "fp8", FP8),
  with(training("other_muon", "llama", "other", "bf16", GRAPH), { optimizer = "muon", over = { "other" } }),
  training("other_experts", "llama", "other_experts", "bf16", GRAPH),
  with(training("other_experts_fp8", "llama", "other_experts", "fp8"), { over = { "other_experts" } }),
  with(training("other_experts_skewed", "llama", "other_skewed", "bf16"), { over = { "other_experts" } }),
})

-- The bytes of a token are the model's weights, so its share of copy is that of reading them once.
for _, case in ipairs({
  { name = "decode", copy_share = 0.65 },
  { name = "decode_other", copy_share = 0.65, aim = true },
  { name = "decode_sampled", over = { "decode" } },
  { name = "decode_long", over = { "decode" } },
  { name = "decode_long_mxfp8", over = { "decode_long" } },
  { name = "decode_long_mxfp4", over = { "decode_long" } },
}) do
  cases[#cases + 1] = with(case, { kind = "decode", device = "cuda", group = "generation" })
end

for name in ([[bias_gelu bias_dropout_add lstm_cell residual_layernorm softmax column_sum transpose_add round_hif8
  cross_entropy hif8_encode hif8_decode unscale_gpt2]]):gmatch("%S+") do
  cases[#cases + 1] = { name = name, kind = "kernels", device = "cuda", copy_share = 0.9 }
end

---The cases of one `list` share a worker on each side. Those with the same `mean` also have a target together.
local function add_attention(name, list, fields)
  cases[#cases + 1] = with({ name = "attention_" .. name, kind = "attention", list = list, device = "cuda" }, fields)
end

local AGAINST_FLEX = { name = "attention_mean", count = 20, speedup = 1.1 }
for variant in ("window documents prefix alibi softcap"):gmatch("%S+") do
  for _, sizes in ipairs({ "64_2k", "64_8k", "128_2k", "128_8k" }) do
    add_attention(variant .. "_" .. sizes, "attention_" .. variant, { speedup = 0.9, mean = AGAINST_FLEX })
  end
end
add_attention("causal_128_4k", "attention_plain", { speedup = 0.9 }) -- on Taper's own kernels, against cuDNN's
add_attention("hif8_causal_128_4k", "attention_plain", { near = { "attention_causal_128_4k", 1.4 } })
add_attention("mxfp4_causal_128_4k", "attention_plain", { near = { "attention_causal_128_4k", 1.4 } })
add_attention("forward_128_8k", "attention_plain", {})
add_attention("fp8_forward_128_8k", "attention_plain", { near = { "attention_forward_128_8k", 1 / 1.25 } })

for op in ("cholesky triangular solve inv qr eigh svd"):gmatch("%S+") do
  for _, sizes in ipairs({ "1x1024", "8x256", "512x16", "1x512_cpu", "512x16_cpu" }) do
    local device = sizes:match("cpu") or "cuda"
    cases[#cases + 1] = { name = ("linalg_%s_%s"):format(op, sizes), kind = "linalg", device = device, speedup = 0.9 }
  end
end

for _, case in ipairs({
  { name = "scan_gated", kind = "kernels", device = "cuda", copy_share = 0.7 },
  { name = "scan_gated_wide", kind = "kernels", device = "cuda", copy_share = 0.7 },
  { name = "unscale_small", kind = "kernels", device = "cuda", speedup = 20, aim = true },
  { name = "eager_op", kind = "kernels", device = "cuda", over_launch_ms = 0.0015 },
  with(training("startup", "gpt", "gpt2", "bf16"), { kind = "startup", cold_s = 12, warm_s = 3 }),
  with(training("tiny_cpu", "gpt", "tiny", "fp32", peer("fp32", "eager"), 1), { device = "cpu", tolerance = 0.001 }),
  with(training("tiny_cpu_bf16", "gpt", "tiny", "bf16"), { device = "cpu" }),
  with(training("tiny_cpu_mxfp4", "gpt", "tiny", "mxfp4"), { device = "cpu", near = { "tiny_cpu_bf16", 2 } }),
}) do
  cases[#cases + 1] = case
end

return cases
