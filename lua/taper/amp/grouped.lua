-- Grouped products under a recipe. Each group is rounded as a linear map of its own would be: it has its own tensor
-- scales, and no block spans two groups, since each is padded with zeros to whole tiles of rows.
local Call = require "taper.amp.call"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local create = require "taper.tensor.create"
local fp8 = require "taper.amp.fp8"
local grouped_product = require "taper.amp.grouped_product"
local groups = require "taper.tensor.groups"
local linear = require "taper.amp.linear"
local ops = require("taper.tensor.pointwise").ops
local row_map = require "taper.tensor.row_map"
local scales = require "taper.precision.scales"
local stats = require "taper.internal.stats"

local merged = arguments.merged

local grouped = {}

local function changed(object, changes) return setmetatable(merged(object, changes), getmetatable(object)) end

---The rows of a tile: a multiple of every block and transform that runs down the rows, and of an FP8 product's step.
---@param treatments taper.amp.Treatment[]
---@return integer
function grouped.tile_height(treatments)
  local height = core.C.TP_SCALE_BLOCK
  local function include(size)
    if size and size < math.huge then height = height * size / stats.common_divisor(height, size) end
  end
  for _, one in ipairs(treatments) do
    include(one.products.weight_grad.hadamard)
    for _, product in pairs(one.products) do
      for _, role in ipairs({ "input", "grad" }) do
        local block = product[role] and product[role].cast and product[role].cast.block or {}
        include(block[1])
        include(product == one.products.weight_grad and block[2])
      end
    end
  end
  return height
end

-- ---- Scales for each group ----

---@class taper.amp.GroupedCall: taper.amp.Call
---@field ends taper.Tensor
---@field height integer of a tile
---@field owners taper.Tensor the group of each tile, as from groups.of_tiles
local GroupedCall = setmetatable({}, Call)
GroupedCall.__index = GroupedCall

-- Routed rows are several times the tokens, and a second pass over them would cost most of what FP8 gains.
GroupedCall.LATE_PRICES = { block = Call.LATE_PRICES.block }
GroupedCall.FEWEST_IN_PLACE = 0 -- our kernel runs them in any case

---The largest of each group's tiles: from (tiles, count) to (groups, count).
---@private
function GroupedCall:largest(of_tiles)
  local numbers = create.arange(0, #self.ends, { device = of_tiles:device() }):unsqueeze(2)
  local owned = self.owners:eq(numbers)
  return ops.where(owned:unsqueeze(2), of_tiles:t(), 0):amax(3)
end

local function rows_dim(use) return use.transposed and 2 or 1 end

---The amax of each row. Those of copied rows are copies of the originals'.
local function row_amaxes(x)
  local original, map = row_map.origin(x)
  return original and row_map.spread(scales.amax(original, 2), map) or scales.amax(x, 2)
end

---The amax of each group, (groups, 1). It starts from those of rows, which the kernel that makes `x` can take.
---@protected
function GroupedCall:amax(use, x)
  local dim = 1
  if use.hadamard then x, dim = Call.arranged(use, x), rows_dim(use) end
  if x:dim() == 3 then return scales.amax(scales.amax(x, 3), 2):view({ -1, 1 }) end
  local of_rows = dim == 1 and row_amaxes(x) or scales.amax(x, 1)
  return self:largest(scales.amax(of_rows:view({ -1, self.height }), 2))
end

---Each group's values, laid out to broadcast over `x` when that is cut into blocks of `size` along `dim`.
---@param values taper.Tensor (groups, count)
---@param x taper.Tensor
---@param dim integer
---@param size integer
---@return taper.Tensor
function GroupedCall:over(values, x, dim, size)
  if x:dim() == 3 then return values:unsqueeze(3) end
  local owners = self.owners:clamp_max(#self.ends - 1)
  local each = values:index_select(1, owners):unsqueeze(2):expand({ -1, self.height / size, -1 }):flatten(1, 2)
  return dim == 1 and each or each:t()
end

---Whether the use's blocks take all the rows, and their scales come from their amaxes alone.
local function spans_groups(use)
  local cast = use.policy and use.policy.cast
  return use.role ~= "weight" and cast and cast.rule and cast.block[rows_dim(use)] == math.huge
    and not (cast.rule.whole or cast.zero_point or cast.tensor_scale)
end

---The cast with such blocks cut to a tile each, and measured by the amax of the tile's whole group.
local function within_groups(self, cast, x, dim)
  local function measure(source, amax, ...)
    local of_groups = self:largest(amax:squeeze(3):transpose(1, dim))
    return cast.rule.measure(source, self:over(of_groups, x, dim, self.height):unsqueeze(3), ...)
  end
  local block = { unpack(cast.block) }
  block[dim] = self.height
  return changed(cast, { block = block, rule = merged(cast.rule, { measure = measure }) })
end

---Leaves what each group's sums must be multiplied by in `use.group_scale`.
---@protected
function GroupedCall:by_cast(use, parts)
  local cast, dim, first = use.policy.cast, rows_dim(use), Call.arranged(use, parts[1])
  local options, results = self:round_options(use), {}
  if spans_groups(use) then
    cast = within_groups(self, cast, first, dim)
  elseif cast.tensor_scale then
    options.amax = self:over(use.amax, first, dim, math.min(cast.block[dim], self.height)):unsqueeze(-1)
    use.group_scale = cast:tensor_multiplier({ amax = use.amax })
  elseif options.scale then
    options.scale, use.group_scale = self:over(options.scale, first, dim, 1), options.scale:reciprocal()
  end
  for i, part in ipairs(parts) do
    local x = i == 1 and first or Call.arranged(use, part)
    local rounded = cast:round(x, options)
    self:observe(use, { cast = cast, rounded = rounded, count = x:numel() })
    results[i] = options.scale and merged(rounded, { parts = {} }) or rounded
  end
  return results
end

---@protected
function GroupedCall:factor(use, ...)
  local factor = Call.factor(self, use, ...)
  if not (factor.row_scales and spans_groups(use)) then return factor end
  factor = merged(factor, { group_scale = self:largest(factor.row_scales:transpose(1, rows_dim(use))) })
  factor.row_scales = nil
  return factor
end

local function with_scale(factor, scale)
  if not factor.packed then
    factor = merged(factor, { group_scale = scale })
    factor.scale = nil -- a tensor scale, laid out over the blocks
    return factor
  end
  local unpack_own = factor.unpack
  local function unpack(packed) return with_scale(unpack_own(packed.own), packed.scale) end
  return { packed = { own = factor.packed, scale = scale }, unpack = unpack }
end

---@protected
function GroupedCall:factors(use, ...)
  local factors = Call.factors(self, use, ...)
  for product, factor in pairs(use.group_scale and factors or {}) do
    factors[product] = with_scale(factor, use.group_scale)
  end
  return factors
end

-- ---- The call ----

local function folded(call, factor)
  local codes, misfits = fp8.fold(factor.data:flatten(1, -2))
  call.site.recipe.store:count_misfits(misfits, factor.data:numel())
  return merged(codes, { data = codes.data:view(factor.data:shape()) })
end

---Like Call.new, for padded groups.
local function new_call(site, x, weight, ends, height)
  local products, folds = {}, {}
  for name, product in pairs(site.products) do
    products[name], folds[name] = merged(product, { folds = false }), product.folds
  end
  local call = Call.new(changed(site, { products = products }), x, weight) --[[@as taper.amp.GroupedCall]]
  local objection = grouped_product.fp8_objection(x, weight)
  for name, native in pairs(objection and call.native or {}) do
    if native then core.warn("FP8 products are emulated in bfloat16, which is slower: %s", objection) end
    call.native[name] = false
  end
  call.ends, call.height, call.owners = ends, height, groups.of_tiles(ends, height, #x / height):keep()
  function call.multiply(product, a, b, dtype)
    if folds[product] then a, b = folded(call, a), folded(call, b) end
    return grouped_product.multiply(a, b, ends, dtype, product == "forward" and site.fast_accumulation)
  end
  return setmetatable(call, GroupedCall)
end

---tp.grouped_matmul by the site's policies.
---@param site taper.amp.Site
---@param x taper.Tensor (rows, k)
---@param weight taper.Tensor (groups, n, k)
---@param ends taper.Tensor
---@param aligned integer what the rows and the ends are multiples of
---@return taper.Tensor
function grouped.apply(site, x, weight, ends, aligned)
  local height = grouped.tile_height({ site })
  if aligned % height ~= 0 then
    local padding = groups.padding(ends, #x, height)
    local y = grouped.apply(site, row_map.spread(x, padding.map), weight, padding.counts:cumsum(1):int(), height)
    return row_map.combine(y, padding.map)
  end
  ends = ends:detach():keep()
  local function own_call(own, input, owner) return new_call(own, input, owner, ends, height) end
  return linear.apply(changed(site, { new_call = own_call }), x, weight)
end

return grouped
