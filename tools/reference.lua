-- usage: taper reference.lua OUTPUT
-- Writes the reference manual from the annotations, as `?name` reads them.
local arguments = require "taper.internal.arguments"
local entry = require "taper.repl.entry"
local fs = require "taper.io.fs"
local handle = require "taper.tensor.handle"
local names = require "taper.repl.names"
local pointwise = require "taper.tensor.pointwise"
local text = require "taper.internal.text"
local tp = require "taper"

local lines, documented, types, queue = {}, {}, { ["taper.Tensor"] = true }, {}

local TYPE_NAME = "taper%.[%w_.]*%u[%w_]*"

local undescribed = {}

local function add(format, ...) lines[#lines + 1] = format:format(...) end

---Notes the types that a text names, for the last chapter.
local function mention(prose)
  for name in prose:gmatch(TYPE_NAME) do
    if not types[name] then queue[#queue + 1] = name end
    types[name] = true
  end
  return prose
end

local function type_text(type) return "`" .. mention(type):gsub("taper%.", "") .. "`" end

local function add_typed(label, typed)
  add("- %s %s%s", label, type_text(typed.type), typed.text ~= "" and ": " .. mention(typed.text) or "")
end

---Whether a type names a class that is marked @nodoc. A field of such a type is the library's own, and is left out.
local function is_internal(type)
  for name in type:gmatch(TYPE_NAME) do
    if (entry.class(name) or {}).hidden then return true end
  end
  return false
end

local function add_entry(found)
  if found.text == "" and found.kind ~= "value" then undescribed[#undescribed + 1] = found.signature:match("[^(]*") end
  add("\n### `%s`", found.signature)
  if found.text ~= "" then add("\n%s", mention(found.text)) end
  local before = #lines
  for _, list in ipairs({ found.params, found.fields }) do
    for _, typed in ipairs(list) do
      local label = list == found.fields and found.kind == "class" and "field `%s`" or "`%s`"
      if typed.name ~= "self" and not is_internal(typed.type) then add_typed(label:format(typed.name), typed) end
    end
  end
  for _, result in ipairs(found.returns) do
    add_typed("returns", result)
  end
  if #lines > before then table.insert(lines, before + 1, "") end
end

local function is_op(name, value)
  local op = name:gsub("_$", "")
  return pointwise.rows[op] and type(value) == "function" and not entry.of(name, value).source
end

local function add_methods(path, class)
  for _, name in ipairs(arguments.sorted_keys(class)) do
    local found = type(class[name]) == "function" and name:find("^%a") and entry.of(path .. ":" .. name, class[name])
    if found and name ~= "init" and not found.hidden and found.text ~= "" then add_entry(found) end
  end
end

---Documents the members of a module or class. Gives, as a paragraph, the names of those generated from tensor methods.
local function add_members(prefix, owner, members)
  local derived = {}
  for _, name in ipairs(members) do
    local path, value = prefix .. name, owner[name]
    local found = name:find("^%a") and not is_op(name, value) and entry.of(path, value)
    if found and found.derived_from then
      derived[#derived + 1] = "`" .. name .. "`"
    elseif found and documented[value] then
      if documented[value] ~= true then add("\n### `%s`\n\nThe same as `%s`.", path, documented[value]) end
    elseif found and not found.hidden and (found.kind ~= "value" or found.text ~= "") then
      if type(value) == "function" or type(value) == "table" then documented[value] = path end
      add_entry(found)
      if found.kind == "class" then
        types[found.class or ""] = "shown"
        add_methods(name, value)
      elseif found.kind == "module" then
        add_members(path .. ".", value, names.members(value))
      end
    end
  end
  return text.wrap(table.concat(derived, ", "), 120, "")
end

local function add_ops()
  add("\n## Pointwise ops\n")
  add("Each is a function, `tp.add(a, b)`; a method, `a:add(b)`; and a method that writes into `a`,")
  add("`a:add_(b)`. Operands broadcast, and all but one may be numbers.\n\n| Op | Gives |\n|---|---|")
  for _, name in ipairs(arguments.sorted_keys(pointwise.rows)) do
    local row = pointwise.rows[name]
    add("| `%s(%s)` | %s |", name, ("a, b, c, d"):sub(1, 3 * row.arity - 2), (row.help:gsub("[|*<]", "\\%0")))
  end
end

local function add_type(name)
  local class = types[name] ~= "shown" and entry.class(name)
  if not class or class.hidden then return end
  local short = name:gsub("^taper%.", "")
  local found = entry.of_class(short, name)
  if class.alias then found.text = found.text .. (found.text ~= "" and "\n" or "") .. type_text(class.alias) end
  if class.parent then found.text = ("%s\nIt has the fields of %s too."):format(found.text, type_text(class.parent)) end
  found.text = found.text:gsub("^\n", "")
  add_entry(found)
  for _, method in ipairs(entry.methods(short, class)) do
    add_entry(method)
  end
end

local PRELUDE = { nn = "nn", optim = "optim", amp = "amp" }
local contents = { "[tp](#tp)", "[Tensor](#tensor)", "[Pointwise ops](#pointwise-ops)" }
for _, name in ipairs(names.MODULES) do
  local path = PRELUDE[name] or "tp." .. name
  documented[tp[name]], contents[#contents + 1] = true, ("[%s](#%s)"):format(path, (path:gsub("%.", "")))
end

add("# Reference\n\nGenerated from the annotations by `make reference`. In the REPL, `?name` shows the same text.")
add("A `?` marks what may be left out.\n\n%s, [Types](#types)", table.concat(contents, ", "))
add("\n## tp")
local functions = add_members("tp.", tp, names.members(tp))
add("\n### Tensor methods as functions\n\n`tp.sum(x, 1)` is `x:sum(1)`. These have both forms:\n\n%s", functions)
add("\n## Tensor")
add_entry(entry.of_class("Tensor", "taper.Tensor"))
local in_place = add_members("Tensor:", handle.Tensor, arguments.sorted_keys(handle.Tensor))
add("\n### In place\n\nThese write the result of the method without `_` into the tensor:\n\n%s", in_place)
add_ops()
for _, name in ipairs(names.MODULES) do
  local path = PRELUDE[name] or "tp." .. name
  add("\n## %s\n\n%s", path, entry.of(path, tp[name]).text)
  add_members(path .. ".", tp[name], names.members(tp[name]))
end
add("\n## Types")
for _, name in ipairs(queue) do
  add_type(name)
end
fs.write(assert(arg[1], "usage: taper reference.lua OUTPUT"), table.concat(lines, "\n") .. "\n")
if #undescribed > 0 then io.stderr:write("These have no description: ", table.concat(undescribed, " "), "\n") end
