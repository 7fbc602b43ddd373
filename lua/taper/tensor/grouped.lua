-- Products of groups of rows, each with its own matrix, as a mixture of experts needs them.
-- The CPU and Hopper have a routine that reads the groups' sizes on the device; groups.lua has the composed form.
local arguments = require "taper.internal.arguments"
local autograd = require "taper.tensor.autograd"
local core = require "taper.internal.core"
local groups = require "taper.tensor.groups"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local recipe_for = require("taper.tensor.product").recipe_for
local shares = require "taper.internal.shares"

local C, pointer = core.C, handle.pointer

local grouped = {}

local OPTIONS = { aligned = arguments.optional("number") }

local function check(x, weights, counts, options)
  local op, shape_text = "grouped_matmul", arguments.shape_text
  handle.peek(op, x)
  handle.peek(op, weights)
  handle.peek(op, counts)
  local fits = x:dim() == 2 and weights:dim() == 3 and counts:dim() == 1
  if not (fits and x:size(2) == weights:size(2) and counts:size(1) == weights:size(1) and counts:size(1) > 0) then
    core.raise("%s: expected (rows, k), (groups, k, n) and (groups), got %s, %s and %s",
      op, shape_text(x), shape_text(weights), shape_text(counts))
  end
  if counts:is_floating_point() or counts:dtype() == "bool" then
    core.raise("%s: the counts must be integers, not %s", op, counts:dtype())
  end
  local aligned = arguments.options(op, options, OPTIONS).aligned
  if aligned and #x % arguments.positive(op, "aligned", aligned) ~= 0 then
    core.raise("%s: %d rows are not aligned to %d", op, #x, aligned)
  end
  return aligned
end

local product

---The stack of each group of `a`, transposed, times that of `b`, with the dtype of `like` and in its order of memory.
local function stack_like(like, a, b, ends, operands)
  if like:stride()[2] ~= 1 then return product(a, b, ends, operands, like:dtype()) end
  return product(b, a, ends, operands, like:dtype()):transpose(2, 3)
end

---tp_grouped_product. The gradients of its two forms are those forms again.
product = autograd.custom_op({
  forward = function(saved, a, b, ends, operands, dtype)
    local op = "grouped_matmul"
    saved.a, saved.b, saved.ends, saved.operands = a, b, ends, operands
    dtype = arguments.dtype(op, dtype)
    return handle.make(C.tp_grouped_product, pointer(op, a), pointer(op, b), pointer(op, ends), operands, dtype, nil)
  end,
  backward = function(saved, grad)
    local a, b, ends, operands, wanted = saved.a, saved.b, saved.ends, saved.operands, saved.needs_grad
    local rows, stack = b:dim() == 3 and grad or b, b:dim() == 3 and b or grad
    local of_a = wanted[1] and product(rows, stack:transpose(2, 3), ends, operands, a:dtype()) or nil
    if not wanted[2] then return of_a end
    return of_a, b:dim() == 3 and stack_like(b, a, grad, ends, operands) or product(a, grad, ends, operands, b:dtype())
  end,
})

---The dtype that a product rounds these operands to, as matmul chooses it; nil if they do not agree.
local function operand_dtype(x, weights)
  local function lowers(y) return y:is_floating_point() and y:dtype() ~= "float64" end
  if core.modes.autocast >= 0 and lowers(x) and lowers(weights) then return core.modes.autocast end
  return x:dtype() == weights:dtype() and x:element_size() > 1 and arguments.dtype("grouped_matmul", x:dtype()) or nil
end

local function plain_matmul(a, b) return modes.with("recipe", nil, modes.with, "monitor", nil, a.matmul, a, b) end

local function multiply(x, weights, counts, options)
  local aligned = check(x, weights, counts, options)
  local ends, recipe = groups.ends(counts, #x, aligned), recipe_for(x, weights)
  if #x == 0 then return plain_matmul(x, weights[1]) end
  local rounded = recipe and weights:numel() > 0 and recipe:grouped(x, weights:transpose(2, 3), ends, aligned or 1)
  if rounded then return rounded end
  local operands = operand_dtype(x, weights)
  if operands and C.tp_has_grouped_product(x.ptr_, weights.ptr_, operands) then
    return product(x, weights, ends, operands, arguments.dtype_names[operands])
  end
  return groups.composed_product(x, weights, ends, plain_matmul)
end

---Multiplies the first `counts[1]` rows of `x` by `weights[1]`, the next `counts[2]` by `weights[2]`, and so on. Rows
---past the last group give zeros. Counts that are negative or sum past the rows are reported as a bad index is.
---@param x taper.Tensor (rows, k)
---@param weights taper.Tensor (groups, k, n)
---@param counts taper.Tensor (groups), integers on the same device
---@param options? {aligned?: integer} the rows and all counts are multiples of this; at 128 most recipes pad nothing
---@return taper.Tensor product (rows, n)
function grouped.grouped_matmul(x, weights, counts, options)
  return shares.product(multiply, x, weights, counts, options)
end

return grouped
