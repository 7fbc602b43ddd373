-- The names that a session can reach, for completion and help.
local arguments = require "taper.internal.arguments"
local handle = require "taper.tensor.handle"

local names = {}

---The public modules, which `taper` loads on first use, in the order of the reference manual's chapters.
names.MODULES = { "nn", "optim", "amp", "hif8", "precision", "data", "train", "lab", "models", "tokenizer", "dist",
  "cuda", "gemm", "probe", "testing", "fs", "json", "quantization", "linalg" }

local KEYWORDS = { "break", "else", "elseif", "false", "function", "local", "repeat", "return", "then", "true", "until",
  "while" }

local function add_keys(found, map)
  for key in next, map do
    if type(key) == "string" and key:find("^[%a_][%w_]*$") then found[key] = true end
  end
end

---Adds the fields that a module loads on first use. They are the keys of an upvalue, LAZY or FIELDS, of its `__index`.
local function add_lazy_keys(found, index)
  for i = 1, debug.getinfo(index, "u").nups do
    local name, list = debug.getupvalue(index, i)
    if name == "LAZY" or name == "FIELDS" then add_keys(found, list) end
  end
end

---The fields of a value, inherited ones too, sorted.
---@param value any
---@return string[]
function names.members(value)
  local found, seen = {}, {}
  if handle.is_tensor(value) then
    add_keys(found, handle.getters)
    value = handle.Tensor
  elseif type(value) == "string" then
    value = string
  elseif rawequal(value, package.loaded.taper) then
    for _, name in ipairs(names.MODULES) do
      found[name] = true
    end
  end
  while type(value) == "table" and not seen[value] do
    seen[value] = true
    add_keys(found, value)
    local meta = debug.getmetatable(value)
    local index = meta and rawget(meta, "__index")
    if type(index) == "function" then add_lazy_keys(found, index) end
    value = type(index) == "table" and index or meta and rawget(meta, "class")
  end
  return arguments.sorted_keys(found)
end

---The value at a path such as `model.blocks[1].norm` or `x:sum`, or nil. It calls nothing but `__index`.
---@param root table
---@param path string
---@return any
function names.resolve(root, path)
  local ok, value = pcall(function()
    for key in path:gmatch("[%w_]+") do
      root = root[tonumber(key) or key]
    end
    return root
  end)
  if ok then return value end
end

local function top_level(session)
  local found = {}
  add_keys(found, _G)
  add_keys(found, session.declared)
  add_keys(found, session.PRELUDE)
  for _, keyword in ipairs(KEYWORDS) do
    found[keyword] = true
  end
  return arguments.sorted_keys(found)
end

---The names that could finish the end of `line`, and the part of them that is typed.
---@param session taper.Session
---@param line string
---@return string[], string
function names.complete(session, line)
  local before, typed = line:match("^(.-)([%w_]*)$")
  local candidates
  if before:find("%):$") then
    candidates = names.members(handle.placeholder) -- most calls give a tensor, and we must not run this one
  elseif before:find("[^.][.:]$") then
    local path = before:gsub("%[(%d+)%]", ".%1"):gsub("%.%.", " "):match("([%a_][%w_.]*)[.:]$")
    candidates = names.members(path and names.resolve(session.environment, path))
  else
    candidates = top_level(session)
  end
  local matches = {}
  for _, name in ipairs(candidates) do
    local hidden = typed == "" and name:find("^_")
    if name:sub(1, #typed) == typed and not hidden then matches[#matches + 1] = name end
  end
  return matches, typed
end

return names
