-- A router's logits. A choice between near scores should not be left to rounding, so recipes pass a router by, and its
-- logits are as good as float32 whatever autocast does.
local autocast = require "taper.amp.autocast"
local modes = require "taper.tensor.modes"
local operand = require "taper.amp.operand"
local recipes = require "taper.amp.recipe"
local tp = require "taper.tensor"

local function product(a, b, dtype) return operand.multiply({ data = a }, { data = b }, dtype) end

---Float32 logits of 16-bit tokens, on 16-bit tensor cores: the weight goes in as its rounding and what that left.
---Gradients are rounded as those of any other layer.
local wide_linear = tp.custom_op({
  forward = function(saved, x, weight)
    local high = modes.with("exact", true, weight.to, weight, x:dtype())
    saved.x, saved.high = x, high
    local halves = product(x, tp.cat({ high, (weight - high):to(x:dtype()) }), "float32"):chunk(2, 2)
    return halves[1] + halves[2]
  end,
  backward = function(saved, grad)
    local x, narrow, wanted = saved.x, grad:to(saved.x:dtype()), saved.needs_grad
    return wanted[1] and product(narrow, saved.high:t(), x:dtype()), wanted[2] and product(narrow:t(), x:t(), "float32")
  end,
  once_differentiable = true,
})

local WIDE = recipes.new({})

function WIDE.product(_, x, weight, bias)
  local y = wide_linear(x:to("bfloat16"), weight:float())
  return bias and y + bias or y
end

---@param router taper.nn.Module
---@param tokens taper.Tensor (tokens, width)
---@return taper.Tensor (tokens, experts)
return function(router, tokens)
  local dtype = (router:parameters()[1] or tokens):dtype()
  if dtype == "float32" and tokens:dtype() == "bfloat16" and autocast.dtype() == "bfloat16" then
    return autocast.autocast({ recipe = WIDE }, function() return router(tokens) end)
  end
  return autocast.without(function() return router(tokens:to(dtype)) end)
end
