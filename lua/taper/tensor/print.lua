-- Tensors as text, laid out as PyTorch does.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local modes = require "taper.tensor.modes"
local scope = require "taper.tensor.scope"
local views = require "taper.tensor.views"

local SUMMARISE_ABOVE, EDGE, LINE_WIDTH = 1000, 3, 80
local OPENING = "tensor("
local IMPLIED_DTYPES = { float32 = true, bool = true }

---The first and last EDGE positions of each long dimension, and which dimensions were cut.
local function corners(x)
  local cut, summarise = {}, x:numel() > SUMMARISE_ABOVE
  for d, size in ipairs(x:shape()) do
    cut[d] = summarise and size > 2 * EDGE
    if cut[d] then x = views.cat({ x:narrow(d, 1, EDGE), x:narrow(d, -EDGE, EDGE) }, d) end
  end
  return x, cut
end

---One format for all the values, so that their points line up.
local function float_format(values)
  local smallest, largest, whole = math.huge, 0, true
  for _, value in ipairs(values) do
    local size = math.abs(value)
    if size > 0 and size < math.huge then
      smallest, largest, whole = math.min(smallest, size), math.max(largest, size), whole and size % 1 == 0
    end
  end
  if largest > 1e8 or not whole and (smallest < 1e-4 or largest / smallest > 1000) then return "%.4e" end
  return whole and "%.0f." or "%.4f"
end

---Each element's text, in row-major order, all of one width.
local function cells(x)
  local texts, width = {}, 0
  if x:dtype() == "int64" then -- a double would lose the low digits
    local bytes = x:tobytes()
    for i = 1, #bytes / 8 do
      texts[i] = tostring(ffi.cast("const int64_t *", bytes)[i - 1]):sub(1, -3)
    end
  else
    texts = x:flatten():totable()
    local format = x:is_floating_point() and float_format(texts) or "%s"
    for i, value in ipairs(texts) do
      texts[i] = (format == "%s" or value - value ~= 0) and tostring(value) or format:format(value)
    end
  end
  for _, text in ipairs(texts) do
    width = math.max(width, #text)
  end
  for i, text in ipairs(texts) do
    texts[i] = (" "):rep(width - #text) .. text
  end
  return texts
end

local function nested(x)
  local shown, cut = corners(x)
  local shape, texts, used = shown:shape(), cells(shown), 0
  local function render(depth)
    if depth > #shape then
      used = used + 1
      return texts[used]
    end
    local parts, indent = {}, #OPENING + depth
    for i = 1, shape[depth] do
      parts[i] = render(depth + 1)
    end
    if cut[depth] then table.insert(parts, EDGE + 1, "...") end
    local per_line = depth == #shape and math.max(1, math.floor((LINE_WIDTH - indent) / (#texts[1] + 2))) or 1
    local line_break = "," .. ("\n"):rep(math.max(#shape - depth, 1)) .. (" "):rep(indent)
    for i = 1, #parts - 1 do
      parts[i] = parts[i] .. (i % per_line == 0 and line_break or ", ")
    end
    return "{" .. table.concat(parts) .. "}"
  end
  return render(1)
end

---@param x taper.Tensor
---@return string
return function(x)
  if x.ptr_ == nil then return OPENING .. (x.traced_ and "<from a finished trace>" or "<freed>") .. ")" end
  local traced = core.C.tp_tracing()
  local parts = { traced and "<traced>" or x:numel() == 0 and "{}" or scope.scope(modes.no_grad, nested, x) }
  local function note(wanted, text) parts[#parts + 1] = wanted and text or nil end
  note(traced or x:numel() == 0 or x:numel() > SUMMARISE_ABOVE, "shape=" .. arguments.shape_text(x))
  note(traced or not IMPLIED_DTYPES[x:dtype()], "dtype=" .. x:dtype())
  note(x:stored_dtype() ~= x:dtype(), "stored=" .. x:stored_dtype())
  note(x:device() ~= "cpu", "device=" .. x:device())
  note(x.requires_grad, "requires_grad=true")
  return OPENING .. table.concat(parts, ", ") .. ")"
end
