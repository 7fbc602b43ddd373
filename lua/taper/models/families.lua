-- How Hugging Face spells the settings and the weights of each family of models.
local GPT = require "taper.models.gpt"
local Llama = require "taper.models.llama"

---@class taper.Setting
---@field [1] string the key in config.json
---@field [2]? string the key in the model's config; with none, only the default is supported
---@field alias? string another key for it, which wins
---@field default? any what transformers assumes
---@field values? table<string, string> where the two name a choice differently

---@class taper.Weight
---@field [1] string the name in the file, without ".weight" or ".bias"; %d is the layer, from 0
---@field [2] string the module's path; %d is the layer, from 1
---@field transposed? boolean
---@field rows? fun(config: table): integer for one of several parts of a packed weight, in order

---@class taper.Family
---@field class any
---@field model_type string
---@field architecture string
---@field prefix string of every name but the head's; files may leave it out
---@field settings taper.Setting[]
---@field weights taper.Weight[]
---@field ignored string[] patterns for the buffers that older files hold
---@field biased? string a pattern for the layers that have a bias in transformers even if they have none here
---@field read? fun(given: table, config: table): string? finishes the config, or says what is not supported
---@field write fun(config: table, written: table)

---@type taper.Family
local gpt2 = {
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
    {
      "activation_function",
      "activation",
      default = "gelu_new",
      values = {
        gelu_new = "gelu_tanh",
        gelu_pytorch_tanh = "gelu_tanh",
        gelu = "gelu",
        relu = "relu",
        silu = "silu",
        relu2 = "squared_relu",
      },
    },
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
    written.attn_pdrop = config.attention_dropout
  end,
}

local function head_size(config) return config.head_size or config.width / config.heads end
local function query_rows(config) return config.heads * head_size(config) end
local function key_rows(config) return config.kv_heads * head_size(config) end
local function hidden_rows(config) return config.hidden end

local ROPE_FIELDS = {
  default = {},
  linear = { "factor" },
  llama3 = { "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings" },
}

---transformers 5 keeps the base and the scaling together in rope_parameters.
local function read_rope(given, config)
  local rope = given.rope_scaling
  if not rope or type(rope) == "table" and not next(rope) then rope = given.rope_parameters or {} end
  if type(rope) ~= "table" then return "rope settings that are no object" end
  rope.original_max_position_embeddings = given.original_max_position_embeddings
    or rope.original_max_position_embeddings
    or config.context
  local kind = rope.rope_type or rope.type or "default"
  if not ROPE_FIELDS[kind] then return "the rope type " .. tostring(kind) end
  if (rope.partial_rotary_factor or 1) ~= 1 then return "partial_rotary_factor" end
  config.rope_base = rope.rope_theta or config.rope_base
  config.rope_scaling = kind ~= "default" and { rope_type = kind } or nil
  for _, field in ipairs(ROPE_FIELDS[kind]) do
    if type(rope[field]) ~= "number" then return ("%s rope without a %s"):format(kind, field) end
    config.rope_scaling[field] = rope[field]
  end
end

---@type taper.Family
local llama = {
  class = Llama,
  model_type = "llama",
  architecture = "LlamaForCausalLM",
  prefix = "model.",
  settings = {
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
    { "attention_bias", "bias", default = false },
    { "tie_word_embeddings", "tied", default = false },
    { "hidden_act", "activation", default = "silu", values = { silu = "swiglu" } },
    { "partial_rotary_factor", default = 1 },
    { "rope_interleaved", default = false },
  },
  weights = {
    { "embed_tokens", "embed" },
    { "layers.%d.input_layernorm", "blocks.%d.norm" },
    { "layers.%d.self_attn.q_proj", "blocks.%d.attention.qkv", rows = query_rows },
    { "layers.%d.self_attn.k_proj", "blocks.%d.attention.qkv", rows = key_rows },
    { "layers.%d.self_attn.v_proj", "blocks.%d.attention.qkv", rows = key_rows },
    { "layers.%d.self_attn.o_proj", "blocks.%d.attention.out" },
    { "layers.%d.post_attention_layernorm", "blocks.%d.mlp.norm" },
    { "layers.%d.mlp.gate_proj", "blocks.%d.mlp.up", rows = hidden_rows },
    { "layers.%d.mlp.up_proj", "blocks.%d.mlp.up", rows = hidden_rows },
    { "layers.%d.mlp.down_proj", "blocks.%d.mlp.down" },
    { "norm", "norm" },
  },
  ignored = { "%.rotary_emb%.inv_freq$" },
  read = function(given, config)
    if (given.mlp_bias or false) ~= config.bias then return "an mlp_bias that differs from attention_bias" end
    return read_rope(given, config)
  end,
  write = function(config, written)
    written.mlp_bias, written.rope_scaling = config.bias, config.rope_scaling
    written.attention_dropout = config.attention_dropout
  end,
}

---By config.json's model_type.
---@type table<string, taper.Family>
return { gpt2 = gpt2, llama = llama }
