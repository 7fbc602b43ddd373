-- A GEMM's configuration, between its Lua table and its C struct.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"

local C, raise, OPTIONAL = core.C, core.raise, arguments.OPTIONAL

---How a matrix product is cut up and scheduled.
---@class taper.gemm.Config
---@field arch? integer the device's compute capability, such as 90; by default the GPU's
---@field kernel_arch? integer the one that the kernel is written for; by default `arch`
---@field a? taper.Dtype of the (m, k) operand; by default bfloat16
---@field b? taper.Dtype of the (k, n) operand; by default a's
---@field out? taper.Dtype by default a's, or bfloat16 for FP8
---@field a_layout? "row"|"column" which of a's rows and columns are contiguous; by default "row"
---@field b_layout? "row"|"column" by default "column", as for a linear layer's weight
---@field tile? integer[] m, n and k of one block's stage
---@field stages? integer 0 or nil is automatic, for a kernel of 90
---@field cluster? integer[] blocks along m, n and k; by default {1, 1, 1}
---@field schedule? "auto"|"multistage"|"tma"|"tma_pingpong"|"tma_cooperative"|"cpasync_cooperative"
---@field epilogue_schedule? "auto"|"direct"|"tma"
---@field tile_scheduler? "default"|"persistent"|"stream_k"
---@field fast_accumulation? boolean FP8 sums stay in the tensor cores, which keep about 14 bits
---@field watchdog? boolean for work on the kernel itself: a wait of some seconds traps instead of hanging

local config = {}

local DEFAULTS = {
  arch = OPTIONAL,
  kernel_arch = OPTIONAL,
  a = "bfloat16",
  b = OPTIONAL,
  out = OPTIONAL,
  a_layout = "row",
  b_layout = "column",
  tile = OPTIONAL,
  stages = 0,
  cluster = { 1, 1, 1 },
  schedule = "auto",
  epilogue_schedule = "auto",
  tile_scheduler = "default",
  fast_accumulation = false,
  watchdog = false,
}

local function names_of(kind)
  local names = {}
  while C.tp_gemm_choice_name(kind, #names) ~= nil do
    names[#names + 1] = ffi.string(C.tp_gemm_choice_name(kind, #names))
  end
  return names
end

local CHOICES = {
  { "schedule", names_of(C.TP_GEMM_KERNEL_SCHEDULES) },
  { "epilogue_schedule", names_of(C.TP_GEMM_EPILOGUE_SCHEDULES) },
  { "tile_scheduler", names_of(C.TP_GEMM_TILE_SCHEDULERS) },
}

---A whole number that a C int holds.
---@param op string
---@param what string
---@param value any
---@return integer
function config.int(op, what, value)
  if math.abs(arguments.integer(op, what, value)) >= 2 ^ 31 then raise("%s: %s is too large, %.0f", op, what, value) end
  return value
end

local function is_column_major(op, key, layout)
  if layout ~= "row" and layout ~= "column" then raise('%s: %s is "row" or "column", not %q', op, key, layout) end
  return layout == "column"
end

local function set_sizes(op, struct, key, sizes)
  if type(sizes) ~= "table" then raise("%s: %s is a list of m, n and k, not %s", op, key, arguments.describe(sizes)) end
  if arguments.list(op, key, sizes) ~= 3 then return ("a %s has 3 entries, not %d"):format(key, #sizes) end
  for d = 1, 3 do
    struct[key][d - 1] = config.int(op, "each entry of " .. key, sizes[d])
  end
end

local function set_choice(struct, key, names, name)
  for i = 1, #names do
    struct[key] = i - 1
    if names[i] == name then return nil end
  end
  return ("%s is one of %s, not %q"):format(key, table.concat(names, ", "), name)
end

local function own_arch(op)
  local cuda = require "taper.cuda"
  if not cuda.is_available() then raise("%s: there is no GPU here, so the config needs an arch, such as 90", op) end
  return cuda.properties().arch
end

---The C struct, and the reason if the table breaks a rule that the struct cannot even express. Raises for an unknown
---key or a value of the wrong type.
---@param op string
---@param given any
---@param arch? integer stands in for a missing one
---@return any, string?
function config.parse(op, given, arch)
  if type(given) ~= "table" then raise("%s: a config is a table, not %s", op, arguments.describe(given)) end
  local options, struct = arguments.options(op, given, DEFAULTS), ffi.new("tp_gemm_config") --[[@as any]]
  struct.arch = config.int(op, "arch", options.arch or arch or own_arch(op))
  struct.kernel_arch = config.int(op, "kernel_arch", options.kernel_arch or struct.arch)
  struct.stages = config.int(op, "stages", options.stages)
  struct.a, struct.b = arguments.dtype(op, options.a), arguments.dtype(op, options.b or options.a)
  struct.out = arguments.dtype(op, options.out or (C.tp_dtype_size(struct.a) == 1 and "bfloat16" or options.a))
  struct.a_column_major = is_column_major(op, "a_layout", options.a_layout)
  struct.b_column_major = is_column_major(op, "b_layout", options.b_layout)
  struct.fast_accumulation, struct.watchdog = options.fast_accumulation, options.watchdog
  local broken = set_sizes(op, struct, "tile", options.tile) or set_sizes(op, struct, "cluster", options.cluster)
  for _, choice in ipairs(CHOICES) do
    broken = broken or set_choice(struct, choice[1], choice[2], options[choice[1]])
  end
  return struct, broken
end

---Like parse, but raises the reason.
---@param op string
---@param given any
---@param arch? integer
---@return any
function config.struct(op, given, arch)
  local struct, broken = config.parse(op, given, arch)
  if broken then raise("%s: %s", op, broken) end
  return struct
end

---The tile, cluster, stages and schedules of a struct.
---@param struct any
---@return taper.gemm.Config
function config.choices(struct)
  local choices = { tile = {}, cluster = {}, stages = struct.stages }
  for d = 1, 3 do
    choices.tile[d], choices.cluster[d] = struct.tile[d - 1], struct.cluster[d - 1]
  end
  for _, choice in ipairs(CHOICES) do
    choices[choice[1]] = choice[2][struct[choice[1]] + 1]
  end
  return choices
end

local function layout_of(matrix, fallback)
  local shape, strides = matrix:shape(), matrix:stride()
  if #shape ~= 2 or matrix:dtype():find("^e%dm%d$") then return fallback end
  if strides[2] == 1 and strides[1] >= shape[2] then return "row" end
  return strides[1] == 1 and "column" or fallback
end

---The dtypes and layouts of two operands. FP8 always takes the layouts in which k is contiguous.
---@param a taper.Tensor
---@param b taper.Tensor
---@return taper.gemm.Config
function config.of_operands(a, b)
  return { a = a:dtype(), b = b:dtype(), a_layout = layout_of(a, "row"), b_layout = layout_of(b, "column") }
end

return config
