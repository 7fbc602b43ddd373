-- What the probes share: their calling convention, and the core's descriptions.
local ffi = require "ffi"
local arguments = require "taper.arguments"
local core = require "taper.core"
local json = require "taper.json"
local tree = require "taper.tree"

local C = core.C

local common = {}

local function takes(fn, count)
  fn = type(fn) == "table" and rawget(fn, "variants") and fn.fn or fn
  local info = type(fn) == "function" and debug.getinfo(fn, "u")
  return not info or info.isvararg or info.nparams >= count
end

---Splits `...` into the arguments for `fn` and the probe's options. A last, plain table is the options if `fn` has no
---parameter for it, or if all its keys are options.
---@param op string
---@param defaults table<string, any>
---@param fn any
---@param ... any
---@return table args packed
---@return table<string, any> options
function common.split(op, defaults, fn, ...)
  local meta = type(fn) == "table" and getmetatable(fn)
  if type(fn) ~= "function" and not (meta and meta.__call) then
    core.raise("%s: expected a function, a module or a compiled function, got %s", op, arguments.describe(fn))
  end
  if C.tp_tracing() then core.raise("%s: call it outside the compiled function", op) end
  local args = tree.pack(...)
  local last = args[args.n]
  if type(last) == "table" and not getmetatable(last) then
    local known = next(last) ~= nil
    for key in pairs(last) do
      known = known and defaults[key] ~= nil
    end
    if known or not takes(fn, args.n) then
      args.n = args.n - 1
      return args, arguments.options(op, last, defaults)
    end
  end
  return args, arguments.options(op, nil, defaults)
end

---@param op string
---@param name string
---@param value any
---@return number
function common.positive(op, name, value)
  if type(value) ~= "number" or not (value > 0 and value < math.huge) then
    core.raise("%s: %s must be a positive number, not %s", op, name, arguments.describe(value))
  end
  return value
end

---Calls a C function that gives JSON, and decodes it.
---@param fn any
---@param ... any
---@return any
function common.describe(fn, ...)
  local text = ffi.string(core.pointer(fn, ...))
  core.settle(nil)
  return json.decode(text)
end

---The device that compiles for a target such as "sm_90", with no GPU.
---@param op string
---@param target any
---@return integer
function common.offline(op, target)
  local arch = type(target) == "string" and tonumber(target:match("^sm_(%d%d%d?)a?$"))
  if not arch then core.raise('%s: a target is a name such as "sm_90", not %s', op, arguments.describe(target)) end
  core.check(C.tp_cuda_set_offline_target, arch)
  return C.TP_CUDA_OFFLINE
end

return common
