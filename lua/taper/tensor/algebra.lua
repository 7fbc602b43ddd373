-- Products composed from matmul.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local scope = require "taper.tensor.scope"

local raise = core.raise

---@class taper.Tensor
local Tensor = handle.Tensor

local algebra = {}

local function check_ranks(op, rank, a, b)
  handle.peek(op, b)
  if a:dim() ~= rank or b:dim() ~= rank then
    raise("%s: expected two tensors of %d dimensions, got shapes %s and %s",
      op, rank, arguments.shape_text(a), arguments.shape_text(b))
  end
end

---The inner product of two vectors.
---@param other taper.Tensor
---@return taper.Tensor
function Tensor:dot(other)
  check_ranks("dot", 1, self, other)
  return self:matmul(other)
end

---The matrix of each element of one vector times each of another.
---@param other taper.Tensor
---@return taper.Tensor
function Tensor:outer(other)
  check_ranks("outer", 1, self, other)
  return self:unsqueeze(2) * other
end

---The product of two matrices.
---@param other taper.Tensor
---@return taper.Tensor
function Tensor:mm(other)
  check_ranks("mm", 2, self, other)
  return self:matmul(other)
end

---The products of two equally long batches of matrices.
---@param other taper.Tensor
---@return taper.Tensor
function Tensor:bmm(other)
  check_ranks("bmm", 3, self, other)
  if #self ~= #other then raise("bmm: the batches differ in length, %d and %d", #self, #other) end
  return self:matmul(other)
end

-- ---- einsum. A term is a tensor with a letter for each dimension; digits stand for the dimensions of "...". ----

local DIGITS = "87654321"

local function has(letters, letter) return letters:find(letter, 1, true) ~= nil end

local function those(letters, test)
  return (letters:gsub(".", function(letter) return not test(letter) and "" or nil end))
end

---The term's dimensions in the order of `groups`, with each group merged into one.
local function arranged(term, groups)
  local order, shape = {}, {}
  for i, group in ipairs(groups) do
    shape[i] = 1
    for letter in group:gmatch(".") do
      order[#order + 1] = term.letters:find(letter, 1, true)
      shape[i] = shape[i] * term.tensor:size(order[#order])
    end
  end
  return term.tensor:permute(order):reshape(shape)
end

local function shape_of(letters, sizes)
  local shape = {}
  for i = 1, #letters do
    shape[i] = sizes[letters:sub(i, i)]
  end
  return shape
end

---Takes the diagonals of repeated letters, broadcasts, and sums away the letters that are not `wanted`.
local function simplified(term, wanted, sizes)
  local x, letters = term.tensor, term.letters
  while letters:find("(.).*%1") do
    local first, last, letter = letters:find("(.).-%1")
    x, letters =
      x:diagonal(0, first, last),
      letters:sub(1, first - 1) .. letters:sub(first + 1, last - 1) .. letters:sub(last + 1) .. letter
  end
  local summed = {}
  for i = 1, #letters do
    summed[#summed + 1] = not has(wanted, letters:sub(i, i)) and i or nil
  end
  x = x:expand(shape_of(letters, sizes))
  letters = those(letters, function(letter) return has(wanted, letter) end)
  return { tensor = #summed > 0 and x:sum(summed) or x, letters = letters }
end

local function contracted(a, b, wanted, sizes)
  a, b = simplified(a, wanted .. b.letters, sizes), simplified(b, wanted .. a.letters, sizes)
  local batch = those(a.letters, function(l) return has(b.letters, l) and has(wanted, l) end)
  local inner = those(a.letters, function(l) return not has(wanted, l) end)
  local rows = those(a.letters, function(l) return not has(b.letters, l) end)
  local columns = those(b.letters, function(l) return not has(a.letters, l) end)
  local left, right, letters =
    arranged(a, { batch, rows, inner }), arranged(b, { batch, inner, columns }), batch .. rows .. columns
  return {
    tensor = (inner == "" and left * right or left:matmul(right)):reshape(shape_of(letters, sizes)),
    letters = letters,
  }
end

local function parse_term(text, x, position, sizes)
  handle.peek("einsum", x)
  local letters = text:gsub("%.%.%.", DIGITS:sub(#DIGITS + 1 - math.max(x:dim() - #text + 3, 0)), 1)
  if #letters ~= x:dim() or letters:find("%W") then
    raise("einsum: %q does not fit operand %d, of shape %s", text, position, arguments.shape_text(x))
  end
  for d, size in ipairs(x:shape()) do
    local letter = letters:sub(d, d)
    local known = sizes[letter] or 1
    if known ~= size and known ~= 1 and size ~= 1 or size ~= x:size((letters:find(letter, 1, true))) then
      raise("einsum: dimension %d of operand %d has size %d, but earlier it had %d", d, position, size, known)
    end
    sizes[letter] = size == 1 and known or size
  end
  return { tensor = x, letters = letters }
end

local function parse_result(text, all)
  local batch = those(DIGITS, function(digit) return has(all, digit) end)
  if not text then
    local lone = {}
    for letter in all:gmatch("%a") do
      lone[#lone + 1] = select(2, all:gsub(letter, "")) == 1 and letter or nil
    end
    table.sort(lone)
    return batch .. table.concat(lone)
  end
  local letters = text:gsub("%.%.%.", batch, 1)
  if letters:find("(.).*%1") or those(letters, function(l) return has(all, l) end) ~= letters then
    raise("einsum: the result %q must name dimensions of the operands, each once", text)
  end
  return letters
end

---Sums of products in Einstein's notation, such as "bik,bkj->bij". Operands are contracted from left to right.
---@param equation string
---@param ... taper.Tensor
---@return taper.Tensor
function algebra.einsum(equation, ...)
  if type(equation) ~= "string" or equation:gsub("%->", "", 1):find("[^%a,. ]") then
    raise('einsum: expected an equation such as "ik,kj->ij", got %s', arguments.describe(equation))
  end
  local inputs, arrow, output = equation:gsub(" ", ""):match("^([^-]*)(-?>?)(.*)$")
  local terms, sizes, all, count = {}, {}, "", select(2, inputs:gsub(",", "")) + 1
  if count ~= select("#", ...) then raise("einsum: %q takes %d operands, not %d", equation, count, select("#", ...)) end
  for text in (inputs .. ","):gmatch("([^,]*),") do
    terms[#terms + 1] = parse_term(text, select(#terms + 1, ...), #terms + 1, sizes)
    all = all .. terms[#terms].letters
  end
  output = parse_result(arrow ~= "" and output or nil, all)
  return scope.fuse(function()
    local result, later = terms[1], all:sub(#terms[1].letters + 1)
    for i = 2, #terms do
      later = later:sub(#terms[i].letters + 1)
      result = contracted(result, terms[i], output .. later, sizes)
    end
    return arranged(simplified(result, output, sizes), { output:match(("(.)"):rep(#output) .. "$") }):view(
      shape_of(output, sizes)
    )
  end)
end

return algebra
