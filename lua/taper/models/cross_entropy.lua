-- The loss that training takes by default.
local Decoder = require "taper.models.decoder"
local call = require "taper.nn.call"
local head_loss = require "taper.nn.head_loss"
local nn = require "taper.nn"
local shares = require "taper.internal.shares"
local tp = require "taper.tensor"

---Whether nothing but the loss can see the model's logits, which then need not be made.
local function hides_logits(model)
  if not (call.is_only(model, Decoder.forward) and model.logits == Decoder.logits) then return false end
  local head = model.head
  if not (call.is_only(head, nn.Linear.forward) and head.head) then return false end
  return not head.bias and not (shares.of[head.fields_.weight] or {}).split
end

local function loss_in_head(head, features, targets, softcap)
  return head_loss.gains(features, head.weight)
    and nn.linear_cross_entropy(features, head.weight, targets, { chunks = 1, softcap = softcap })
end

local function decoder_loss(model, ids, targets, inputs)
  local features = model:features(ids, inputs)
  return call.within(model.head, loss_in_head, features, targets, model.config.softcap)
    or nn.cross_entropy(model:logits(features), targets)
end

---@type fun(model: table|function, x: any, targets: taper.Tensor, inputs?: table): taper.Tensor
return function(model, x, targets, inputs)
  local has_classes = tp.is_tensor(targets) and not targets:is_floating_point() and targets:dtype() ~= "bool"
  if has_classes and hides_logits(model) then
    return call.within(model, decoder_loss, x, targets, inputs)
  end
  if inputs then return nn.cross_entropy(model(x, inputs), targets) end
  return nn.cross_entropy(model(x), targets)
end
