-- What --model names: a preset, or a Lua file with a model of the user's own.
local GPT = require "taper.models.gpt"
local Llama = require "taper.models.llama"
local Modern = require "taper.models.modern"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local families = require "taper.models.families"
local flags = require "taper.lab.flags"
local members = require "taper.nn.members"
local stats = require "taper.internal.stats"

local merged, raise = arguments.merged, core.raise

local architectures = {}

local function preset(class, size, lr, warmup)
  local config = class.presets[size]
  return { class = class, config = config, lr = lr, warmup = warmup, batch = class.batch_sizes[size] }
end

---Llama's blocks, with `active` of so many `experts` in the place of each MLP.
local function with_experts(config, batch, lr, warmup)
  local balanced = { balance_loss = 0.01, router_z_loss = 0.001 }
  return { class = families.mixtral.class, config = config, lr = lr, warmup = warmup, batch = batch, losses = balanced }
end

local PRESETS = {
  tiny = preset(GPT, "tiny", 2e-3, 20),
  small = preset(GPT, "small", 1e-3, 100),
  gpt2 = preset(GPT, "gpt2", 6e-4, 100),
  ["llama-tiny"] = preset(Llama, "tiny", 2e-3, 20),
  ["llama-small"] = preset(Llama, "small", 1e-3, 100),
  ["llama-124m"] = preset(Llama, "124m", 6e-4, 100),
  modern = preset(Modern, "modern", 6e-4, 100),
  ["experts-tiny"] = with_experts(merged(Llama.presets.tiny, { hidden = 192, experts = 8, active = 2 }), 16, 2e-3, 20),
  ["experts-small"] =
    with_experts(merged(Llama.presets.small, { hidden = 256, experts = 16, active = 4 }), 64, 1e-3, 100),
  ["experts-500m"] = with_experts(
    { vocab = 50304, context = 2048, layers = 8, width = 1024, heads = 8, hidden = 512, experts = 32, active = 4 },
    16, 6e-4, 100),
}

---The preset of that name: its `config`, and the `lr`, `warmup`, `batch` and routers' `losses` that suit it. A file
---gets those of "tiny".
---@param name string
---@return table
function architectures.preset(name)
  if flags.is_file(name) then return PRESETS.tiny end
  local known = table.concat(arguments.sorted_keys(PRESETS), ", ")
  return PRESETS[name] or raise("unknown model %q (known: %s, or a .lua file)", name, known)
end

local function from_preset(options, vocab)
  local chosen = architectures.preset(options.model)
  local config = merged(chosen.config, { context = options.length, dropout = options.dropout })
  config.vocab, config.recompute = options.vocab or math.max(vocab(), config.vocab), options.recompute
  config.layers, config.heads = options.layers or config.layers, options.heads or config.heads
  if options.width and options.width ~= config.width then
    local scaled = config.experts and math.ceil(config.hidden * options.width / config.width / 16) * 16
    config.width, config.hidden = options.width, scaled
  end
  config.kv_heads = config.kv_heads and stats.common_divisor(config.kv_heads, config.heads)
  return { model = chosen.class(config) }
end

-- The options that a model's file can read.
local VISIBLE = { "length", "batch", "layers", "width", "heads", "dropout", "recompute", "seed", "steps", "data" }

---The options as the file sees them. `read` notes which it has looked at, so that the rest can be refused.
local function watched(options, vocab, read)
  local visible = {}
  for _, key in ipairs(VISIBLE) do
    visible[key] = options[key]
  end
  return setmetatable({}, {
    __index = function(_, key)
      read[key] = true
      if key == "vocab" then visible.vocab = visible.vocab or options.vocab or vocab() end
      return visible[key]
    end,
  })
end

local function is_maker(value)
  local meta = type(value) == "table" and not members.is_module(value) and getmetatable(value)
  return type(value) == "function" or meta and meta.__call
end

local ANY = arguments.OPTIONAL
local PARTS = { model = ANY, objective = ANY, loss = ANY, count = ANY, data = ANY, validation = ANY }

local function from_file(options, vocab)
  local path, read = options.model, {}
  local view, made = watched(options, vocab, read), flags.run_file(path)
  if is_maker(made) then made = made(view) end
  local parts = type(made) == "table" and not members.is_module(made) and arguments.options(path, made, PARTS)
    or { model = made }
  for _, key in ipairs({ "model", "data", "validation" }) do
    if is_maker(parts[key]) then parts[key] = parts[key](view) end
  end
  if not members.is_module(parts.model) then
    raise("%s must return a function from the options to a module, or to a table with one in `model`; it gave %s",
      path, arguments.describe(parts.model))
  end
  parts.read = read
  return parts
end

---A model, and from a file perhaps what it trains on.
---@class taper.lab.Parts
---@field model taper.nn.Module
---@field objective? function this and the next four are as in tp.train.fit
---@field loss? function
---@field count? function
---@field data? table
---@field validation? table
---@field read? table<string, boolean> the options that a file has read

---Makes the model that `options.model` names.
---@param options table<string, any>
---@param vocab fun(): integer the size that the data needs
---@return taper.lab.Parts
function architectures.build(options, vocab)
  return (flags.is_file(options.model) and from_file or from_preset)(options, vocab)
end

return architectures
