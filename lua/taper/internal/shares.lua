-- Which rank owns each parameter of a sharded model. tp.dist writes this down, for the layers below it to read.
local core = require "taper.internal.core"

local shares = {}

---A parameter's place among the ranks. Its owner alone has its gradient and its optimiser state.
---@class taper.Share
---@field owner integer
---@field mine boolean this rank is the owner
---@field split boolean the owner alone has its values too; elsewhere it is one NaN, expanded to its shape
---@field ranks? taper.Ranks nil until tp.dist.parallel has run
---@field mode? string its option `shard`
---@field gathered? integer the storage of its latest gathered copy

---What the ranks do together for a sharded model.
---@class taper.Ranks
---@field reduce fun(x: taper.Tensor, op: "sum"|"max"): taper.Tensor
---@field update fun(parameters: taper.Tensor[], update: function) runs an optimiser's step, and sends out the results
---@field gather fun(p: taper.Tensor): taper.Tensor a split parameter's values, with a gradient
---@field weight_for fun(layer: taper.nn.Module, p: taper.Tensor, use: string, x?: taper.Tensor): taper.Tensor
---@field remote fun(share: taper.Share, site: taper.amp.Site): function
---@field linear fun(layer: taper.nn.Module, x: taper.Tensor): taper.Tensor? nil if the weight must be gathered

---@type table<taper.Tensor, taper.Share>
shares.of = setmetatable({}, { __mode = "k" })

---Whether only another rank has this parameter's values.
---@param p taper.Tensor
---@return boolean
function shares.is_absent(p) return shares.of[p] ~= nil and shares.of[p].split and not shares.of[p].mine end

---The ranks, if any of these parameters is sharded.
---@param parameters taper.Tensor[]
---@return taper.Ranks?
function shares.ranks(parameters)
  for _, p in ipairs(next(shares.of) and parameters or {}) do
    if shares.of[p] and shares.of[p].ranks then return shares.of[p].ranks end
  end
end

---Calls `update()`, which steps these parameters.
---@param parameters taper.Tensor[]
---@param update function
function shares.updating(parameters, update)
  local ranks = shares.ranks(parameters)
  if ranks then ranks.update(parameters, update) else update() end
end

-- ---- Gathered copies ----

---What is known of a split parameter's gathered copy. It holds neither alive.
---@class taper.Gathered
---@field parameter taper.Tensor
---@field origin integer the parameter's storage
---@field remote? boolean the copy has not travelled, and only on the owner has the parameter's values
---@field dtype? taper.Dtype in which it travelled
---@field version? number of the copy when it came
---@field graph? table stands for the trace or the loop that it was gathered in

---By the storage of each parameter's latest copy.
---@type table<integer, taper.Gathered>
shares.gathered = {}

---What shares.product does once a weight has been gathered.
---@type (fun(product: function, ...): ...)?
shares.run_product = nil

local gathering = true

local function ranks_if_split(value)
  local share = gathering and shares.of[value]
  return share and share.split and share.ranks
end

---What reading a module's field gives: the value, or for a split parameter a gathered copy.
---@param value any
---@return any
function shares.read(value)
  local ranks = ranks_if_split(value)
  if ranks then return ranks.gather(value) end
  return value
end

local function weight_of(layer) return layer.weight end

---`layer.weight`, for one op that casts or rounds it. A split one travels in the form that the op takes: in autocast's
---dtype, or rounded by its owner when the op's site asks for it.
---@param layer taper.nn.Module
---@param use "lookup"|"product"|"stack"
---@param x? taper.Tensor a product's input
---@return taper.Tensor
function shares.weight_for(layer, use, x)
  local ranks = ranks_if_split(layer.fields_.weight)
  if not ranks then return layer.weight end
  return ranks.weight_for(layer, shares.without_gathering(weight_of, layer), use, x)
end

---How a site gets the rounded `weight` from its owner, if it must.
---@param weight taper.Tensor
---@param site taper.amp.Site
---@return function?
function shares.remote(weight, site)
  local known = shares.gathered[weight:storage_id()]
  local share = known and known.remote and shares.of[known.parameter]
  return share and share.ranks.remote(share, site) or nil
end

---Calls `product(...)`, which has no side effects. Backward gathers any gathered operand again, so it need not be kept.
---@param product function
---@param ... any
---@return any ...
function shares.product(product, ...)
  if shares.run_product then return shares.run_product(product, ...) end
  return product(...)
end

---A weight's storage, or for a gathered copy its parameter's. Recipes know a weight by this.
---@param weight taper.Tensor
---@return integer
function shares.storage_id(weight)
  local gathered = shares.gathered[weight:storage_id()]
  return gathered and gathered.origin or weight:storage_id()
end

---Calls `fn(...)` with modules' fields giving the parameters themselves.
---@param fn function
---@param ... any
---@return any ...
function shares.without_gathering(fn, ...)
  local before = gathering
  gathering = false
  return core.finally(function() gathering = before end, fn, ...)
end

return shares
