-- Reads the LuaCATS annotations of a Lua file.
local annotations = {}

---A parameter, a result or a field.
---@class taper.Typed
---@field name string "" for a result
---@field type string
---@field text string

---A run of `---` lines.
---@class taper.Block
---@field text string the prose
---@field code string the line below it
---@field params taper.Typed[]
---@field returns taper.Typed[]
---@field fields taper.Typed[]
---@field class? string
---@field parent? string
---@field alias? string what `class` stands for
---@field overload? taper.Typed[] the parameters with which it is called
---@field file taper.Annotations
---@field hidden? boolean

---@class taper.Annotations
---@field header string the comment that opens the file
---@field lines string[]
---@field blocks taper.Block[]
---@field above table<integer, taper.Block> by the number of the line below the block

local NESTING = { ["("] = 1, ["{"] = 1, ["["] = 1, ["<"] = 1, [")"] = -1, ["}"] = -1, ["]"] = -1, [">"] = -1 }

---Splits "TYPE description". The type ends at the first space outside brackets with no `,`, `:` or `|` beside it.
local function split_typed(name, rest)
  local depth, masked = 0, rest:gsub('%b""', function(literal) return ("_"):rep(#literal) end)
  for at, character in masked:gmatch("()(.)") do
    depth = depth + (NESTING[character] or 0)
    if character == " " and depth == 0 and not rest:sub(at - 1, at + 1):find("[,:|]") then
      return { name = name, type = rest:sub(1, at - 1), text = rest:sub(at + 1):gsub("^# *", "") }
    end
  end
  return { name = name, type = rest, text = "" }
end

---The parameters in "fun(a: T, b?: U): R".
local function parameters_of(signature)
  local list, params, depth, first = signature:match("%b()"):sub(2, -2) .. ",", {}, 0, 1
  for at, character in list:gmatch("()(.)") do
    depth = depth + (NESTING[character] or 0)
    if character == "," and depth == 0 then
      local name, type = list:sub(first, at - 1):match("([^%s:]+):?%s*(.*)")
      params[#params + 1], first = name and { name = name, type = type ~= "" and type or "any", text = "" }, at + 1
    end
  end
  return params
end

local function added(list, typed)
  list[#list + 1] = typed
  return typed
end

---Gives the parameter, result or field that the tag describes, if any. Prose on the next lines continues its text.
local function add_tag(block, tag, rest)
  local name, after = rest:match("^(%S*)%s*(.*)$")
  if tag == "param" then
    return added(block.params, split_typed(name, after))
  elseif tag == "return" then
    return added(block.returns, split_typed("", (rest:gsub(" %.%.%.$", "..."))))
  elseif tag == "field" and name ~= "private" and name ~= "package" and name:find("^%a.*[^_]$") then
    return added(block.fields, split_typed(name, after))
  elseif tag == "class" then
    block.class, block.parent = rest:match("^[%w_.]+"), rest:match(":%s*([%w_.]+)")
  elseif tag == "alias" then
    block.class, block.alias = name, after
  elseif tag == "overload" and rest:find("^fun%b()") then
    block.overload = parameters_of(rest)
  elseif tag == "private" or tag == "package" or tag == "nodoc" then
    block.hidden = true
  end
end

---@param source string
---@return taper.Annotations
function annotations.parse(source)
  local file, header, block, typed = { lines = {}, blocks = {}, above = {} }, {}, nil, nil
  for line in (source .. "\n"):gmatch("(.-)\r?\n") do
    table.insert(file.lines, line)
    if #header == #file.lines - 1 then header[#header + 1] = line:match("^%-%- (.*)") end
    local comment = line:match("^%s*%-%-%-([^-].*)") or line:match("^%s*%-%-%-()$") and ""
    if comment then
      block = block or { text = "", params = {}, returns = {}, fields = {}, file = file }
      local tag, rest = comment:match("^@(%w+)%s*(.*)$")
      if tag then
        typed = add_tag(block, tag, rest)
      elseif typed then
        typed.text = (typed.text .. " " .. comment):match("^%s*(.-)%s*$")
      else
        block.text = block.text == "" and comment or block.text .. "\n" .. comment
      end
    elseif block then
      block.code, file.above[#file.lines] = line, block
      table.insert(file.blocks, block)
      block, typed = nil, nil
    end
  end
  file.header = table.concat(header, "\n")
  return file
end

local parsed = {}

---Parses a file, once. One that cannot be read has no annotations.
---@param path string
---@return taper.Annotations
function annotations.read(path)
  if not parsed[path] then
    local file = io.open(path, "rb")
    parsed[path] = annotations.parse(file and file:read("*a") or "")
    if file then file:close() end
  end
  return parsed[path]
end

return annotations
