-- The families of published models. Each is the decoder with some settings, and Hugging Face's names for those and for
-- its weights.
local GPT = require "taper.models.gpt"
local Llama = require "taper.models.llama"
local arguments = require "taper.internal.arguments"

---@class taper.Setting
---@field [1] string the key in config.json
---@field [2]? string the key in the model's config; with none, only the default is supported
---@field alias? string another key for it, which wins
---@field default? any what transformers assumes where the key is absent
---@field values? table<string, string> where the two name a choice differently

---@class taper.Weight
---@field [1] string the name in the file, without ".weight" or ".bias"; %d is the layer and then the expert, from 0
---@field [2] string the module's path; %d is the layer, from 1
---@field transposed? boolean
---@field rows? fun(config: table): integer for one of several parts of a fused weight, in order

---@class taper.Family
---@field class any
---@field model_type string
---@field architecture string
---@field prefix string of every name but the head's; files may leave it out
---@field settings taper.Setting[]
---@field weights taper.Weight[]
---@field ignored string[] patterns for tensors that files hold and the model does not need
---@field biased? string a pattern for the layers that have a bias in transformers even if they have none here
---@field read? fun(given: table, config: table) finishes the config
---@field write? fun(config: table, written: table) finishes config.json

---@type table<string, taper.Family>
local families = {}

families.gpt2 = {
  class = GPT,
  model_type = "gpt2",
  architecture = "GPT2LMHeadModel",
  prefix = "transformer.",
  settings = {
    { "vocab_size", "vocab", default = 50257 },
    { "n_positions", "context", default = 1024, alias = "max_position_embeddings" },
    { "n_layer", "layers", default = 12, alias = "num_hidden_layers" },
    { "n_embd", "width", default = 768, alias = "hidden_size" },
    { "n_head", "heads", default = 12, alias = "num_attention_heads" },
    { "n_inner", "hidden" },
    { "layer_norm_epsilon", "eps", default = 1e-5 },
    { "tie_word_embeddings", "tied", default = true },
    { "activation_function", "activation", default = "gelu_new", values = {
      gelu_new = "gelu_tanh", gelu_pytorch_tanh = "gelu_tanh", gelu = "gelu", relu = "relu", silu = "silu",
      relu2 = "squared_relu",
    } },
    { "scale_attn_weights", default = true },
    { "scale_attn_by_inverse_layer_idx", default = false },
    { "add_cross_attention", default = false },
  },
  weights = {
    { "wte", "embed" },
    { "wpe", "positions" },
    { "h.%d.ln_1", "blocks.%d.norm" },
    { "h.%d.attn.c_attn", "blocks.%d.attention.qkv", transposed = true },
    { "h.%d.attn.c_proj", "blocks.%d.attention.out", transposed = true },
    { "h.%d.ln_2", "blocks.%d.mlp.norm" },
    { "h.%d.mlp.c_fc", "blocks.%d.mlp.up", transposed = true },
    { "h.%d.mlp.c_proj", "blocks.%d.mlp.down", transposed = true },
    { "ln_f", "norm" },
  },
  ignored = { "%.attn%.bias$", "%.attn%.masked_bias$" },
  biased = "^[hl][.n]", -- h.* and ln_f
  write = function(config, written)
    written.embd_pdrop, written.resid_pdrop = config.dropout, config.dropout
    written.attn_pdrop, written.attention_dropout = config.attention_dropout, nil
  end,
}

-- ---- What the descendants of Llama share ----

local GATED = { silu = "swiglu", swish = "swiglu", gelu_pytorch_tanh = "geglu_tanh" }

local SETTINGS = {
  { "vocab_size", "vocab", default = 32000 },
  { "max_position_embeddings", "context", default = 2048 },
  { "num_hidden_layers", "layers", default = 32 },
  { "hidden_size", "width", default = 4096 },
  { "num_attention_heads", "heads", default = 32 },
  { "num_key_value_heads", "kv_heads" },
  { "head_dim", "head_size" },
  { "intermediate_size", "hidden", default = 11008 },
  { "rms_norm_eps", "eps", default = 1e-6 },
  { "rope_theta", "rope_base", default = 10000 },
  { "tie_word_embeddings", "tied", default = false },
  { "partial_rotary_factor", default = 1 },
  { "rope_interleaved", default = false },
}
local ACTIVATION = { "hidden_act", "activation", default = "silu", values = GATED }
local ATTENTION_BIAS = { "attention_bias", "attention_bias", default = false }
local WINDOW = { "sliding_window", "window", default = 4096 }

local function head_size(config) return config.head_size or config.width / config.heads end
local function query_rows(config) return config.heads * head_size(config) end
local function key_rows(config) return config.kv_heads * head_size(config) end
local function hidden_rows(config) return config.hidden end
local function expert_rows(config) return config.expert_hidden end

---A model has only some of these.
local WEIGHTS = {
  { "embed_tokens", "embed" },
  { "layers.%d.input_layernorm", "blocks.%d.norm" },
  { "layers.%d.self_attn.q_proj", "blocks.%d.attention.qkv", rows = query_rows },
  { "layers.%d.self_attn.k_proj", "blocks.%d.attention.qkv", rows = key_rows },
  { "layers.%d.self_attn.v_proj", "blocks.%d.attention.qkv", rows = key_rows },
  { "layers.%d.self_attn.o_proj", "blocks.%d.attention.out" },
  { "layers.%d.self_attn.q_norm", "blocks.%d.attention.q_norm" },
  { "layers.%d.self_attn.k_norm", "blocks.%d.attention.k_norm" },
  { "layers.%d.mlp.gate_proj", "blocks.%d.mlp.up", rows = hidden_rows },
  { "layers.%d.mlp.up_proj", "blocks.%d.mlp.up", rows = hidden_rows },
  { "layers.%d.mlp.down_proj", "blocks.%d.mlp.down" },
  { "norm", "norm" },
}
local NORMS_BEFORE = {
  { "layers.%d.post_attention_layernorm", "blocks.%d.mlp.norm" },
  { "layers.%d.post_attention_layernorm", "blocks.%d.experts_norm" },
}
local NORMS_AFTER = {
  { "layers.%d.post_attention_layernorm", "blocks.%d.attention_out_norm" },
  { "layers.%d.pre_feedforward_layernorm", "blocks.%d.mlp.norm" },
  { "layers.%d.post_feedforward_layernorm", "blocks.%d.mlp_out_norm" },
}

local function expert_weights(block, gate, up, down)
  return {
    { "layers.%d." .. block .. ".gate", "blocks.%d.experts.router" },
    { "layers.%d." .. block .. ".experts.%d." .. gate, "blocks.%d.experts.up", rows = expert_rows },
    { "layers.%d." .. block .. ".experts.%d." .. up, "blocks.%d.experts.up", rows = expert_rows },
    { "layers.%d." .. block .. ".experts.%d." .. down, "blocks.%d.experts.down" },
  }
end

local function joined(...)
  local all = {}
  for _, list in ipairs({ ... }) do
    table.move(list, 1, #list, #all + 1, all)
  end
  return all
end

---Registers a family. `config` is what its class changes in Llama's, `defaults` what transformers assumes where that
---differs from SETTINGS, and `settings` and `weights` come on top of the shared ones.
local function like_llama(model_type, name, family)
  local class = name == "Llama" and Llama or Llama:extend(name)
  class.defaults = arguments.merged(Llama.defaults, family.config)
  local settings = joined(SETTINGS, family.settings)
  for i, setting in ipairs(settings) do
    settings[i] = arguments.merged(setting, { default = (family.defaults or {})[setting[1]] })
  end
  families[model_type] = arguments.merged(family, {
    class = class, model_type = model_type, architecture = name .. "ForCausalLM", prefix = "model.",
    settings = settings,
    weights = joined(WEIGHTS, class.defaults.norm_place and NORMS_AFTER or NORMS_BEFORE, family.weights),
    ignored = { "%.rotary_emb%.inv_freq$", "^vision_tower%.", "^multi_modal_projector%." },
  })
end

---Reads which layers have the window from layer_types, or else from `rule(layer)`.
local function read_layer_types(given, config, rule)
  local windowed, types = {}, given.layer_types
  if types and (type(types) ~= "table" or #types ~= config.layers) then error("layer_types must name each layer", 0) end
  for layer, kind in ipairs(types or {}) do
    windowed[layer] = kind == "sliding_attention"
    if not windowed[layer] and kind ~= "full_attention" then
      error(("%s in layer_types is not supported"):format(arguments.describe(kind)), 0)
    end
  end
  config.windowed = config.window and (types and windowed or rule)
end

local function write_layer_types(config, written)
  written.layer_types = {}
  for layer = 1, config.layers do
    written.layer_types[layer] = config.window and config.windowed[layer] and "sliding_attention" or "full_attention"
  end
end

local function count(given, key, default) return arguments.integer(key, "it", given[key] or default) end

local function read_qwen_window(given, config)
  local full = count(given, "max_window_layers", 28)
  config.window = given.use_sliding_window and config.window or nil
  read_layer_types(given, config, function(layer) return layer > full end)
end

local function write_qwen_window(config, written)
  written.use_sliding_window = config.window ~= nil
  write_layer_types(config, written)
end

-- ---- The families ----

local QWEN =
  { vocab_size = 151936, intermediate_size = 22016, num_key_value_heads = 32, max_position_embeddings = 32768 }
local MISTRAL = { intermediate_size = 14336, num_key_value_heads = 8, max_position_embeddings = 131072 }

like_llama("llama", "Llama", {
  settings = { ACTIVATION, ATTENTION_BIAS, { "mlp_bias", "bias", default = false } },
})

like_llama("mistral", "Mistral", {
  defaults = MISTRAL,
  settings = { ACTIVATION, WINDOW },
  read = read_layer_types,
  write = function(config, written) -- layer_types makes transformers take it for a Ministral, so only if need be
    for _, on in ipairs(config.windowed or {}) do
      if not on then return write_layer_types(config, written) end
    end
  end,
})

like_llama("qwen2", "Qwen2", {
  config = { attention_bias = true, out_bias = false },
  defaults = QWEN,
  settings = { ACTIVATION, WINDOW },
  read = read_qwen_window,
  write = write_qwen_window,
})

like_llama("qwen3", "Qwen3", {
  config = { qk_norm = "head" },
  defaults = arguments.merged(QWEN, { head_dim = 128 }),
  settings = { ACTIVATION, ATTENTION_BIAS, WINDOW },
  read = read_qwen_window,
  write = write_qwen_window,
})

like_llama("olmo2", "Olmo2", {
  config = { qk_norm = "all", norm_place = "after" },
  defaults = { vocab_size = 50304, rms_norm_eps = 1e-5 },
  settings = { ACTIVATION, ATTENTION_BIAS },
})

like_llama("gemma3_text", "Gemma3", {
  config = {
    norm = "offset_rms", norm_place = "both", qk_norm = "head", activation = "geglu_tanh", scale_embedding = true,
    rope_base = 1e6, window_rope_base = 1e4, window = 4096, windowed = function(layer) return layer % 6 ~= 0 end,
  },
  defaults = {
    vocab_size = 262208, hidden_size = 2304, intermediate_size = 9216, num_hidden_layers = 26, num_attention_heads = 8,
    num_key_value_heads = 4, head_dim = 256, max_position_embeddings = 131072, rope_theta = 1e6,
    tie_word_embeddings = true,
  },
  settings = {
    ATTENTION_BIAS,
    WINDOW,
    { "hidden_activation", "activation", default = "gelu_pytorch_tanh", values = GATED },
    { "rope_local_base_freq", "window_rope_base", default = 1e4 },
    { "final_logit_softcapping", "softcap" },
    { "attn_logit_softcapping" },
    { "use_bidirectional_attention", default = false },
  },
  read = function(given, config)
    local period = count(given, "sliding_window_pattern", 6)
    config.attention_scale = count(given, "query_pre_attn_scalar", 256) ^ -0.5
    read_layer_types(given, config, function(layer) return layer % period ~= 0 end)
  end,
  write = function(config, written)
    written.query_pre_attn_scalar = math.floor(config.attention_scale ^ -2 + 0.5)
    write_layer_types(config, written)
  end,
})

like_llama("mixtral", "Mixtral", {
  config = { experts = 8, active = 2 },
  defaults = arguments.merged(MISTRAL, { rms_norm_eps = 1e-5, rope_theta = 1e6 }),
  settings = {
    ACTIVATION,
    { "sliding_window", "window" },
    { "num_local_experts", "experts", default = 8, alias = "num_experts" },
    { "num_experts_per_tok", "active", default = 2 },
  },
  weights = expert_weights("block_sparse_moe", "w1", "w3", "w2"),
})

like_llama("qwen3_moe", "Qwen3Moe", {
  config = { qk_norm = "head", experts = 8, active = 2 },
  defaults = arguments.merged(QWEN, {
    hidden_size = 2048, intermediate_size = 6144, num_hidden_layers = 24, num_key_value_heads = 4,
  }),
  settings = {
    ACTIVATION,
    ATTENTION_BIAS,
    WINDOW,
    { "num_experts", "experts", default = 128, alias = "num_local_experts" },
    { "num_experts_per_tok", "active", default = 8 },
    { "moe_intermediate_size", "expert_hidden", default = 768 },
    { "norm_topk_prob", "normalize_experts", default = false },
  },
  weights = expert_weights("mlp", "gate_proj", "up_proj", "down_proj"),
  read = function(given, config)
    local step, dense = count(given, "decoder_sparse_step", 1), {}
    for i = 1, arguments.list("mlp_only_layers", "it", given.mlp_only_layers or {}) do
      dense[arguments.integer("mlp_only_layers", "each", given.mlp_only_layers[i]) + 1] = true
    end
    config.window = given.use_sliding_window and config.window or nil
    config.sparse = function(layer) return layer % step == 0 and not dense[layer] end
  end,
  write = function(config, written)
    written.use_sliding_window = config.window ~= nil
    for layer, sparse in ipairs(config.sparse) do
      if not sparse then written.mlp_only_layers = joined(written.mlp_only_layers or {}, { layer - 1 }) end
    end
  end,
})

return families
