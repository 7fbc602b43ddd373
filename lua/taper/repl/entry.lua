-- What the annotations say about a value: the source of both `?name` and the reference manual.
local annotations = require "taper.repl.annotations"
local arguments = require "taper.internal.arguments"
local handle = require "taper.tensor.handle"
local pointwise = require "taper.tensor.pointwise"

local entry = {}

---@class taper.Entry
---@field kind "function"|"class"|"module"|"value"
---@field signature string
---@field text string
---@field params taper.Typed[]
---@field returns taper.Typed[]
---@field fields taper.Typed[]
---@field hidden? boolean
---@field class? string the name of its `@class`
---@field derived_from? string the tensor method that it is another form of
---@field source? string "file:line"

local function module_file(name) return package.searchpath(name, package.path) end

---The first block of the loaded library that `test` accepts.
---@param test fun(block: taper.Block): any
---@return taper.Block?
local function find_block(test)
  for _, name in ipairs(arguments.sorted_keys(package.loaded)) do
    local path = name:find("^taper") and not name:find("^taper%.repl") and module_file(name)
    for _, block in ipairs(path and annotations.read(path).blocks or {}) do
      if test(block) then return block end
    end
  end
end

---The `@class` of this name.
---@param name string
---@return taper.Block?
function entry.class(name)
  return find_block(function(block) return block.class == name and #block.fields > 0 end)
    or find_block(function(block) return block.class == name end)
end

local function assigns(block, name)
  return block.code:find("^%s*[%w_.]*%f[%w_]" .. name .. "%s*=") or block.code:find("^local " .. name .. "%s*=")
end

local function new_entry(kind, signature, block)
  block = block or {}
  return { kind = kind, signature = signature, text = block.text or "", params = block.params or {},
    returns = block.returns or {}, fields = block.fields or {}, hidden = block.hidden, class = block.class }
end

---A signature such as "tp.zeros(shape, options?)". The names come from `fn` if it is given, else from the annotations.
local function call_text(path, params, fn)
  local names, annotated, info = {}, {}, fn and debug.getinfo(fn, "u")
  for i, param in ipairs(params) do
    names[i], annotated[param.name:gsub("%?$", "")] = param.name, param.name
  end
  if info then
    names = {}
    for i = 1, info.nparams do
      names[i] = annotated[debug.getlocal(fn, i)] or debug.getlocal(fn, i)
    end
    if info.isvararg then names[#names + 1] = "..." end
  end
  if names[1] == "self" or info and path:find(":") then table.remove(names, 1) end
  return ("%s(%s)"):format(path, table.concat(names, ", "))
end

local function op_entry(path, name, fn)
  local op = name:gsub("_$", "")
  local row = pointwise.rows[op]
  if not row or debug.getinfo(fn, "S").source ~= debug.getinfo(pointwise.ops[op], "S").source then return nil end
  local text = "By element, with broadcasting: " .. row.help:gsub(", by element$", "") .. "."
  if path:find(":") then text = text .. " The tensor is a." end
  if op ~= name then text = text .. " Writes the result into a." end
  local operands = table.concat({ "a", "b", "c", "d" }, ", ", path:find(":") and 2 or 1, row.arity)
  return new_entry("function", ("%s(%s)"):format(path, operands), { text = text })
end

local function block_above(fn)
  local info = debug.getinfo(fn, "S")
  local path = info.source:match("^@(.*)")
  if path then return annotations.read(path).above[info.linedefined], path .. ":" .. info.linedefined end
end

---The entry of a function that is generated from a tensor method, as tp.sum is from Tensor:sum and Tensor:clamp_ from
---Tensor:clamp. It has no annotations, so it borrows the method's.
local function derived_entry(path, name, fn)
  local in_place = name:match("^(.*)_$")
  local method = handle.Tensor[in_place or name]
  local made_here = debug.getinfo(fn, "S").source:find("taper/tensor/")
  if not method or arguments.original(method) == fn or not made_here then return nil end
  local found = entry.of("Tensor:" .. (in_place or name), method)
  local parameters = found.signature:match("%((.*)%)")
  if not path:find(":") then parameters = parameters == "" and "x" or "x, " .. parameters end
  found.signature, found.derived_from = ("%s(%s)"):format(path, parameters), in_place or name
  if in_place then found.text = ("Like %s, but writes the result into the tensor."):format(in_place) end
  return found
end

local function function_entry(path, name, fn)
  local block, source = block_above(fn)
  local derived = not block and derived_entry(path, name, fn)
  if derived then return derived end
  if not block or block.text == "" or not block.code:find("%f[%w_]" .. name .. "%f[^%w_]") then
    -- For an alias or a generated function, the description is above the line that assigns it.
    block = find_block(function(other) return other.text ~= "" and assigns(other, name) end) or block
  end
  local found = new_entry("function", call_text(path, block and block.params or {}, fn), block)
  found.source = source
  return found
end

local function class_entry(path, name, class)
  local function names_it(block)
    return block.text ~= "" and (assigns(block, name) or (block.class or ""):match("%w+$") == name)
  end
  local block = find_block(function(other) return other.class and names_it(other) end) or find_block(names_it)
  local found, init = new_entry("class", path .. "()", block), class.init
  if block and block.overload and not rawget(class, "init") then
    found.params, found.signature = block.overload, call_text(path, block.overload)
  elseif type(init) == "function" then
    init = arguments.original(init)
    local constructor = new_entry("function", "", (block_above(init)))
    found.params, found.signature = constructor.params, call_text(path, constructor.params, init)
    if rawget(class, "init") then found.text = (found.text .. "\n" .. constructor.text):match("^\n*(.-)\n*$") end
  end
  return found
end

---Describes a function, class, module or other value.
---@param path string how the value is reached, such as "tp.zeros" or "Tensor:sum"
---@param value any
---@return taper.Entry
function entry.of(path, value)
  local name = path:match("[%w_]*$")
  if type(value) == "function" then
    value = arguments.original(value)
    return op_entry(path, name, value) or function_entry(path, name, value)
  end
  if type(value) == "table" then
    local is_class = rawget(value, "class_name") or name:find("^%u") and getmetatable(value)
    if is_class then return class_entry(path, name, value) end
    for _, module in ipairs(arguments.sorted_keys(package.loaded)) do
      if rawequal(package.loaded[module], value) and module_file(module) then
        return new_entry("module", path, { text = annotations.read(module_file(module)).header })
      end
    end
  end
  local block = path:find("%.") and find_block(function(other) return assigns(other, name) end) or nil
  return new_entry("value", path, block)
end

---The entry for a value whose `@class` is known.
---@param path string
---@param class string
---@return taper.Entry
function entry.of_class(path, class) return new_entry("value", path, entry.class(class)) end

---The documented methods of a `@class` that is a local table of its file.
---@param path string
---@param class taper.Block
---@return taper.Entry[]
function entry.methods(path, class)
  local variable, methods = class.code:match("^local ([%w_]+)"), {}
  for _, block in ipairs(variable and class.file.blocks or {}) do
    local name = block.code:match("^function " .. variable .. ":(%a[%w_]*)%(")
    if name and not block.hidden and not name:find("_$") then
      methods[#methods + 1] = new_entry("function", call_text(path .. ":" .. name, block.params), block)
    end
  end
  return methods
end

---The fields, inherited ones too, of the option tables that a type names: the classes that end in Options or Config.
---@param type string
---@return taper.Typed[]
function entry.options(type)
  local fields = {}
  for name in type:gmatch("taper%.[%w_.]+") do
    local class = (name:find("Options$") or name:find("Config$")) and entry.class(name)
    while class do
      for _, field in ipairs(class.fields) do
        fields[#fields + 1] = field
      end
      class = class.parent and entry.class(class.parent)
    end
  end
  return fields
end

return entry
