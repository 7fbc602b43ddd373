-- Where the REPL's lines come from: the line editor on a terminal, else standard input as it is.
local ffi = require "ffi"
local core = require "taper.internal.core"
local text = require "taper.internal.text"

local C = core.C

local input = {}

---Gives a line; false after Ctrl-C; nil at the end.
---@alias taper.Reader fun(prompt: string): string|false|nil

local function common_prefix(sorted)
  local first, last, length = sorted[1] or "", sorted[#sorted] or "", 0
  while length < #first and first:byte(length + 1) == last:byte(length + 1) do
    length = length + 1
  end
  return first:sub(1, length)
end

local function answer_tab(editor, session, line)
  if not line:find("[%w_.:?]$") then return C.tp_editor_complete(editor, "  ", "") end
  local matches, typed = require("taper.repl.names").complete(session, line)
  local insertion = common_prefix(matches):sub(#typed + 1)
  local choices = insertion == "" and #matches > 1 and text.columns(matches, C.tp_terminal_columns(1)) or ""
  C.tp_editor_complete(editor, insertion, choices)
end

local function history_file()
  local path = os.getenv("TAPER_HISTORY") or os.getenv("HOME") and os.getenv("HOME") .. "/.taper_history"
  return path ~= "" and path or nil
end

---@return string?
function input.piped() return io.stdin:read("*l") end

local function unedited(prompt)
  io.stdout:write(prompt):flush()
  return input.piped()
end

---@param session taper.Session
---@return taper.Reader
function input.terminal(session)
  if C.tp_terminal_columns(1) == 0 then return unedited end
  local editor, line = C.tp_editor_new(history_file()), ffi.new("const char *[1]")
  if editor == nil then
    core.warn("%s", ffi.string(C.tp_last_error()))
    return unedited
  end
  ffi.gc(editor, C.tp_editor_free)
  return function(prompt)
    local event = C.tp_editor_read(editor, prompt, line)
    while event == C.TP_EDITOR_TAB do
      answer_tab(editor, session, ffi.string(line[0]))
      event = C.tp_editor_read(editor, prompt, line)
    end
    if event == C.TP_EDITOR_LINE then return ffi.string(line[0]) end
    print(event == C.TP_EDITOR_CANCEL and "^C" or "")
    if event == C.TP_EDITOR_CANCEL then return false end
  end
end

return input
