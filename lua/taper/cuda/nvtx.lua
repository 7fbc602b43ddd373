-- Named ranges for Nsight and other NVTX profilers. They need no GPU.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"

local C = core.C

local nvtx = {}

local function text(op, name)
  if type(name) ~= "string" then core.raise("nvtx.%s: expected a string, got %s", op, arguments.describe(name)) end
  return name
end

local function pop() C.tp_range_pop() end

---Opens a range, until the matching `pop`.
---@param name string
function nvtx.push(name) C.tp_range_push(text("push", name)) end

---Closes the innermost range.
function nvtx.pop() pop() end

---Marks an instant.
---@param name string
function nvtx.mark(name) C.tp_range_mark(text("mark", name)) end

---Calls `fn(...)` inside a range, which is closed on errors too.
---@param name string
---@param fn function
---@param ... any
---@return any ...
function nvtx.range(name, fn, ...)
  C.tp_range_push(text("range", name))
  return core.finally(pop, fn, ...)
end

return arguments.strict(nvtx, "nvtx.")
