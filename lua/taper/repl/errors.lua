-- Errors as the command and the REPL show them: the message, and the user's own frames.
local errors = {}

local LIBRARY = debug.getinfo(1, "S").source:match("^(.*)repl/errors%.lua$")
local MOST_FRAMES = 12

---Whether a chunk of this name is one of Taper's own files.
---@param source string
---@return boolean
function errors.in_library(source)
  return source:sub(1, #LIBRARY) == LIBRARY or source:find("taper/cli/main%.lua$") ~= nil
end

---@param message string
---@return boolean
function errors.is_interrupt(message) return message:match("^[^\n]*"):find("interrupted$") ~= nil end

---A message handler that adds the frames outside the library, or with TAPER_DEBUG set, all of them.
---@param problem any
---@return string?
function errors.with_traceback(problem)
  if problem == nil then return nil end -- a bare error() is a request to fail quietly, as busted's is
  local lines = { tostring(problem) }
  if os.getenv("TAPER_DEBUG") then return debug.traceback(lines[1], 2) end
  for level = 2, math.huge do
    local frame = debug.getinfo(level, "Sln")
    if not frame then break end
    if #lines > MOST_FRAMES then return table.concat(lines, "\n") .. "\n  ..." end
    local place = frame.short_src .. ":" .. frame.currentline
    local in_message = #lines == 1 and lines[1]:sub(1, #place + 1) == place .. ":"
    if frame.currentline > 0 and not errors.in_library(frame.source) and not in_message then
      lines[#lines + 1] = ("  from %s%s"):format(place, frame.name and " in " .. frame.name or "")
    end
  end
  return table.concat(lines, "\n")
end

---A message handler for subcommands, whose users wrote no Lua: the message alone.
---@param problem any
---@return string
function errors.for_command(problem)
  if os.getenv("TAPER_DEBUG") then return debug.traceback(tostring(problem), 2) end
  return (tostring(problem):gsub("^.-taper/cli/main%.lua:%d+: ", ""))
end

return errors
