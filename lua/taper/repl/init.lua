-- The read-evaluate-print loop. This folder also holds completion, help and the display of values; the line editor
-- itself is core/io/editor.c. It may use every module but the commands.
local core = require "taper.internal.core"
local errors = require "taper.repl.errors"
local input = require "taper.repl.input"
local show = require "taper.repl.show"

local C = core.C

local repl = {}

local function print_results(session, ...)
  local texts = {}
  for i = 1, select("#", ...) do
    texts[i] = show((select(i, ...)))
  end
  if #texts == 0 then return end
  session.declared._ = { value = (...) }
  local line = table.concat(texts, "\t")
  print(line:find("\n") and table.concat(texts, "\n") or line)
end

---Reads lines until they compile. Gives a function that runs them; false after Ctrl-C; nil at the end of the input.
---@param session taper.Session
---@param read taper.Reader
---@return function|false|nil
local function read_input(session, read)
  local source = read("taper> ")
  if not source then return source end
  local topic = source:match("^%s*%?%s*(.-)%s*$")
  if topic then
    return function() print(require("taper.repl.help").text(session.environment, topic)) end
  end
  while true do
    local chunk, problem, unfinished = session:compile(source)
    if chunk then
      return function() print_results(session, chunk()) end
    end
    local more = nil
    if unfinished then more = read("   ... ") end
    if more == false then return false end
    if not more then
      return function() error(problem, 0) end
    end
    source = source .. "\n" .. more
  end
end

---Runs until the input ends, and gives the exit status: with piped input, 1 if any of it failed.
---@param session taper.Session
---@return integer
function repl.run(session)
  local interactive, status = C.tp_terminal_columns(0) > 0, 0
  core.check(C.tp_catch_interrupts, not interactive)
  if interactive then print(("Taper %s. Type ? for help; Ctrl-D leaves."):format(require "taper.internal.version")) end
  local read = interactive and input.terminal(session) or input.piped
  while true do
    local action = read_input(session, read)
    if action == nil then return interactive and 0 or status end
    local problem = action and session.attempt(action)
    io.stdout:flush()
    if problem then
      io.stderr:write(problem, "\n")
      if not interactive and errors.is_interrupt(problem) then return 130 end
      status = 1
    end
  end
end

return repl
