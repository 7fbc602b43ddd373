-- What a REPL remembers between inputs, and how it runs one.
local core = require "taper.internal.core"
local errors = require "taper.repl.errors"
local locals = require "taper.repl.locals"

local C = core.C

---@class taper.Session
---@field environment table what inputs see: the top-level locals, then the globals, then the prelude
---@field declared table<string, {value: any}> the top-level locals
local Session = {}
Session.__index = Session

---Names that need no `require`. They load on first use.
Session.PRELUDE = { tp = "taper", nn = "taper.nn", optim = "taper.optim", amp = "taper.amp" }

---@return taper.Session
function Session.new()
  local declared = {}
  local environment = setmetatable({}, {
    __index = function(_, name)
      if declared[name] then return declared[name].value end
      if type(_G[name]) == "nil" and Session.PRELUDE[name] then return require(Session.PRELUDE[name]) end
      return _G[name]
    end,
    __newindex = function(_, name, value)
      if declared[name] then
        declared[name].value = value
      else
        _G[name] = value
      end
    end,
  })
  return setmetatable({ environment = environment, declared = declared }, Session)
end

---Makes `name` a top-level local, which starts with the value that the name has.
---@param name string
function Session:declare(name) self.declared[name] = { value = self.environment[name] } end

local function unfinished(problem) return problem:find("near '<eof>'$") ~= nil end

---Compiles an expression or statements. Without a chunk, gives the error and whether more lines could complete it.
---@param source string
---@return function?, string?, boolean?
function Session:compile(source)
  local chunk, as_expression = loadstring("return " .. source .. "\n", "=stdin")
  if not chunk then
    local valid, problem = loadstring(source .. "\n", "=stdin")
    if not valid then return nil, problem, unfinished(problem) or unfinished(as_expression) end
    local lifted, names = locals.lift(source)
    chunk = assert(loadstring(lifted, "=stdin"))
    for _, name in ipairs(names) do
      self:declare(name)
    end
  end
  jit.off(chunk, true) -- LuaJIT runs no hook in a compiled loop, so Ctrl-C could not stop one
  return setfenv(chunk, self.environment)
end

local HOOK_PERIOD = 10000
local retry = 0

-- Lets Ctrl-C stop a loop that calls no op; ops check for it themselves. An error inside the library could leave it in
-- a bad state, so there the hook puts the interrupt back and tries again a few instructions later.
local function hook()
  if not C.tp_take_interrupt() then return end
  if errors.in_library(debug.getinfo(2, "S").source) then
    C.tp_interrupt()
    retry = retry % 200 + 1 -- a fixed count could land on the same instruction of a loop every time
    return debug.sethook(hook, "", retry)
  end
  debug.sethook(hook, "", HOOK_PERIOD)
  error("interrupted", 2)
end

---Calls `fn()` so that Ctrl-C stops it. Gives nothing, or the error as text.
---@param fn function
---@return string?
function Session.attempt(fn)
  debug.sethook(hook, "", HOOK_PERIOD)
  local ok, problem = xpcall(fn, errors.with_traceback)
  debug.sethook()
  C.tp_take_interrupt()
  if not ok then return tostring(problem) end
end

return Session
