-- Formats the help that `?name` prints.
local entry = require "taper.repl.entry"
local handle = require "taper.tensor.handle"
local names = require "taper.repl.names"
local text = require "taper.internal.text"

local help = {}

local WIDTH = 100

local OVERVIEW = [[
Type Lua: expressions print themselves, `_` is the last result, and top-level locals persist.
tp, nn, optim and amp are ready to use.

  ?name                 help, as in ?tp.randn, ?nn.Linear, ?x:sum or ?softmax
  ?tp                   what a module holds
  tp.explain(fn, ...)   the kernels that fn becomes
  tp.bench(fn)          how fast it is, against the device's ceilings
  tp.profile(fn)        where its time goes
  tp.kernel({...})      a CUDA kernel of your own

Tab completes, Up and Ctrl-R search the history, Ctrl-C stops what is running, Ctrl-D leaves.]]

local PREFIXES = { "", "tp.", "Tensor:", "nn.", "optim.", "amp.", "nn.Module:" }

local function lookup(environment, path)
  local member = path:match("^Tensor[.:](.*)")
  if member then return handle.Tensor[member] end
  if path == "Tensor" then return handle.placeholder end
  return names.resolve(environment, path)
end

local function add_typed(lines, indent, label, typed)
  local line = ("%s %s%s"):format(label, typed.type, typed.text ~= "" and " - " .. typed.text or "")
  lines[#lines + 1] = text.wrap(line, WIDTH, indent .. "  "):sub(3)
end

local function format(found, value)
  local lines = { found.signature }
  for paragraph in (found.text .. "\n\n"):gmatch("(%S.-)\n\n") do
    lines[#lines + 1] = text.wrap(paragraph, WIDTH, "  ")
  end
  if #found.params + #found.returns + #found.fields > 0 then lines[#lines + 1] = "" end
  for _, list in ipairs({ found.params, found.fields }) do
    for _, param in ipairs(list) do
      if param.name ~= "self" then add_typed(lines, "  ", param.name .. ":", param) end
      for _, field in ipairs(entry.options(param.type)) do
        add_typed(lines, "    ", field.name .. ":", field)
      end
    end
  end
  for _, result in ipairs(found.returns) do
    add_typed(lines, "  ", "returns", result)
  end
  for _, field in ipairs(entry.options(found.text)) do
    add_typed(lines, "  ", "option " .. field.name .. ":", field)
  end
  local members = {}
  for _, name in ipairs(names.members(value)) do
    if not name:find("^_") then members[#members + 1] = name end
  end
  if #members > 0 then lines[#lines + 1] = "\n  " .. text.columns(members, WIDTH - 2):gsub("\n", "\n  ") end
  return table.concat(lines, "\n")
end

local function similar(environment, topic)
  local word, found = topic:match("([%w_]*)$"):lower(), {}
  for _, prefix in ipairs(PREFIXES) do
    local owner = prefix ~= "" and word ~= "" and lookup(environment, prefix:sub(1, -2))
    for _, name in ipairs(names.members(owner)) do
      if name:lower():find(word, 1, true) then found[#found + 1] = prefix .. name end
    end
  end
  return #found > 0 and ". Similar names:\n" .. text.columns(found, WIDTH) or ""
end

---@param environment table the names in reach
---@param topic string
---@return string
function help.text(environment, topic)
  if topic == "" then return OVERVIEW end
  topic = topic:gsub("%(.*%)$", "")
  if entry.class(topic) then return format(entry.of_class(topic, topic)) end
  for _, prefix in ipairs(PREFIXES) do
    local value = topic:find("^[%a_][%w_.:%[%]]*$") and lookup(environment, prefix .. topic)
    if value then
      local found = entry.of(prefix .. topic, value)
      if handle.is_tensor(value) then found = entry.of_class(prefix .. topic, "taper.Tensor") end
      return format(found, value)
    end
  end
  return ("No help on %q%s"):format(topic, similar(environment, topic))
end

return help
