-- The operands and options of nn.scaled_dot_product_attention, checked.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"

local raise, shape_text, optional = core.raise, arguments.shape_text, arguments.optional

local attention_options = {}

---Integer tensors that broadcast with the scores. They count from 0.
---@class taper.nn.AttentionPosition
---@field batch taper.Tensor
---@field head taper.Tensor
---@field query taper.Tensor
---@field key taper.Tensor

---@alias taper.nn.MaskFunction fun(at: taper.nn.AttentionPosition): taper.Tensor
---@alias taper.nn.ScoreFunction fun(score: taper.Tensor, at: taper.nn.AttentionPosition): taper.Tensor

---@class taper.nn.DotProductOptions
---@field causal? boolean a query sees no key after its own position
---@field window? integer a query sees only keys that are less than this far behind it
---@field documents? taper.Tensor ids (batch, keys); a query sees only the keys of its own document
---@field lengths? taper.Tensor integers (batch); a query sees only so many keys
---@field offset? integer|taper.Tensor the first query's position among the keys, or one for each of the batch; 0
---@field mask? taper.Tensor|taper.nn.MaskFunction true where a query may look; a floating tensor is a bias
---@field scale? number 1 / sqrt(size) by default
---@field softcap? number the scores become softcap * tanh(scores / softcap)
---@field bias? taper.Tensor then this is added to them
---@field score? taper.nn.ScoreFunction then this changes them
---@field sinks? taper.Tensor (heads), the score of one more key whose value is zero
---@field dropout? number
---@field return_lse? boolean also return the log-sum-exp of each query's scores, (batch, heads, length)

local TENSOR, NUMBER = optional("tensor"), optional("number")

attention_options.NAMES = {
  causal = false,
  window = NUMBER,
  documents = TENSOR,
  lengths = TENSOR,
  offset = optional("number", "tensor"),
  mask = optional("tensor", "function"),
  scale = NUMBER,
  softcap = NUMBER,
  bias = TENSOR,
  score = optional("function"),
  sinks = TENSOR,
  dropout = 0,
  return_lse = false,
}

local function check_shapes(q, k, v)
  local fits = q:dim() == 4 and k:dim() == 4 and v:dim() == 4
  fits = fits and q:size(1) == k:size(1) and q:size(2) % k:size(2) == 0 and q:size(4) == k:size(4)
  if not (fits and k:size(1) == v:size(1) and k:size(2) == v:size(2) and k:size(3) == v:size(3)) then
    raise(
      "attention: expected (batch, heads, length, size), with key heads that divide the heads; got q %s, k %s, v %s",
      shape_text(q),
      shape_text(k),
      shape_text(v)
    )
  end
  if q:dtype() ~= k:dtype() or q:dtype() ~= v:dtype() or not q:is_floating_point() then
    raise("attention: q, k and v must share a floating dtype, not %s, %s and %s", q:dtype(), k:dtype(), v:dtype())
  end
end

local function check_fits_scores(name, x, q, k)
  local scores = { q:size(1), q:size(2), q:size(3), k:size(3) }
  for d = 1, x:dim() do
    if d > 4 or x:size(-d) ~= 1 and x:size(-d) ~= scores[5 - d] then
      raise("attention: the %s %s does not fit the scores (%s)", name, shape_text(x), table.concat(scores, ", "))
    end
  end
end

local function check_list(name, x, floating, ...)
  local wanted = "(" .. table.concat({ ... }, ", ") .. ")"
  if x and (shape_text(x) ~= wanted or x:is_floating_point() ~= floating) then
    raise("attention: the %s must be %s of shape %s, not %s %s",
      name, floating and "floats" or "integers", wanted, x:dtype(), shape_text(x))
  end
end

---Leaves `mask` as a bool tensor or a function, and adds a floating one to `bias`.
local function check_mask_and_bias(options, q, k)
  local mask, bias = options.mask, options.bias
  if bias then
    if not bias:is_floating_point() then raise("attention: the bias must be floating, not %s", bias:dtype()) end
    check_fits_scores("bias", bias, q, k)
  end
  if not handle.is_tensor(mask) then return end
  check_fits_scores("mask", mask, q, k)
  if mask:is_floating_point() then
    if bias then raise("attention: a floating mask is a bias, and there is one already; add the two") end
    options.mask, options.bias = nil, mask
  elseif mask:dtype() ~= "bool" then
    raise("attention: the mask must be bool or floating, not %s", mask:dtype())
  end
end

local function check_offset(options, q, k)
  local offset = options.offset
  if handle.is_tensor(offset) then
    check_list("offset", offset:dim() == 0 and offset:expand({ q:size(1) }) or offset, false, q:size(1))
  elseif offset then
    if arguments.integer("attention", "the offset", offset) < 0 then raise("attention: the offset is negative") end
    if offset + q:size(3) > 2 ^ 31 then raise("attention: the offset is too large, since positions are int32") end
  elseif options.documents and q:size(3) ~= k:size(3) then
    raise("attention: documents need as many keys as queries, or an offset")
  end
end

---The options with their defaults.
---@param q taper.Tensor
---@param k taper.Tensor
---@param v taper.Tensor
---@param options? taper.nn.DotProductOptions
---@return taper.nn.DotProductOptions
function attention_options.checked(q, k, v, options)
  options = arguments.options("attention", options, attention_options.NAMES)
  check_shapes(q, k, v)
  check_mask_and_bias(options, q, k)
  check_offset(options, q, k)
  check_list("documents", options.documents, false, q:size(1), k:size(3))
  check_list("lengths", options.lengths, false, q:size(1))
  check_list("sinks", options.sinks, true, q:size(2))
  arguments.fraction("attention", "dropout", options.dropout)
  if options.softcap then arguments.positive_number("attention", "softcap", options.softcap) end
  if options.window and arguments.positive("attention", "the window", options.window) >= q:size(3) then
    options.window = options.offset and options.window -- without one it hides nothing, and cuDNN can serve
  end
  options.scale = options.scale or q:size(4) ^ -0.5
  return options
end

return attention_options
