-- tp.gemm.tune: lists our configs for one product, checks their results, and has the core's tuner time them.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local configs = require "taper.gemm.config"
local core = require "taper.internal.core"
local cuda = require "taper.cuda"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local text = require "taper.internal.text"
local tp = require "taper.tensor"

local C, raise, OPTIONAL = core.C, core.raise, arguments.OPTIONAL

local tuner = {}

---A product as the tuner knows it. Dtypes and layouts have the defaults of a config.
---@class taper.gemm.Problem
---@field m integer
---@field n integer
---@field k integer
---@field a? taper.Dtype
---@field b? taper.Dtype
---@field out? taper.Dtype
---@field a_layout? "row"|"column"
---@field b_layout? "row"|"column"
---@field fast_accumulation? boolean
---@field bias? boolean
---@field device? string

local SHARED = { "a", "b", "out", "a_layout", "b_layout", "fast_accumulation" }
local PROBLEM = { m = OPTIONAL, n = OPTIONAL, k = OPTIONAL, bias = false, device = OPTIONAL }
for _, key in ipairs(SHARED) do
  PROBLEM[key] = OPTIONAL
end

local function read_problem(op, given)
  local problem = arguments.options(op, given, PROBLEM)
  problem.sizes, problem.base = ffi.new("int64_t[3]"), { arch = 90 }
  for d, key in ipairs({ "m", "n", "k" }) do
    if configs.int(op, key, problem[key]) < 1 then raise("%s: %s must be positive, not %d", op, key, problem[key]) end
    problem.sizes[d - 1] = problem[key]
  end
  for _, key in ipairs(SHARED) do
    problem.base[key] = problem[key]
  end
  problem.struct = configs.struct(op, arguments.merged(problem.base, { tile = { 0, 0, 0 } }))
  if problem.struct.a_column_major and C.tp_dtype_size(problem.struct.a) == 1 then
    raise("%s: FP8 with a column-major a is not tuned, since cuBLASLt has no such product to compare", op)
  end
  problem.device = problem.device or (tp.get_default_device() ~= "cpu" and tp.get_default_device() or "cuda")
  return problem
end

local FIELDS = { a_layout = "a_column_major", b_layout = "b_column_major" }

-- The struct and the table of `config` with the problem's dtypes, layouts and accumulation. It may name no others.
local function config_for(op, problem, config)
  if type(config) ~= "table" then raise("%s: a config is a table, not %s", op, arguments.describe(config)) end
  local whole = arguments.merged(problem.base, config)
  local struct = configs.struct(op, whole)
  for _, key in ipairs(SHARED) do
    if struct[FIELDS[key] or key] ~= problem.struct[FIELDS[key] or key] then
      raise("%s: the config's %s, %s, is not the problem's", op, key, arguments.describe(whole[key]))
    end
  end
  return struct, whole
end

---@param op string
---@param a taper.Tensor
---@param b taper.Tensor
---@param bias? taper.Tensor
---@param struct any
---@param library boolean
---@return taper.Tensor
function tuner.multiply(op, a, b, bias, struct, library)
  local added = bias and handle.pointer(op, bias) or nil
  return handle.make(C.tp_gemm_matmul, handle.pointer(op, a), handle.pointer(op, b), added, struct, library)
end

-- ---- Candidates ----

-- Each is a tile's m and n, then its cluster's. For FP8 the large tiles need fast accumulation.
local FAMILIES = {
  {
    schedule = "tma_cooperative",
    tile_scheduler = "persistent",
    shapes = { { 128, 256, 2, 1 }, { 256, 128, 1, 2 }, { 256, 192, 2, 1 }, { 128, 192, 2, 1 }, { 128, 64, 1, 1 } },
  },
  {
    schedule = "tma_pingpong",
    tile_scheduler = "persistent",
    shapes = { { 128, 192, 2, 1 }, { 128, 192, 1, 2 }, { 128, 128, 2, 1 }, { 64, 128, 1, 1 } },
  },
  {
    schedule = "tma_cooperative",
    tile_scheduler = "stream_k",
    shapes = { { 128, 256, 2, 1 }, { 256, 128, 1, 2 }, { 192, 192, 2, 1 }, { 128, 192, 2, 1 }, { 128, 128, 2, 1 } },
  },
}

local function candidates(op, problem)
  local list, struct, refusal = {}, problem.struct, nil
  local aligned = problem.n * C.tp_dtype_size(struct.out) % 16 == 0
  for _, family in ipairs(FAMILIES) do
    for _, shape in ipairs(family.shapes) do
      local config = arguments.merged(problem.base, {
        tile = { shape[1], shape[2], 128 / C.tp_dtype_size(struct.a) },
        cluster = { shape[3], shape[4], 1 },
        schedule = family.schedule,
        epilogue_schedule = aligned and "tma" or "direct",
        tile_scheduler = family.tile_scheduler,
      })
      local built = C.tp_gemm_builds(configs.struct(op, config)) == C.TP_OK
      list[#list + 1] = built and config or nil
      refusal = refusal or not built and ffi.string(C.tp_last_error())
    end
  end
  if #list == 0 then raise("%s: %s", op, refusal) end
  return list
end

---The configs that gemm.tune tries for a product. Needs no GPU.
---@param problem taper.gemm.Problem
---@return taper.gemm.Config[]
function tuner.candidates(problem) return candidates("gemm.candidates", read_problem("gemm.candidates", problem)) end

---The config that gemm.tune saved for a product on this kind of card; nil if there is none, or cuBLASLt won.
---@param problem taper.gemm.Problem
---@return taper.gemm.Config?
function tuner.saved(problem)
  local read, winner = read_problem("gemm.saved", problem), ffi.new("int[1]")
  core.check(C.tp_gemm_saved, arguments.device("gemm.saved", read.device), read.sizes, read.bias, read.struct, winner)
  return winner[0] == C.TP_GEMM_OURS_WON and arguments.merged(read.base, configs.choices(read.struct)) or nil
end

---Saves a config as the winner for a product, untimed. With nil, the winner is cuBLASLt.
---@param problem taper.gemm.Problem
---@param config? taper.gemm.Config
function tuner.save(problem, config)
  local op = "gemm.save"
  local read = read_problem(op, problem)
  local struct = config and config_for(op, read, config) or read.struct
  core.check(C.tp_gemm_save, arguments.device(op, read.device), read.sizes, read.bias, struct, not config)
end

-- ---- Checking ----

-- Random values, since a card draws less power on zeros and so runs faster. Rows are padded as the kernel needs them.
local function random_matrix(rows, columns, dtype, column_major, device)
  if column_major then return random_matrix(columns, rows, dtype, false, device):t() end
  local padded = math.ceil(columns / 16) * 16
  return tp.randn({ rows, padded }, { device = device }):to(arguments.dtype_names[dtype]):narrow(2, 1, columns)
end

-- Leaves the random stream as it was, so that tuning changes nothing in a run.
local function make_operands(problem)
  local struct, device = problem.struct, problem.device
  local stream = handle.make(C.tp_random_state, arguments.device("gemm.tune", device))
  local before = stream:clone()
  local a = random_matrix(problem.m, problem.k, struct.a, struct.a_column_major, device)
  local b = random_matrix(problem.k, problem.n, struct.b, struct.b_column_major, device)
  local bias = problem.bias and random_matrix(1, problem.n, struct.out, false, device)[1] or nil
  stream:copy_(before)
  local reference = modes.with("autocast", -1, tp.matmul, a:float(), b:float())
  return a, b, bias, bias and reference + bias:float() or reference
end

local ROUNDING = { bfloat16 = 2 ^ -8, float16 = 2 ^ -11, float32 = 0 }

-- The worst error, beyond the output's own rounding, as a share of a typical element. Leaving out one step of k gives
-- more than 0.1 for any k up to 100,000.
local function error_of(problem, run, reference)
  local dtype = arguments.dtype_names[problem.struct.out]
  tp.scope(function() tp.full(reference:shape(), 0 / 0, { dtype = dtype, device = problem.device }) end) -- poison
  return tp.scope(function()
    local y = run()
    local function excess() return ((y:float() - reference):abs() - reference:abs() * ROUNDING[dtype]):max() end
    local worst = tp.fuse(excess):item() / math.sqrt(problem.k)
    return worst < 0 and 0 or worst
  end)
end

local function tolerance(struct)
  if C.tp_dtype_size(struct.a) == 2 then return 1e-3 end
  return struct.fast_accumulation and 5e-2 or 2e-3
end

-- ---- Tuning ----

---@class taper.gemm.Timing
---@field config? taper.gemm.Config nil for cuBLASLt
---@field seconds number
---@field tflops number
---@field error number the worst, beyond the output's rounding, as a share of a typical element

---What gemm.tune found. It prints as a table.
---@class taper.gemm.Tuning
---@field title string
---@field timings taper.gemm.Timing[] the winner first
---@field library taper.gemm.Timing cuBLASLt's
local Tuning = {}

function Tuning:__tostring()
  local rows = { { "kernel", "tile", "cluster", "tiles", "time", "TFLOP/s", "of cuBLASLt", "error" } }
  for _, timing in ipairs(self.timings) do
    local config = timing.config or {}
    rows[#rows + 1] = {
      timing.config and (config.schedule or "auto") or "cuBLASLt",
      table.concat(config.tile or {}, "x"),
      table.concat(config.cluster or {}, "x"),
      config.tile_scheduler or "",
      text.time(timing.seconds),
      text.figure(timing.tflops),
      ("%.0f%%"):format(100 * self.library.seconds / timing.seconds),
      ("%.0e"):format(timing.error),
    }
  end
  return self.title .. "\n" .. text.grid("llllrrrr", rows)
end

local function title_of(problem)
  local struct, names = problem.struct, arguments.dtype_names
  local function operand(dtype, column_major) return names[dtype] .. (column_major and " by columns" or " by rows") end
  local a, b = operand(struct.a, struct.a_column_major), operand(struct.b, struct.b_column_major)
  local sizes = ("m %d, n %d, k %d"):format(problem.m, problem.n, problem.k)
  return ("%s: %s times %s%s to %s"):format(sizes, a, b, problem.bias and ", plus a bias," or "", names[struct.out])
end

---Compiles the configs. Candidate 0 is cuBLASLt, and candidate i has `structs[i]` and the table `whole[i]`.
local function compile(op, problem, list)
  local count = arguments.list(op, "configs", list)
  local structs, whole = ffi.new("tp_gemm_config[?]", count + 1), {}
  structs[0] = problem.struct
  for i, config in ipairs(list) do
    structs[i], whole[i] = config_for(op, problem, config)
  end
  core.check(C.tp_gemm_build, count, structs + 1, problem.bias, ffi.new("tp_gemm_report[?]", count))
  return structs, whole
end

---@return taper.gemm.Timing[]
local function measure(op, problem, list, seconds)
  local structs, whole = compile(op, problem, list)
  local a, b, bias, reference = tp.scope(function() return make_operands(problem) end)
  local errors, count, timings = {}, #whole + 1, {}
  for i = 0, #whole do
    errors[i] = error_of(problem, function() return tuner.multiply(op, a, b, bias, structs[i], i == 0) end, reference)
    if i > 0 and (errors[i] ~= errors[i] or errors[i] > tolerance(structs[i])) then
      local config = require("taper.io.json").encode(whole[i])
      raise("%s: %s is wrong by %.3g of a typical element, so nothing was saved", op, config, errors[i])
    end
  end
  local ranking, added = ffi.new("tp_gemm_timing[?]", count), bias and handle.pointer(op, bias) or nil
  core.check(C.tp_gemm_race, handle.pointer(op, a), handle.pointer(op, b), added, count, structs, seconds, ranking)
  for place = 1, count do
    local i, time = ranking[place - 1].candidate, ranking[place - 1].seconds
    local tflops = 2e-12 * problem.m * problem.n * problem.k / time
    timings[place] = { config = whole[i], seconds = time, tflops = tflops, error = errors[i] }
  end
  return timings
end

---@class taper.gemm.TuneOptions
---@field configs? taper.gemm.Config[] to try instead of gemm.candidates
---@field seconds? number for each config, 0.05 by default; the best few then run four times as long
---@field save? boolean true by default
---@field quiet? boolean do not print the table

---Checks each config against a float32 reference on random operands, times it and cuBLASLt under sustained load,
---prints the table, and saves the winner. `matmul`, and functions compiled afterwards, then use the winner for such
---products on this kind of card, in this process and in later ones.
---@param problem taper.gemm.Problem
---@param options? taper.gemm.TuneOptions
---@return taper.gemm.Tuning
function tuner.tune(problem, options)
  local op = "gemm.tune"
  local read = read_problem(op, problem)
  local given = arguments.options(op, options, { configs = OPTIONAL, seconds = 0.05, save = true, quiet = false })
  if not (given.seconds > 0 and given.seconds <= 60) then raise("%s: seconds must be in (0, 60]", op) end
  if type(given.configs or {}) ~= "table" then raise("%s: option configs must be a list of configs", op) end
  local arch = cuda.properties(read.device).arch
  if arch ~= 90 then raise("%s: our kernel is for 90, and %s is of %d; cuBLASLt serves it", op, read.device, arch) end
  local timings = tp.scope(measure, op, read, given.configs or candidates(op, read), given.seconds)
  if given.save then tuner.save(problem, timings[1].config) end

  local tuning = setmetatable({ title = title_of(read), timings = timings }, Tuning)
  for _, timing in ipairs(timings) do
    if not timing.config then tuning.library = timing end
  end
  if not given.quiet then print(tuning) end
  return tuning
end

return tuner
