-- How far a language model's predictions are from a reference's, summed over a text.
local nn = require "taper.nn"
local tp = require "taper.tensor"

---@class taper.models.Comparison
---@field tokens integer how many were predicted
---@field perplexity number
---@field reference_perplexity number
---@field divergence number the mean Kullback-Leibler divergence KL(reference || model), in nats
---@field agreement number the share of tokens at which both find the same one likeliest

---@class taper.models.Divergence
---@field private sums number[] of the two losses, the divergence and the agreements
---@field private tokens integer
local Divergence = {}
Divergence.__index = Divergence

---@return taper.models.Divergence
function Divergence.new() return setmetatable({ sums = { 0, 0, 0, 0 }, tokens = 0 }, Divergence) end

local function sums_of(logits, reference, targets)
  local own, theirs, picks = logits:float():log_softmax(-1), reference:float():log_softmax(-1), targets:unsqueeze(-1)
  local divergence = nn.kl_div(own, theirs, { log_target = true, reduction = "none" }):sum(-1):sum()
  local agreed = logits:argmax(-1):eq(reference:argmax(-1)):float():sum()
  return tp.stack({ -own:gather(-1, picks):sum(), -theirs:gather(-1, picks):sum(), divergence, agreed })
end

---@param logits taper.Tensor (..., vocab)
---@param reference taper.Tensor of the same shape
---@param targets taper.Tensor (...)
function Divergence:add(logits, reference, targets)
  for i, sum in ipairs(tp.fuse(sums_of, logits, reference, targets):totable()) do
    self.sums[i] = self.sums[i] + sum
  end
  self.tokens = self.tokens + targets:numel()
end

---@return taper.models.Comparison
function Divergence:result()
  local sums, tokens = self.sums, self.tokens
  return {
    tokens = tokens,
    perplexity = math.exp(sums[1] / tokens),
    reference_perplexity = math.exp(sums[2] / tokens),
    divergence = sums[3] / tokens,
    agreement = sums[4] / tokens,
  }
end

return Divergence
