-- Rewrites a chunk's top-level `local` declarations as assignments, so that they outlive the chunk.
local locals = {}

local DEPTH = { ["function"] = 1, ["do"] = 1, ["if"] = 1, ["repeat"] = 1, ["end"] = -1, ["until"] = -1 }

local function long_bracket_end(source, at)
  local level = source:match("^%[(=*)%[", at)
  return level and select(2, source:find("]" .. level .. "]", at, true))
end

local function string_end(source, at)
  local quote = source:sub(at, at)
  repeat
    at = source:find("[\\" .. quote .. "]", at + 1)
    local escape = source:sub(at, at) == "\\"
    if escape then at = at + 1 end
  until not escape
  return at
end

---Splits valid source into names, keywords and punctuation. Comments are skipped, and a string is one token.
---@return {text: string, first: integer, last: integer}[]
local function tokenize(source)
  local tokens, at = {}, source:find("%S")
  while at do
    local last
    if source:find("^%-%-", at) then
      last = long_bracket_end(source, at + 2) or source:find("\n", at) or #source
    else
      local word = source:match("^[%w_\128-\255]+", at)
      last = word and at + #word - 1
        or source:find("^[\"']", at) and string_end(source, at)
        or long_bracket_end(source, at)
        or at
      tokens[#tokens + 1] = { text = word or source:sub(at, at), first = at, last = last }
    end
    at = source:find("%S", last + 1)
  end
  return tokens
end

---The source without its top-level `local`s, on the same lines, and the names that they declared.
---@param source string valid Lua
---@return string, string[]
function locals.lift(source)
  local tokens, pieces, names, copied, depth = tokenize(source), {}, {}, 0, 0
  for i, token in ipairs(tokens) do
    depth = depth + (DEPTH[token.text] or 0)
    if depth == 0 and token.text == "local" then
      pieces[#pieces + 1] = source:sub(copied + 1, token.first - 1)
      copied = token.last
      local is_function = tokens[i + 1].text == "function"
      local at = is_function and i or i - 1
      repeat
        at = at + 2
        names[#names + 1] = tokens[at].text
        local after = tokens[at + 1] and tokens[at + 1].text
        if not is_function and after ~= "," and after ~= "=" then
          pieces[#pieces + 1] = source:sub(copied + 1, tokens[at].last) .. (after == ";" and " = nil" or " = nil;")
          copied = tokens[at].last
        end
      until after ~= ","
    end
  end
  return table.concat(pieces) .. source:sub(copied + 1), names
end

return locals
