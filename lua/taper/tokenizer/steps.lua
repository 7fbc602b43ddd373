-- The steps of a tokenizer.json around its model: one table for each kind, from a step's type to what builds it.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local fields = require "taper.tokenizer.fields"

local C = core.C
local refuse, check, object, list, text = fields.refuse, fields.check, fields.object, fields.list, fields.text

local steps = {}

local function add(built, kind, step)
  step.kind = C["TP_TEXT_" .. kind]
  check(C.tp_tokenizer_add_step(built.pointer, ffi.new("tp_text_step", step)))
end

local function choice(what, name, choices)
  if choices[name] ~= nil then return choices[name] end
  refuse("%s %s is not supported (supported: %s)", what, name, table.concat(arguments.sorted_keys(choices), ", "))
end

local function literal_pattern(literal) return (literal:gsub("%p", "\\%0")) end

local function pattern_of(step)
  local what = "the pattern of " .. step.type
  local pattern = object(what, step.pattern)
  return pattern.Regex and text(what, pattern.Regex) or literal_pattern(text(what, pattern.String))
end

-- ---- Normalizers ----

local function normal_form(built, step) add(built, step.type, { normalizer = true }) end

local NORMALIZERS = {
  NFC = normal_form,
  NFD = normal_form,
  NFKC = normal_form,
  NFKD = normal_form,
  Prepend = function(built, step)
    add(built, "PREPEND", { text = text("prepend", step.prepend), normalizer = true })
  end,
  Replace = function(built, step)
    add(built, "REPLACE", { pattern = pattern_of(step), text = text("content", step.content), normalizer = true })
  end,
}

-- ---- Pre-tokenizers ----

local GPT2_WORDS = [['s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+]]

local BEHAVIORS = {
  Isolated = "SPLIT_ISOLATED", Removed = "SPLIT_REMOVED", Contiguous = "SPLIT_CONTIGUOUS",
  MergedWithPrevious = "SPLIT_WITH_PREVIOUS", MergedWithNext = "SPLIT_WITH_NEXT",
}

local PREPEND_SCHEMES = { always = "PREPEND_MISSING", first = "PREPEND_FIRST", never = false }

---A Metaspace's stand-in for the space, and the step that prepends one. Older files have add_prefix_space.
local function metaspace(step)
  local scheme = step.prepend_scheme or step.add_prefix_space == false and "never" or "always"
  if text("replacement", step.replacement) == "" then refuse("the replacement of Metaspace is empty") end
  return step.replacement, choice("the prepend_scheme", scheme, PREPEND_SCHEMES)
end

local PRE_TOKENIZERS = {
  ByteLevel = function(built, step)
    local prefix_space = built.config.prefix_space
    if prefix_space == nil then prefix_space = step.add_prefix_space end
    if prefix_space then add(built, "PREPEND_MISSING", { text = " " }) end
    if step.use_regex ~= false then add(built, "SPLIT_ISOLATED", { pattern = GPT2_WORDS }) end
    built.byte_level = true
  end,
  Digits = function(built, step)
    add(built, "SPLIT_ISOLATED", { pattern = step.individual_digits and [[\p{N}]] or [[\p{N}+]] })
  end,
  Metaspace = function(built, step)
    local space, prepend = metaspace(step)
    add(built, "REPLACE", { pattern = " ", text = space })
    if prepend then add(built, prepend, { text = space }) end
    if step.split ~= false then add(built, "SPLIT_WITH_NEXT", { pattern = literal_pattern(space) }) end
  end,
  Split = function(built, step)
    local kind = choice("Split with the behavior", step.behavior, BEHAVIORS)
    add(built, kind, { pattern = pattern_of(step), invert = step.invert == true })
  end,
}

-- ---- Post-processors ----

local function add_frame(built, id, role)
  if not built.bytes[id] then refuse("the post-processor's id %s is not in the vocabulary", id) end
  check(C.tp_tokenizer_add_frame(built.pointer, id, role == "eos"))
  built.frames[role] = true
end

local function add_template(built, step)
  if next(built.frames) then refuse("a second post-processor that adds tokens is not supported") end
  local texts = 0
  for _, piece in ipairs(list("the template", step.single)) do
    if object("a piece of the template", piece).Sequence then
      texts = texts + 1
    else
      local name = object("a piece of the template", piece.SpecialToken).id
      local token = object("the template's token", object("special_tokens", step.special_tokens)[name])
      for _, id in ipairs(list("the template's ids", token.ids)) do
        add_frame(built, id, texts > 0 and "eos" or "bos")
      end
    end
  end
  if texts ~= 1 then refuse("the template holds the text %s times, not once", texts) end
end

local function add_cls_and_sep(built, step)
  if next(built.frames) then refuse("a second post-processor that adds tokens is not supported") end
  add_frame(built, list("cls", step.cls)[2], "bos")
  add_frame(built, list("sep", step.sep)[2], "eos")
end

local function nothing() end

local POST_PROCESSORS = {
  BertProcessing = add_cls_and_sep,
  ByteLevel = nothing,
  RobertaProcessing = add_cls_and_sep,
  TemplateProcessing = add_template,
}

-- ---- Decoders. Each gives a function from a list of tokens' texts to another ----

local function each_part(fn)
  return function(parts, continuation)
    for i, part in ipairs(parts) do
      parts[i] = fn(part, i == 1 and not continuation)
    end
    return parts
  end
end

local function replaced(part, old, new) return (part:gsub(old:gsub("%p", "%%%0"), (new:gsub("%%", "%%%%")))) end

local DECODERS = {
  ByteFallback = function()
    return each_part(function(part)
      local digits = part:match("^<0x(%x%x)>$")
      return digits and string.char(tonumber(digits, 16)) or part
    end)
  end,
  Fuse = function()
    return function(parts) return { table.concat(parts) } end
  end,
  Metaspace = function(_, step)
    local space, prepend = metaspace(step)
    return each_part(function(part, is_first) return replaced(part, space, is_first and prepend and "" or " ") end)
  end,
  Replace = function(_, step)
    local old = text("the String of the decoder Replace", object("the pattern of Replace", step.pattern).String)
    local new = text("content", step.content)
    return each_part(function(part) return replaced(part, old, new) end)
  end,
  Strip = function(before, step)
    local content = text("content", step.content)
    if step.start ~= 1 or step.stop ~= 0 then refuse("the decoder Strip is supported with start 1 and stop 0 alone") end
    local is_fused = before.is_fused -- and then only the start of the whole text is stripped
    return each_part(function(part, is_first)
      return (is_first or not is_fused) and part:sub(1, #content) == content and part:sub(#content + 1) or part
    end)
  end,
}

-- ---- All of them ----

local function flatten(what, step, key, flat)
  if not step then return flat end
  if object("the " .. what, step).type ~= "Sequence" then
    flat[#flat + 1] = step
    return flat
  end
  for _, inner in ipairs(list(key, step[key])) do
    flatten(what, inner, key, flat)
  end
  return flat
end

---Adds the normalizers and the pre-tokenizers, which also settle `built.byte_level`.
---@param built taper.TokenizerTables
---@param given table
function steps.add_before_model(built, given)
  for _, step in ipairs(flatten("normalizer", given.normalizer, "normalizers", {})) do
    choice("the normalizer", step.type, NORMALIZERS)(built, step)
  end
  for _, step in ipairs(flatten("pre-tokenizer", given.pre_tokenizer, "pretokenizers", {})) do
    if built.byte_level then refuse("a pre-tokenizer after ByteLevel is not supported") end
    choice("the pre-tokenizer", step.type, PRE_TOKENIZERS)(built, step)
  end
end

---Adds the post-processors and the decoders.
---@param built taper.TokenizerTables
---@param given table
function steps.add_after_model(built, given)
  for _, step in ipairs(flatten("post-processor", given.post_processor, "processors", {})) do
    choice("the post-processor", step.type, POST_PROCESSORS)(built, step)
  end
  local decoders, before = built.byte_level and { ByteLevel = nothing } or DECODERS, {}
  built.decoders = {}
  for _, step in ipairs(flatten("decoder", given.decoder, "decoders", {})) do
    built.decoders[#built.decoders + 1] = choice("the decoder", step.type, decoders)(before, step)
    before.is_fused = before.is_fused or step.type == "Fuse"
  end
end

---The steps that transformers' LlamaTokenizer puts in place of the file's.
---@param scheme string
---@return table
function steps.llama(scheme)
  local decoders = {
    { type = "Replace", pattern = { String = "▁" }, content = " " },
    { type = "ByteFallback" },
    { type = "Fuse" },
    scheme ~= "never" and { type = "Strip", content = " ", start = 1, stop = 0 } or nil,
  }
  return {
    normalizer = false,
    pre_tokenizer = { type = "Metaspace", replacement = "▁", prepend_scheme = scheme, split = false },
    decoder = { type = "Sequence", decoders = decoders },
  }
end

return steps
