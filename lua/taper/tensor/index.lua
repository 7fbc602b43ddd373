-- x[key] and x[key] = value. A key is one entry, or a list with an entry for each leading dimension:
--   a number           one position, from 1 or back from -1; the dimension goes
--   {} or {first, last, step}   the whole dimension, or an inclusive range
--   an integer tensor  positions from 0; several broadcast together
--   a bool tensor      the positions where it holds, over as many dimensions as it has
--   "..."              as many whole dimensions as the other entries leave
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local dims = require "taper.tensor.layout"
local handle = require "taper.tensor.handle"
local scope = require "taper.tensor.scope"

local raise, is_tensor = core.raise, handle.is_tensor

local function is_mask(entry) return is_tensor(entry) and entry:dtype() == "bool" end

local function range(x, dim, entry)
  local given = arguments.list("index", "a range", entry)
  if given == 0 then return x end
  if given > 3 then raise("index: a range is {first, last, step}, or {} for a whole dimension") end
  local size, step = x:size(dim), arguments.integer("index", "a range's step", entry[3] or 1)
  if step < 1 then raise("index: a range's step must be positive, not %d; flip reverses", step) end
  local first, last = entry[1], entry[2] or entry[1]
  -- An empty range may lie just outside the dimension, as {1, 0} and {size + 1, size} do.
  if first ~= size + 1 or not entry[2] then first = arguments.position("index", "index", first, size) end
  if size == 0 and last == -1 then last = 0 end
  if last ~= 0 then last = arguments.position("index", "index", last, size) end
  return x:narrow(dim, first, math.max(0, math.floor((last - first) / step) + 1), step)
end

---@class taper.Pick an entry that is a tensor
---@field dim integer its first dimension in the view
---@field index taper.Tensor

---Applies the entries that give a view, and lists the rest.
---@return taper.Tensor view, taper.Pick[] picks
local function apply_views(x, key)
  handle.peek("index", x)
  local entries = type(key) == "table" and key or { key }
  local spare = x:dim()
  for at, entry in pairs(entries) do
    if type(at) ~= "number" or at ~= 1 and type(entries[at - 1]) == "nil" then
      raise("index: a key is a list with no gaps; write {} for a whole dimension")
    end
    spare = spare - (entry == "..." and 0 or is_mask(entry) and entry:dim() or 1)
  end
  if spare < 0 then
    raise("index: the key takes %d dimensions, but the shape is %s", x:dim() - spare, arguments.shape_text(x))
  end
  local view, dim, picks = x, 1, {}
  for _, entry in ipairs(entries) do
    if type(entry) == "number" then
      view = view:select(dim, arguments.position("index", "index", entry, view:size(dim)))
    elseif type(entry) == "table" then
      view, dim = range(view, dim, entry), dim + 1
    elseif is_tensor(entry) then
      if is_mask(entry) and entry:dim() == 0 then -- as in NumPy, it masks a new dimension of size 1
        view, entry = view:unsqueeze(dim), entry:unsqueeze(1)
      end
      picks[#picks + 1] = { dim = dim, index = entry:device() == "cpu" and entry:to(x:device()) or entry }
      dim = dim + (is_mask(entry) and entry:dim() or 1)
    elseif entry == "..." then
      dim, spare = dim + spare, 0
    else
      raise('index: expected a number, a range, a tensor or "...", got %s', arguments.describe(entry))
    end
  end
  return view, picks
end

local function check_mask_fits(view, pick)
  local covered = { unpack(view:shape(), pick.dim, pick.dim + pick.index:dim() - 1) }
  if table.concat(covered, ", ") ~= table.concat(pick.index:shape(), ", ") then
    raise("index: a mask of shape %s does not fit dimensions (%s)",
      arguments.shape_text(pick.index), table.concat(covered, ", "))
  end
end

---The dimension and the integer tensor of each pick, a mask giving one for each of its dimensions.
local function integer_picks(view, picks)
  local along, indices = {}, {}
  for _, pick in ipairs(picks) do
    if is_mask(pick.index) then check_mask_fits(view, pick) end
    for i, index in ipairs(is_mask(pick.index) and pick.index:nonzero():unbind(2) or { pick.index }) do
      along[#along + 1], indices[#along + 1] = pick.dim + i - 1, index
    end
  end
  return along, indices
end

---Brings the picked dimensions together: where they are if they are neighbours, else first, as in NumPy. Gives that
---view, the place and the last of those dimensions, and one index into them as if they were flattened.
local function gather_dimensions(view, picks)
  local along, indices = integer_picks(view, picks)
  if #along == 1 then return view, along[1], along[1], indices[1] end
  dims.broadcast("index", indices)
  local first, flat = along[#along] - along[1] == #along - 1 and along[1] or 1, nil
  for i, dim in ipairs(along) do
    local size = view:size(dim)
    local checked = handle.make(core.C.tp_check_index, handle.pointer("index", indices[i]), size)
    view, flat = view:movedim(dim, first + i - 1), flat and flat * size + checked or checked
  end
  return view, first, first + #along - 1, flat
end

local function read(view, picks)
  local moved, first, last, index = gather_dimensions(view, picks)
  local chosen = moved:flatten(first, last):index_select(first, index:flatten())
  return chosen:view(dims.spliced(moved:shape(), first, last, index:shape()))
end

local function write(view, picks, value)
  if #picks == 1 and is_mask(picks[1].index) and (not is_tensor(value) or value:dim() == 0) then
    check_mask_fits(view, picks[1])
    local mask = picks[1].index
    for _ = picks[1].dim + mask:dim(), view:dim() do
      mask = mask:unsqueeze(-1)
    end
    view:masked_fill_(mask, is_tensor(value) and value:to(view:device()) or value)
    return
  end
  local moved, first, last, index = gather_dimensions(view, picks)
  local flat, shape = moved:flatten(first, last), dims.spliced(moved:shape(), first, last, index:shape())
  local source = create.empty(shape, composite.like(view)):copy_(value)
  source = source:view(dims.spliced(flat:shape(), first, first, { index:numel() }))
  moved:copy_(flat:index_copy(first, index:flatten(), source):view_as(moved))
end

handle.getters[true] = function(x, key)
  local view, picks = apply_views(x, key)
  return #picks == 0 and view or scope.fuse(read, view, picks)
end

handle.setters[true] = function(x, key, value)
  local view, picks = apply_views(x, key)
  if type(value) == "table" then value = create.tensor(value, composite.like(x)) end
  if #picks == 0 then return view:copy_(value) end
  scope.fuse(write, view, picks, value)
end
