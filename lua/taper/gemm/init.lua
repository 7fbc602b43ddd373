-- tp.gemm, our own matrix product for Hopper: the rules for its configs, building and running one, and tuning. The
-- rules and the kernel are in core/backends/cuda/gemm. This folder uses tensors and tp.cuda.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local configs = require "taper.gemm.config"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local tuner = require "taper.gemm.tune"

local C, raise = core.C, core.raise

local gemm = { candidates = tuner.candidates, save = tuner.save, saved = tuner.saved, tune = tuner.tune }

local function last_error() return ffi.string(C.tp_last_error()) end

local function raise_unless_ok(op, status)
  if status ~= C.TP_OK then raise("%s: %s", op, last_error()) end
end

-- ---- Rules ----

---Whether a config keeps the rules; if not, also the reason. Needs no GPU. An explicit count of stages for a kernel of
---90 warns that the epilogue may not fit beside them.
---@param config taper.gemm.Config
---@return boolean, string?
function gemm.check(config)
  local struct, broken = configs.parse("gemm.check", config)
  if broken or C.tp_gemm_check(struct) ~= C.TP_OK then return false, broken or last_error() end
  if struct.kernel_arch == 90 and struct.stages ~= 0 then
    core.warn("gemm.check: with an explicit count of stages the epilogue may not fit in shared memory; 0 is automatic")
  end
  return true
end

---The bytes of shared memory that one stage takes: both operands' tiles, and 32 for barriers.
---@param config taper.gemm.Config
---@return integer
function gemm.smem_per_stage(config)
  local struct = configs.struct("gemm.smem_per_stage", config, 90)
  struct.stages = 1
  local bytes = ffi.new("int64_t[1]")
  raise_unless_ok("gemm.smem_per_stage", C.tp_gemm_smem(struct, bytes))
  return tonumber(bytes[0]) --[[@as integer]]
end

---The bytes of shared memory that all the stages take. Automatic stages are as many as fit, the epilogue aside.
---@param config taper.gemm.Config
---@return integer
function gemm.smem(config)
  local counted = type(config) == "table" and (config.stages or 0) ~= 0
  local bytes = ffi.new("int64_t[1]")
  raise_unless_ok("gemm.smem", C.tp_gemm_smem(configs.struct("gemm.smem", config, counted and 90 or nil), bytes))
  return tonumber(bytes[0]) --[[@as integer]]
end

---The widest alignment, in elements, that a dtype allows: 16 bytes. With `leading`, the length of the contiguous rows
---or columns, the widest that also divides that.
---@param dtype taper.Dtype
---@param leading? integer
---@return integer
function gemm.default_alignment(dtype, leading)
  local op = "gemm.default_alignment"
  return C.tp_gemm_default_alignment(arguments.dtype(op, dtype), arguments.integer(op, "leading", leading or 0))
end

local function align(op, asked, default, fit)
  if asked ~= nil and configs.int(op, "the alignment", asked) < 1 then
    raise("%s: an alignment must be positive, not %d", op, asked)
  end
  local alignment = ffi.new("int[1]")
  raise_unless_ok(op, C.tp_gemm_alignment(asked or 0, configs.int(op, "the default", default), fit, alignment))
  return alignment[0]
end

---The alignment asked for, or with nil the default. Asking for more than the default is an error.
---@param asked? integer
---@param default integer
---@return integer
function gemm.alignment(asked, default) return align("gemm.alignment", asked, default, false) end

---Like gemm.alignment, but lowers a multiple of the default to the default.
---@param asked? integer
---@param default integer
---@return integer
function gemm.fit_alignment(asked, default) return align("gemm.fit_alignment", asked, default, true) end

-- ---- The kernel ----

---Whether a config is valid and one that we build; if not, also the reason. Needs no GPU.
---@param config taper.gemm.Config
---@return boolean, string?
function gemm.builds(config)
  local struct, broken = configs.parse("gemm.builds", config)
  if broken or C.tp_gemm_builds(struct) ~= C.TP_OK then return false, broken or last_error() end
  return true
end

---@class taper.gemm.Report
---@field stages integer
---@field threads integer a block's
---@field smem integer bytes of shared memory, the epilogue's included
---@field local_bytes integer of each thread's stack; more than 0 means that registers spilled
---@field log string the compiler's

---Compiles a config's kernel, and reports what it needs. Needs NVRTC, but no GPU.
---@param config taper.gemm.Config
---@return taper.gemm.Report
function gemm.build(config)
  local report = ffi.new("tp_gemm_report") --[[@as any]]
  raise_unless_ok("gemm.build", C.tp_gemm_build(1, configs.struct("gemm.build", config), false, report))
  return {
    stages = report.stages,
    threads = report.threads,
    smem = report.shared_bytes,
    local_bytes = report.local_bytes,
    log = ffi.string(report.log),
  }
end

---a (m, k) times b (k, n), plus `bias` (n), by our kernel for `config`. Dtypes and layouts default to the operands'.
---An operand in another layout, or whose rows are not aligned to 16 bytes, is copied first. There is no gradient.
---@param a taper.Tensor
---@param b taper.Tensor
---@param config taper.gemm.Config
---@param bias? taper.Tensor
---@return taper.Tensor
function gemm.matmul(a, b, config, bias)
  local op = "gemm.matmul"
  handle.peek(op, a)
  handle.peek(op, b)
  local whole = type(config) == "table" and arguments.merged(configs.of_operands(a, b), config) or config
  return tuner.multiply(op, a, b, bias, configs.struct(op, whole, 90), false)
end

---Says whether functions compiled from now on use our kernel for untuned products where it is known to beat cuBLASLt.
---They do by default, and so does an FP8 weight's gradient in eager code.
---@param on boolean
function gemm.set_automatic(on)
  C.tp_gemm_set_automatic(arguments.typed("gemm.set_automatic", "the setting", on, "boolean"))
end

---Says when a product in a function compiled from now on runs the pointwise kernel that reads it as its epilogue: where
---that pays (true, the default), never (false), or wherever it can with the tile and schedules of a config.
---@param choice boolean|taper.gemm.Config
function gemm.set_epilogues(choice)
  local op, mode = "gemm.set_epilogues", choice and C.TP_GEMM_EPILOGUES_AUTO or C.TP_GEMM_EPILOGUES_NEVER
  local struct = type(choice) ~= "boolean" and configs.struct(op, choice, 90) or nil
  raise_unless_ok(op, C.tp_gemm_set_epilogues(struct and C.TP_GEMM_EPILOGUES_ALWAYS or mode, struct))
end

return arguments.strict(gemm, "gemm.")
