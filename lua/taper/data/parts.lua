-- Cuts long documents into parts that give the whole document's tokens, so that they share out over cores.
local ffi = require "ffi"
local file = require "taper.io.file"
local scope = require "taper.tensor.scope"
local utf8 = require "taper.internal.utf8"

local parts = {}

local CONTEXT, TRIES, LONGEST = 256, 64, 2 ^ 25
local BARE = { add_special_tokens = false }

local function encode(tokenizer, text, options)
  return scope.scope(function() return tokenizer:encode_tensor(text, options):tobytes() end)
end

---A position from `from` on where the text can be cut. Tokenizers differ in where that is, so this one is asked: the
---text around the cut must give the same ids whole and in two. Spaces and line ends are tried, else any character.
local function seam(tokenizer, text, from)
  local at = from
  for _ = 1, TRIES do
    local near = text:sub(at, at + CONTEXT):match("()[ \n]")
    at = utf8.boundary(text, near and at + near - 1 or at)
    if at + CONTEXT > #text then return nil end
    if not tokenizer then return at end
    local left = text:sub(utf8.boundary(text, at - CONTEXT), at - 1)
    local right = text:sub(at, utf8.boundary(text, at + CONTEXT) - 1)
    local apart = encode(tokenizer, left, BARE) .. encode(tokenizer, right, BARE)
    local in_number = text:sub(at - 1, at):find("%d%d") -- digits are grouped from a start that may lie further back
    if not in_number and apart == encode(tokenizer, left .. right, BARE) then return at end
    at = at + 1
  end
end

---@class taper.Part
---@field text string
---@field first boolean it starts its document
---@field last boolean

---A function that takes what text.each gives, and the file's path, and hands parts of about `size` bytes to `visit`.
---@param tokenizer? taper.Tokenizer
---@param size integer
---@param visit fun(part: taper.Part)
---@return fun(text: string, more: boolean, path: string)
function parts.cutter(tokenizer, size, visit)
  local rest, first = "", true
  return function(text, more, path)
    text = rest .. text
    local from = 1
    for near = size, #text, size do
      local at = near > from and seam(tokenizer, text, near)
      if at then
        visit({ text = text:sub(from, at - 1), first = first, last = false })
        from, first = at, false
      end
    end
    rest = text:sub(from)
    if #rest > LONGEST then file.refuse(path, "it has 32 MiB of text that the tokenizer cannot take in parts") end
    if more then return end
    if rest ~= "" then visit({ text = rest, first = first, last = true }) end
    rest, first = "", true
  end
end

local function widened(part)
  local text = part.last and part.text:byte(-1) ~= 10 and part.text .. "\n" or part.text
  local ids = ffi.new("int32_t[?]", #text)
  for i = 1, #text do
    ids[i - 1] = text:byte(i)
  end
  return ffi.string(ids, 4 * #text)
end

---A function from a part to the bytes of its int32 ids, which are those that tp.data.open gives.
---@param tokenizer? taper.Tokenizer
---@return fun(part: taper.Part): string
function parts.encoder(tokenizer)
  if not tokenizer then return widened end
  local wrapped, bare = encode(tokenizer, "a"), encode(tokenizer, "a", BARE)
  local at = 1
  while at <= #wrapped and wrapped:sub(at, at + #bare - 1) ~= bare do
    at = at + 4
  end
  local eos = tokenizer.eos and ffi.string(ffi.new("int32_t[1]", tokenizer.eos), 4) or ""
  local before, after = wrapped:sub(1, at - 1), wrapped:sub(at + #bare) .. eos
  return function(part)
    return (part.first and before or "") .. encode(tokenizer, part.text, BARE) .. (part.last and after or "")
  end
end

return parts
