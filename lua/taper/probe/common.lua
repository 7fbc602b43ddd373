-- What the probes share: their calling convention, and the core's descriptions.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local json = require "taper.io.json"
local scope = require "taper.tensor.scope"
local tree = require "taper.tensor.tree"

local C = core.C

local common = {}

---Whether tp.compile made it.
---@param fn any
---@return boolean
function common.is_compiled(fn) return type(fn) == "table" and rawget(fn, "variants") ~= nil end

local function takes(fn, count)
  fn = common.is_compiled(fn) and fn.fn or fn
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

---Calls a C function that gives JSON, and decodes it.
---@param fn any
---@param ... any
---@return any
function common.describe(fn, ...)
  local text = ffi.string(core.pointer(fn, ...))
  core.end_call(nil)
  return json.decode(text)
end

---One piece of work on a device. The fields from `source` on are tp.explain's, those from `ptx` on a GPU's.
---@class taper.Launch
---@field kind "kernel"|"call"|"copy"|"evaluated" generated; a library's, or tp.kernel's; of memory; without compiling
---@field name string as Nsight shows it, for a generated kernel
---@field device string
---@field place string the path of the layer
---@field ops string[] what was fused; none in a kernel that finishes a sum
---@field shape string for a product, m x n x k, and whether each operand is transposed
---@field dtype? string of a call's first operand
---@field bytes integer read and written, with each element counted once
---@field flops number of products and attention
---@field why? string why this routine serves, where there is a choice
---@field schedule? "pointwise"|"row"|"column"|"tile"|"block"|"epilogue"
---@field members? integer how many kernels of one form share the launch
---@field ended? string why it was not fused with what reads it
---@field start? number seconds from the first launch
---@field seconds? number
---@field source? string
---@field ptx? string
---@field log? string NVRTC's and the assembler's
---@field target? string
---@field registers? integer
---@field spill_bytes? integer
---@field shared_bytes? integer
---@field blocks? integer
---@field threads? integer
---@field blocks_per_sm? integer
---@field occupancy? number the share of a multiprocessor's threads that it can hold

---Calls `fn` on packed arguments, freeing the tensors that it makes, its results too.
---@param fn function|table
---@param args table
function common.call(fn, args)
  scope.scope(function() fn(tree.unpack(args)) end)
end

---Like common.call, but records what it launches. Gives the launches, and the seconds that the host took.
---@param fn function|table
---@param args table
---@param code? boolean
---@return taper.Launch[], number
function common.watch(fn, args, code)
  core.check(C.tp_watch_begin, code or false)
  local start = C.tp_clock()
  local ok, problem = pcall(common.call, fn, args)
  local host = C.tp_clock() - start
  if ok then return common.describe(C.tp_watch_end), host end
  C.tp_watch_end()
  error(problem, 0)
end

---Holds a GPU back for a little longer than the host needs to queue a call, so that its launches run with no gaps.
---@param device string
---@param host number seconds
function common.head_start(device, host)
  core.check(C.tp_stall, arguments.device("probe", device), math.min(20e-6 + 1.5 * host, 0.05))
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
