-- Weights that only their owner holds, which sends them to the other ranks for each use.
local Round = require "taper.dist.buckets"
local arguments = require "taper.internal.arguments"
local autocast = require "taper.amp.autocast"
local collectives = require "taper.dist.collectives"
local control = require "taper.tensor.control"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local linear = require "taper.amp.linear"
local modes = require "taper.tensor.modes"
local operand = require "taper.amp.operand"
local recipes = require "taper.amp.recipe"
local selectors = require "taper.amp.selectors"
local shares = require "taper.internal.shares"
local site_for = require("taper.tensor.product").site_for
local tp = require "taper.tensor"
local tree = require "taper.tensor.tree"

local weights = {}

local function like(x) return { dtype = x:dtype(), device = x:device() } end

local function flipped(x) return x:transpose(-2, -1) end

---What a rank must know to receive `x`. A transposed matrix travels as it lies.
local function form_of(x)
  local stride = x:stride()
  local transposed = stride[#stride - 1] == 1 and stride[#stride] ~= 1
  return { shape = (transposed and flipped(x) or x):shape(), like = like(x), transposed = transposed }
end

---The owner's `tensors`, which have these forms, on every rank.
local function fetch(share, forms, tensors)
  local copies = {}
  for i, form in ipairs(forms) do
    local own = share.mine and (form.transposed and flipped(tensors[i]) or tensors[i])
    copies[i] = own and own:contiguous():clone() or tp.empty(form.shape, form.like)
    collectives.start(core.C.TP_BROADCAST, copies[i], share.owner)
  end
  for i, form in ipairs(forms) do
    collectives.wait(copies[i])
    if form.transposed then copies[i] = flipped(copies[i]) end
  end
  if Round.current then Round.current:resume() end
  return copies
end

-- ---- Gathered copies ----

local function passed_on(_, grad) return grad end

local copy_of = tp.custom_op({
  forward = function(_, p, dtype)
    local share, form = shares.of[p], { shape = p:shape(), like = { dtype = dtype, device = p:device() } }
    return fetch(share, { form }, { share.mine and p:to(dtype) })[1]:to(p:dtype())
  end,
  backward = passed_on,
})

local function version_of(x) return tonumber(core.C.tp_version(handle.peek("gather", x))) end

---Notes that `copy` stands for `p`, and gives it.
local function noted(copy, p, known)
  local share = shares.of[p]
  known.parameter, known.origin = p, p:storage_id()
  shares.gathered[share.gathered or 0], share.gathered = nil, copy:storage_id()
  shares.gathered[share.gathered] = setmetatable(known, { __mode = "v" })
  copy.role_ = p.role_ -- by which a recipe tells a product's weight from its input
  return copy
end

local function gather(p, dtype)
  local copy, graph = copy_of(p, dtype), control.traced_taps -- each trace and each loop's body has its own
  return noted(copy, p, { dtype = dtype, version = version_of(copy), graph = graph })
end

-- A product of a gathered copy is recomputed, from the copy's history and its values gathered anew. That frees what the
-- product made of the copy too, such as a cast or a rounding. A compiled step drops the second result, which is unread.

local history_of = tp.custom_op({
  forward = function(_, x) return tp.empty({}, like(x)):expand(x:shape()) end,
  backward = passed_on,
})

local with_values = tp.custom_op({ forward = function(_, _, values) return values end, backward = passed_on })

---If `x` is a view of a gathered copy, as that came, a function that gathers it again for its history.
local function regatherer(x)
  local known = tp.is_tensor(x) and shares.gathered[x:storage_id()]
  if not known or known.graph ~= control.traced_taps or known.version ~= version_of(x) then return nil end
  local p = known.parameter
  if not p or x:dtype() ~= p:dtype() then return nil end
  local shape, stride, offset, role = x:shape(), x:stride(), x:storage_offset(), x.role_
  return function(history)
    local again = with_values(history, tp.no_grad(gather, p, known.dtype):as_strided(shape, stride, offset))
    again.role_ = role
    return again
  end, p
end

---Calls `product(...)` so that it keeps no gathered operand for backward. A head and a recompute may keep theirs, since
---their backward comes next.
---@param product function
---@param ... any
---@return any ...
function weights.product(product, ...)
  if not core.modes.grad or modes.get("recomputing") or modes.get("product_role") == "head" then return product(...) end
  local operands, kept, regather, parameters, learns = tree.pack(...), tree.pack(...), {}, {}, false
  for i = 1, operands.n do
    local x = operands[i]
    regather[i], parameters[#parameters + 1] = regatherer(x)
    learns = learns or tp.is_tensor(x) and x.requires_grad
  end
  if not (learns and parameters[1]) then return product(...) end
  for i in pairs(regather) do
    kept[i] = history_of(operands[i])
  end
  local unused = { operands }
  return tp.recompute(function(given) -- the parameters are saved so that backward notices a write to one
    local first = table.remove(unused)
    if first then return product(tree.unpack(first)) end
    for i = 1, given.n do
      if regather[i] then given[i] = regather[i](given[i]) end
    end
    return product(tree.unpack(given))
  end, kept, parameters)
end

-- ---- Rounding on the owner ----
--
-- The owner rounds the whole weight, as one rank would, and keeps the result for backward. Each product fetches that
-- anew. The other ranks round ones, only to learn the result's form: nothing reads it, so it is never computed.

local own_or_ones = tp.custom_op({
  forward = function(_, p) return shares.of[p].mine and p:clone() or tp.ones(p:shape(), like(p)) end,
  backward = passed_on,
})

local function stand_in(p) return noted(own_or_ones(p), p, { remote = true }) end

---The latest amaxes in the weight's histories of delayed scaling.
local function latest_amaxes(site)
  local list = {}
  for _, product in ipairs({ site.products.forward, site.products.input_grad }) do
    local history = product.weight and site.recipe.store.histories[site.name .. "." .. product.weight.key]
    if history and not rawequal(list[1], history.latest) then list[#list + 1] = history.latest end
  end
  return list
end

---A factor that only the owner has, until operand.unpacked fetches it. The owner's amaxes come with the forward
---product's, which keeps the histories equal on all ranks.
local function remote_factor(share, site, factor, product)
  local tensors, skeleton, forms = tree.tensors(factor), tree.structure(factor), {}
  local count = #tensors
  for i, x in ipairs(tensors) do
    forms[i] = form_of(x)
  end
  local function fetched(own)
    local amaxes, sent = product == "forward" and latest_amaxes(site) or {}, { unpack(own) }
    for i, amax in ipairs(amaxes) do
      forms[count + i], sent[count + i] = form_of(amax), amax
    end
    local copies = fetch(share, forms, sent)
    for i, amax in ipairs(amaxes) do
      amax:copy_(copies[count + i])
    end
    return operand.unpacked(tree.fill(skeleton, copies))
  end
  return { packed = share.mine and tensors or {}, unpack = fetched }
end

---What `site.remote` is for a weight with this share.
---@param share taper.Share
---@param site taper.amp.Site
---@return function
function weights.remote(share, site)
  return function(factor, product) return remote_factor(share, site, factor, product) end
end

---Whether the owner can round the weight for all. A function needs its gradient, and a monitor looks on every rank.
local function rounds_on_owner(site, layer, p)
  for _, product in ipairs({ site.products.forward, site.products.input_grad }) do
    if product.weight and product.weight.fn then return false end
  end
  if modes.get("monitor") or site.recipe.product then return false end
  return not selectors.names_a_part(site.recipe.rules, site.name, layer.inner_.link, p)
end

-- ---- Layers ----

---A split parameter's values, with a gradient.
---@param p taper.Tensor
---@return taper.Tensor
function weights.gather(p)
  shares.run_product = weights.product
  return gather(p, p:dtype())
end

---A layer's split weight: see shares.weight_for.
---@param layer taper.nn.Module
---@param p taper.Tensor
---@param use string
---@param x? taper.Tensor
---@return taper.Tensor
function weights.for_use(layer, p, use, x)
  shares.run_product = weights.product
  local recipe = modes.get("recipe")
  local left_out = use == "lookup" or use == "stack" and recipe and recipe.options.batched == false
  local site = not left_out and x and site_for(x, p)
  if site and rounds_on_owner(site, layer, p) then return stand_in(p) end
  return gather(p, not site and p:dtype() == "float32" and autocast.activation_dtype(p) or p:dtype())
end

---Whether tp.linear would take these operands as they are.
local function is_ordinary(layer, x, p)
  if not (tp.is_tensor(x) and x:dim() > 0 and x:size(-1) == p:size(2)) or x:device() ~= p:device() then
    return false
  end
  local padded = layer.head and arguments.on_gpu(p) and p:size(1) % 8 ~= 0
  return x:is_floating_point() and x:dtype() ~= "float64" and p:dtype() ~= "float64" and not padded
end

local NO_ROUNDING = recipes.new({ layers = { { "", false } } })

local function apply(layer, x, p)
  local site = (modes.get("recipe") or NO_ROUNDING):site(p)
  if not rounds_on_owner(site, layer, p) then return nil end
  site.remote = weights.remote(shares.of[p], site)
  return linear.apply(site, x, stand_in(p), layer.bias)
end

---What an nn.Linear with a split weight makes of `x`, with the weight travelling in the form that its products take.
---Nil if that cannot be done.
---@param layer taper.nn.Module
---@param x taper.Tensor
---@return taper.Tensor?
function weights.linear(layer, x)
  local p = layer.fields_.weight
  if not is_ordinary(layer, x, p) then return nil end
  return modes.with("product_role", layer.head and "head" or modes.get("product_role"), apply, layer, x, p)
end

return weights
