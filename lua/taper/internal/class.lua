-- Classes with single inheritance, for modules, optimisers and the like. Calling a class makes an instance.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"

---@class taper.Class
---@field class_name string
---@field super? table the class that this one extends
---@field extend fun(self: table, name: string, fields?: table): any makes a subclass
---@field is_a fun(self: table, class: table): boolean whether the object's class is `class` or extends it

---Makes the root of a family of classes.
---@param root_name string
---@param metamethods table of instances
---@param construct fun(meta: table, ...): table makes an instance with the metatable `meta`
---@return any
return function(root_name, metamethods, construct)
  local function new_class(name, super)
    local class = { class_name = name, super = super }
    local meta = { class = class, __index = class }
    for key, fn in pairs(metamethods) do
      meta[key] = fn
    end
    return setmetatable(class, { __index = super, __call = function(_, ...) return construct(meta, ...) end })
  end

  local root = new_class(root_name)

  function root:extend(name)
    if type(name) ~= "string" then
      core.raise("extend: call it as %s:extend(name), with a string, not %s", root_name, arguments.describe(name))
    end
    return new_class(name, self)
  end

  function root:is_a(class)
    local own = getmetatable(self).class
    while own and own ~= class do
      own = own.super
    end
    return own ~= nil
  end

  return root
end
