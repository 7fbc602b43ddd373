-- Traces functions of one score's place into a lambda, which runs inside an attention kernel.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local autocast = require "taper.amp.autocast"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"

local C = core.C

local lambda = {}

local INDICES = 4 -- the batch, head, query and key

---@param indices taper.Tensor[]
---@return taper.nn.AttentionPlace
local function place_of(indices)
  local function read(x)
    local key = {}
    for d = 1, x:dim() do
      local repeats = x:size(d) == 1 or x:stride(d) == 0 and not x.requires_grad
      key[d] = repeats and 1 or indices[INDICES - x:dim() + d]
    end
    return x[key]
  end
  return { batch = indices[1], head = indices[2], query = indices[3], key = indices[4], read = read }
end

---Opens a lambda of `count` parameters, the place's indices and then floats, and calls `fn(place, floats...)`.
---@param count integer
---@param rank integer of the parameters, whose sizes are all 1
---@param device string
---@param fn function
---@return any ... what `fn` returns
function lambda.trace(count, rank, device, fn)
  local dtypes, pointers = ffi.new("tp_dtype[?]", count), handle.Pointers(count)
  for i = 0, count - 1 do
    dtypes[i] = i < INDICES and C.TP_INT32 or C.TP_FLOAT32
  end
  core.attempt(C.tp_lambda_begin, count, dtypes, rank, arguments.device("attention", device), pointers)
  local given = handle.take(count, pointers)
  local function abandon() C.tp_lambda_abandon() end
  return core.finally(abandon, autocast.without, fn, place_of(given), unpack(given, INDICES + 1))
end

---Closes the open lambda.
---@param count integer of its results
---@param results table<integer, taper.Tensor> those that it gives, by their numbers from 0
---@return ffi.cdata* lambda, taper.Tensor[] reads
function lambda.finish(count, results)
  local pointers, reads = handle.Pointers(count), handle.Pointers(C.TP_LAMBDA_READS)
  for index, result in pairs(results) do
    pointers[index] = handle.pointer("attention", result)
  end
  local made = ffi.new("const tp_lambda *[1]")
  core.attempt(C.tp_lambda_end, count, pointers, made, reads)
  return made[0], handle.take(C.TP_LAMBDA_READS, reads)
end

return lambda
