-- What a module holds: parameters, buffers and other modules, in its fields or in plain tables there; and their paths.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local guards = require "taper.internal.guards"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local shares = require "taper.internal.shares"

local is_tensor = handle.is_tensor

local members = {}

members.PARAMETER, members.BUFFER = 1, 2

---Whether a value is an instance of nn.Module.
---@param value any
---@return boolean
local function is_module(value) return type(value) == "table" and rawget(value, "fields_") ~= nil end
members.is_module = is_module

---The order in which the parameters were made.
---@type table<taper.Tensor, integer>
members.serials = handle.parameters
local made = 0

---The parameters that are stacks of matrices.
---@type table<taper.Tensor, boolean>
members.stacks = setmetatable({}, { __mode = "k" })

---The buffers that keep their dtype when their module is cast.
---@type table<taper.Tensor, boolean>
members.uncast = setmetatable({}, { __mode = "k" })

---Makes `x` a parameter: a module that holds it lists it, trains it and saves it.
---@param x taper.Tensor
---@param options? {requires_grad?: boolean, stack?: boolean} `stack`: its last two dimensions are separate matrices
---@return taper.Tensor
function members.Parameter(x, options)
  handle.peek("Parameter", x)
  if not x:is_leaf() then x = x:detach() end
  options = arguments.options("Parameter", options, { requires_grad = true, stack = false })
  if options.stack and x:dim() < 3 then
    core.raise("Parameter: a stack of matrices needs 3 dimensions or more, not shape %s", arguments.shape_text(x))
  end
  x.requires_grad, members.stacks[x] = options.requires_grad, options.stack or nil
  made = made + 1
  x.role_, members.serials[x] = members.PARAMETER, made
  return x:keep()
end

---Makes `x` a buffer: a module that holds it moves it and saves it, but does not train it.
---@param x taper.Tensor
---@return taper.Tensor
function members.Buffer(x)
  handle.peek("Buffer", x)
  if x.requires_grad then x = x:detach() end
  x.role_ = members.BUFFER
  return x:keep()
end

---A parameter or a buffer like `x`, with storage of its own.
---@param x taper.Tensor
---@return taper.Tensor
function members.copy(x)
  if shares.is_absent(x) then core.raise("clone: only rank %d holds a weight of this model", shares.of[x].owner) end
  local copy = x:detach():clone()
  members.uncast[copy] = members.uncast[x]
  if x.role_ == members.BUFFER then return members.Buffer(copy) end
  members.Parameter(copy, { requires_grad = x.requires_grad, stack = members.stacks[x] })
  members.serials[copy] = members.serials[x] -- clones are made in no fixed order, and ranks must agree on one
  return copy
end

---Equal for handles to one tensor.
---@param x taper.Tensor
---@return number
function members.identity(x) return tonumber(ffi.cast("uintptr_t", handle.peek("parameters", x))) or 0 end

---The path of each parameter when a module last listed it, for messages.
---@type table<taper.Tensor, string>
members.paths = setmetatable({}, { __mode = "k" })

---Refuses a state dict's entry that is not a tensor of the target's shape.
---@param name string
---@param target taper.Tensor
---@param source any
function members.check_fit(name, target, source)
  handle.peek("load_state_dict: " .. name, source)
  local wanted, given = table.concat(target:shape(), ", "), table.concat(source:shape(), ", ")
  if wanted ~= given then core.raise("load_state_dict: %s must have shape (%s), not (%s)", name, wanted, given) end
end

---@class taper.nn.Named
---@field [1] string the path
---@field [2] any the tensor or module

local function gather(holder, prefix, list, seen)
  if seen[holder] then return end
  seen[holder] = true
  local before = #list
  for _, key in ipairs(arguments.sorted_keys(holder)) do
    local value, count = rawget(holder, key), #list
    if is_module(value) or is_tensor(value) and value.role_ ~= 0 then
      list[count + 1] = { prefix .. tostring(key), value }
    elseif type(value) == "table" and not getmetatable(value) and key ~= "fields_" and key ~= "inner_" then
      gather(value, prefix .. tostring(key) .. ".", list, seen)
    end
    if #list > count then guards.get(holder, key) end
  end
  if (#list > before or next(holder) == nil) and prefix ~= "" then guards.keys(holder) end
end

---A module's own members, in sorted path order.
---@param module taper.nn.Module
---@return taper.nn.Named[]
function members.own(module)
  local list, seen = {}, {}
  guards.watch(module)
  guards.get(module.inner_, "additions")
  gather(module, "", list, seen)
  gather(module.fields_, "", list, seen)
  return list
end

local function descend(module, prefix, list, open)
  open[module] = true
  for _, member in ipairs(members.own(module)) do
    local path, value = prefix .. member[1], member[2]
    if not open[value] then
      list[#list + 1] = { path, value }
      if is_module(value) then descend(value, path .. ".", list, open) end
    end
  end
  open[module] = nil
  return list
end

---The members at every depth, in sorted path order; one that is shared comes under each of its paths.
---@param module taper.nn.Module
---@return taper.nn.Named[]
function members.all(module) return descend(module, "", {}, {}) end

---Those of a list that are tensors with `role`, or modules for nil; each under its first path only.
---@param list taper.nn.Named[]
---@param role? integer
---@return taper.nn.Named[]
function members.distinct(list, role)
  local chosen, seen = {}, {}
  for _, member in ipairs(list) do
    local value = member[2]
    local identity = is_tensor(value) and value.role_ == role and members.identity(value)
      or not role and is_module(value) and value
    if identity and not seen[identity] then
      seen[identity], chosen[#chosen + 1] = true, member
    end
  end
  return chosen
end

-- ---- Paths ----

---A module's place in its parent. Links refer to no module, so a layer does not keep its model alive.
---@class taper.nn.Link
---@field parent? taper.nn.Link
---@field name? string
---@field place? integer the path as a tp_place, valid while `revision` is current
---@field revision? integer
---@field children? table<taper.nn.Link, boolean> those that have had it as their parent, held weakly
---@field parts? {[1]: string, [2]: integer}[] the names and rows of the parts of its weight

local revision = 0

local function reaches(link, ancestor) return link ~= nil and (link == ancestor or reaches(link.parent, ancestor)) end

---Gives one child, and the modules under it, their paths. One that is shared keeps the path that it got first.
---@param module taper.nn.Module
---@param name string
---@param child taper.nn.Module
function members.adopt_child(module, name, child)
  local link, own = module.inner_.link, child.inner_.link
  if own.parent or reaches(link, own) then return end
  own.parent, own.name, revision = link, name, revision + 1
  link.children = link.children or setmetatable({}, { __mode = "k" })
  link.children[own] = true
  members.adopt(child)
end

---The same for every child.
---@param module taper.nn.Module
function members.adopt(module)
  for _, member in ipairs(members.distinct(members.own(module))) do
    members.adopt_child(module, member[1], member[2])
  end
end

---Undoes members.adopt for a child that is leaving the field `name`.
---@param module taper.nn.Module
---@param name string
---@param child taper.nn.Module
function members.disown(module, name, child)
  local link = child.inner_.link
  if link.parent == module.inner_.link and link.name == name then
    link.parent, link.name, revision = nil, nil, revision + 1
  end
end

local function path_of(link) return link.parent.parent and path_of(link.parent) .. "." .. link.name or link.name end

---The module's path as a tp_place, or nil if no module holds it.
---@param module taper.nn.Module
---@return integer?
function members.place(module)
  local link = module.inner_.link
  if link.revision ~= revision then
    link.place, link.revision = link.parent and modes.place_of(path_of(link)), revision
  end
  return link.place
end

return members
