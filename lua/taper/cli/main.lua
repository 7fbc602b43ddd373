-- The taper command: the REPL, a file or a line of Lua, or the module of a subcommand.
local ffi = require "ffi"
local annotations = require "taper.repl.annotations"
local core = require "taper.internal.core"
local errors = require "taper.repl.errors"

local C, plain_exit = core.C, os.exit

ffi.cdef 'int tp_stream_error(void *stream) asm("ferror");'

local FAILED, MISUSED, INTERRUPTED = 1, 2, 130
local COMMANDS = { "train", "compare", "sensitivity", "quantize", "eval", "generate", "tokenize", "bench", "doctor" }

local USAGE = [[
usage: taper                      start the REPL
       taper [-i] FILE [ARG...]   run a Lua file; "-" is standard input
       taper [-i] -e CODE         run Lua code, with the REPL's names (tp, nn, optim, amp)
       taper COMMAND [OPTION...]  run a command; each has its own --help

options:
  -i          enter the REPL afterwards
  -h, --help  show this text
  --version   show the version

commands:
]]

local function command_file(name)
  return name ~= "main" and name:find("^%a+$") and package.searchpath("taper.cli." .. name, package.path)
end

local function print_help()
  io.write(USAGE)
  for _, name in ipairs(COMMANDS) do
    local file = command_file(name)
    if file then print(("  %-11s  %s"):format(name, annotations.read(file).header:match(":%s*([^\n]*)") or "")) end
  end
  return 0
end

local function misuse(format, ...)
  io.stderr:write("taper: ", format:format(...), "; see taper --help\n")
  return MISUSED
end

---Calls `fn(...)`, and gives an exit status and its result. An error is printed after `prefix`.
local function guarded(prefix, handler, fn, ...)
  core.check(C.tp_catch_interrupts, true)
  local ok, result = xpcall(fn, handler, ...)
  if ok then return C.tp_take_interrupt() and INTERRUPTED or 0, result end
  if result == nil then return FAILED end
  io.stdout:flush()
  io.stderr:write(prefix, ": ", result, "\n")
  return errors.is_interrupt(result) and INTERRUPTED or FAILED
end

local function run_command(name, args)
  local function command() return require("taper.cli." .. name)(args) end
  local status, result = guarded("taper " .. name, errors.for_command, command)
  return result or status
end

local function run_chunk(chunk, problem, ...)
  if chunk then return (guarded("taper", errors.with_traceback, chunk, ...)) end
  io.stderr:write("taper: ", problem, "\n")
  return FAILED
end

local function run_file(path, args)
  local chunk, problem = loadfile(path ~= "-" and path or nil)
  if problem and problem:find("^cannot open") and path:find("^%a+$") then
    return misuse("%q is neither a command nor a file", path)
  end
  args[0] = path
  _G.arg = args
  return run_chunk(chunk, problem, unpack(args))
end

---Ends the process, with a failure if any of its standard output was not written.
local function exit(status, close)
  local flushed, _, code = io.stdout:flush()
  if flushed and ffi.C.tp_stream_error(io.stdout) == 0 then return plain_exit(status, close) end
  if status ~= 0 and status ~= true and status ~= nil then return plain_exit(status, close) end
  local cause = code and ": " .. ffi.string(C.tp_system_cause(code)) or ""
  io.stderr:write("taper: cannot write to standard output", cause, "\n")
  return plain_exit(FAILED, close)
end

local function main(args)
  local interactive, session, status = #args == 0, require("taper.repl.session").new(), nil
  while args[1] and (status or 0) == 0 do
    local word = table.remove(args, 1)
    if word == "-h" or word == "--help" then
      return print_help()
    elseif word == "--version" then
      print("taper " .. require "taper.internal.version")
      return 0
    elseif word == "-i" then
      interactive = true
    elseif word == "-e" then
      if not args[1] then return misuse("-e needs code to run") end
      local chunk, problem = loadstring(table.remove(args, 1), "=(command line)")
      status = run_chunk(chunk and setfenv(chunk, session.environment), problem)
    elseif word:find("^%-.") then
      return misuse("unknown option %s", word)
    elseif command_file(word) then
      return interactive and misuse("-i cannot go with the command %s", word) or run_command(word, args)
    else
      status = run_file(word, args)
      break
    end
  end
  return interactive and require("taper.repl").run(session) or status
end

os.exit = exit -- luacheck: ignore 122 (scripts and argparse end the process through it)
os.exit(main({ unpack(arg) }), true)
