-- Ops over the ranks of a job. Every rank must call the same ones in the same order, with the same shapes. Each gives a
-- new tensor, has a gradient, and can be part of a compiled step.
local arguments = require "taper.internal.arguments"
local composite = require "taper.tensor.composite"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local tp = require "taper.tensor"

local C = core.C

local dist = {}

local function from_launcher(read)
  if C.tp_dist_check_launcher() ~= 0 then core.fail() end
  return read()
end

---This process's number in the job, from 0. Without a launcher, 0.
---@return integer
function dist.rank() return from_launcher(C.tp_dist_rank) end

---How many processes the job has. Without a launcher, 1.
---@return integer
function dist.size() return from_launcher(C.tp_dist_size) end

---This process's number among those on its machine, from 0.
---@return integer
function dist.local_rank() return from_launcher(C.tp_dist_local_rank) end

---A rank that has waited this long for another prints what for, and ends the job. The default is the environment's
---TAPER_DIST_TIMEOUT, or half an hour.
---@param seconds number math.huge for no limit
function dist.set_timeout(seconds)
  core.check(C.tp_dist_set_timeout, arguments.typed("set_timeout", "the seconds", seconds, "number"))
end

---Starts a collective in place: see core/taper/dist.h. Nothing may use the buffer before dist.wait.
---@nodoc
---@param collective integer
---@param buffer taper.Tensor
---@param argument integer
function dist.start(collective, buffer, argument)
  core.check(C.tp_dist_start, collective, handle.pointer("dist", buffer), argument)
end

---@nodoc
---@param buffer taper.Tensor
function dist.wait(buffer) core.check(C.tp_dist_wait, handle.pointer("dist", buffer)) end

local function exchange(collective, buffer, argument)
  dist.start(collective, buffer, argument)
  dist.wait(buffer)
  return buffer
end

local REDUCERS = { sum = C.TP_SUM, mean = C.TP_SUM, max = C.TP_MAX, min = C.TP_MIN }

local function reduce(collective, x, op)
  local dtype, floating = x:dtype(), x:is_floating_point()
  local y = exchange(collective, (floating and composite.widen(x) or x:long()):clone(), REDUCERS[op])
  if collective == C.TP_REDUCE_SCATTER then y = y:chunk(dist.size())[dist.rank() + 1]:clone() end
  if op == "mean" then y = y / dist.size() end
  return (floating or op == "max" or op == "min") and y:to(dtype) or y
end

local function gather(x) return exchange(C.TP_ALL_GATHER, x:expand({ dist.size(), unpack(x:shape()) }):clone(), 0) end

local function reducer_of(name, options)
  local op = arguments.options(name, options, { op = "sum" }).op
  arguments.choice(name, "op", op, REDUCERS)
  return op
end

local function differentiable(name, forward, backward)
  local op = tp.custom_op({
    forward = function(saved, x, setting)
      saved.setting = setting
      return tp.scope(forward, x, setting)
    end,
    backward = function(saved, grad)
      if saved.setting == "max" or saved.setting == "min" then
        core.raise("%s: %s has no gradient", name, saved.setting)
      end
      return backward(grad, saved.setting)
    end,
  })
  return function(x, setting)
    handle.peek(name, x)
    return op(x, setting)
  end
end

local function reduce_all(x, op) return reduce(C.TP_ALL_REDUCE, x, op) end

local all_reduce = differentiable("all_reduce", reduce_all, reduce_all)

local broadcast = differentiable(
  "broadcast",
  function(x, root) return exchange(C.TP_BROADCAST, x:clone(), root) end,
  function(grad, root)
    local sum = reduce_all(grad, "sum")
    return root == dist.rank() and sum or tp.zeros_like(sum)
  end
)

local all_gather = differentiable(
  "all_gather",
  gather,
  function(grad) return reduce(C.TP_REDUCE_SCATTER, grad, "sum")[1] end
)

local reduce_scatter = differentiable(
  "reduce_scatter",
  function(x, op) return reduce(C.TP_REDUCE_SCATTER, x, op) end,
  function(grad, op) return gather(op == "mean" and grad / dist.size() or grad):flatten(1, 2) end
)

---The sum of every rank's `x`, or with `op` the mean, maximum or minimum. Narrow floats are reduced in float32.
---@param x taper.Tensor
---@param options? {op?: "sum"|"mean"|"max"|"min"}
---@return taper.Tensor
function dist.all_reduce(x, options) return all_reduce(x, reducer_of("all_reduce", options)) end

---The `x` of rank `root`, 0 by default.
---@param x taper.Tensor
---@param options? {root?: integer}
---@return taper.Tensor
function dist.broadcast(x, options)
  return broadcast(
    x,
    arguments.integer("broadcast", "the root", arguments.options("broadcast", options, { root = 0 }).root)
  )
end

---Every rank's `x`, stacked along a new first dimension.
---@param x taper.Tensor
---@return taper.Tensor
function dist.all_gather(x) return all_gather(x) end

---This rank's share of the first dimension of dist.all_reduce(x).
---@param x taper.Tensor
---@param options? {op?: "sum"|"mean"|"max"|"min"}
---@return taper.Tensor
function dist.reduce_scatter(x, options)
  if handle.Tensor.dim(x) == 0 or x:size(1) == 0 or x:size(1) % dist.size() ~= 0 then
    core.raise(
      "reduce_scatter: the first dimension of %s does not split among %d ranks",
      arguments.shape_text(x),
      dist.size()
    )
  end
  return reduce_scatter(x, reducer_of("reduce_scatter", options))
end

---Waits until every rank has come here and finished its work on `device`, the default one unless given. In a compiled
---step it is the device that waits.
---@param device? string
function dist.barrier(device)
  device = device or tp.get_default_device()
  tp.scope(function() exchange(C.TP_ALL_REDUCE, tp.zeros({ 1 }, { device = device }), C.TP_SUM) end)
  if not C.tp_tracing() then tp.synchronize(device) end
end

return dist
