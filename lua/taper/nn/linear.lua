-- Linear maps and embeddings.
local Module = require "taper.nn.module"
local arguments = require "taper.internal.arguments"
local autocast = require "taper.amp.autocast"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local head_linear = require("taper.nn.head").linear
local init = require "taper.nn.initializers"
local shares = require "taper.internal.shares"
local tp = require "taper.tensor"

local OPTIONAL = arguments.OPTIONAL

local nn = { linear = tp.linear }

local function checked_parts(given, out_features)
  local parts, rows = {}, 0
  for i = 1, arguments.list("Linear", "parts", given) do
    if arguments.list("Linear", "a part", given[i]) ~= 2 then core.raise("Linear: a part is {name, outputs}") end
    local name, size = arguments.typed("Linear", "a part's name", given[i][1], "string"), given[i][2]
    parts[i], rows = { name, size }, rows + arguments.positive("Linear", "a part's outputs", size)
  end
  if rows ~= out_features then core.raise("Linear: the parts have %d outputs, not %d", rows, out_features) end
  return parts
end

---`x` times the transpose of `weight` (out, in), plus `bias`. With `head` it is a model's output layer, which recipes
---leave out by default. `weight` ties it to another layer's parameter; `std` makes the first weights normal. `parts`
---names consecutive groups of its outputs for recipes, as in `{{"gate", 64}, {"up", 64}}`.
---@class taper.nn.Linear: taper.nn.Module
---@overload fun(in_features: integer, out_features: integer, options?: table): taper.nn.Module
nn.Linear = Module:extend("Linear")

---@param in_features integer
---@param out_features integer
---@param options? {bias?: boolean, head?: boolean, std?: number, weight?: taper.Tensor, parts?: table}
function nn.Linear:init(in_features, out_features, options)
  local defaults = { bias = true, head = false, std = OPTIONAL, weight = OPTIONAL, parts = OPTIONAL }
  options = arguments.layer_options("Linear", options, defaults)
  self.in_features = arguments.positive("Linear", "in_features", in_features)
  self.out_features = arguments.positive("Linear", "out_features", out_features)
  self.head, self.inner_.link.parts = options.head, options.parts and checked_parts(options.parts, out_features)
  local tied = options.weight
  if not tied then
    self.weight, self.bias = init.affine({ out_features, in_features }, options)
    return
  end
  if not tp.is_tensor(tied) or tied:dim() ~= 2 or tied:size(1) ~= out_features or tied:size(2) ~= in_features then
    core.raise("Linear: the weight to tie must be a tensor of shape (%d, %d)", out_features, in_features)
  end
  local asked = tp.empty({ 0 }, { dtype = options.dtype or tied:dtype(), device = options.device or tied:device() })
  if asked:dtype() ~= tied:dtype() or asked:device() ~= tied:device() then
    core.raise("Linear: the weight to tie is %s on %s, which the options contradict", tied:dtype(), tied:device())
  end
  self.weight = tied
  if options.bias then
    self.bias = init.zeros_(init.parameter({ out_features }, { dtype = tied:dtype(), device = tied:device() }))
  end
end

---@param x taper.Tensor (..., in_features)
---@return taper.Tensor
function nn.Linear:forward(x)
  local share = shares.of[self.fields_.weight]
  local y = share and share.split and share.ranks and share.ranks.linear(self, x)
  if y then return y end
  if not self.head then return tp.linear(x, self.weight, self.bias) end
  handle.peek("linear", x)
  return head_linear(x, self.weight, self.bias)
end

function nn.Linear:extra_repr()
  return ("%d, %d%s"):format(self.in_features, self.out_features, self.bias and "" or ", bias = false")
end

---The rows of `weight` that `ids` name, counting from 0, in the activation dtype.
---@param ids taper.Tensor
---@param weight taper.Tensor (count, width)
---@return taper.Tensor
function nn.embedding(ids, weight)
  handle.peek("embedding", ids)
  handle.peek("embedding", weight)
  if weight:dim() ~= 2 then
    core.raise("embedding: the weight must be a matrix, not %s", arguments.shape_text(weight))
  end
  if ids:is_floating_point() then core.raise("embedding: ids must be integers, not %s", ids:dtype()) end
  local shape, width = ids:shape(), weight:size(2)
  shape[#shape + 1] = width
  return tp.fuse(function()
    local rows = weight:gather(1, ids:reshape({ ids:numel(), 1 }):expand({ -1, width }))
    return rows:to(autocast.activation_dtype(weight)):view(shape)
  end)
end

---A table of vectors, looked up by ids that count from 0.
---@class taper.nn.Embedding: taper.nn.Module
---@overload fun(count: integer, width: integer, options?: table): taper.nn.Module
nn.Embedding = Module:extend("Embedding")

---@param count integer
---@param width integer
---@param options? {std?: number}
function nn.Embedding:init(count, width, options)
  options = arguments.layer_options("Embedding", options, { std = 1 })
  local shape =
    { arguments.positive("Embedding", "the count", count), arguments.positive("Embedding", "the width", width) }
  self.weight = init.normal_(init.parameter(shape, options), 0, options.std)
end

---@param ids taper.Tensor
---@return taper.Tensor
function nn.Embedding:forward(ids) return nn.embedding(ids, shares.weight_for(self, "lookup")) end

function nn.Embedding:extra_repr() return table.concat(self.weight:shape(), ", ") end

return nn
