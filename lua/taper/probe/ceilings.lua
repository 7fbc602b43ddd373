-- What a device can do at best, measured once per process.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local compile = require("taper.compile").compile
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local modes = require "taper.tensor.modes"
local timer = require "taper.probe.timer"
local tp = require "taper.tensor"

local C = core.C

local ceilings = {}

local MIB = 2 ^ 20
local measured = {}

local function best_rate(device, amount, fn)
  fn()
  return amount / timer.sample(device, 7, fn)[1]
end

local function once(key, measure)
  measured[key] = measured[key] or tp.scope(tp.no_grad, modes.with, "autocast", -1, measure)
  return measured[key]
end

local function named(op, device)
  return ffi.string(C.tp_device_name(arguments.device(op, device or tp.get_default_device())))
end

---`a` times the transpose of `b`. A plain matmul would widen 8-bit operands.
local function product(a, b)
  if a:element_size() > 1 then return tp.linear(a, b) end
  return require("taper.amp.factor").multiply({ data = a }, { data = b }, {}, "bfloat16", nil, true)
end

---Bytes a second, read and written together, of a plain copy far larger than the device's cache.
---@param device? string
---@return number
function ceilings.bandwidth(device)
  device = named("bandwidth", device)
  return once(device, function()
    local options = { dtype = "uint8", device = device }
    local bytes = (device == "cpu" and 256 or 1024) * MIB
    local source, target = tp.ones({ bytes }, options), tp.empty({ bytes }, options)
    return best_rate(device, 2 * bytes, function()
      core.check(C.tp_plain_copy, handle.pointer("bandwidth", target), handle.pointer("bandwidth", source))
    end)
  end)
end

---Floating-point operations a second of a large square product in `dtype`, on values that vary as real ones do.
---@param dtype taper.Dtype
---@param device? string
---@return number
function ceilings.flops(dtype, device)
  device, dtype = named("flops", device), arguments.dtype_names[arguments.dtype("flops", dtype)]
  if dtype == "e5m2" then dtype = "e4m3" end -- as fast, and no card multiplies two e5m2 matrices
  return once(("%s %s %s"):format(device, dtype, tp.allow_tf32()), function()
    local size = device == "cpu" and 1024 or (dtype == "float32" or dtype == "float64") and 4096 or 8192
    local a = tp.arange(0, size * size, { device = device }):float():sin():view({ size, size }):to(dtype)
    local multiply = compile(product)
    local b = a:clone()
    return best_rate(device, 2 * size ^ 3, function() tp.scope(function() multiply(a, b) end) end)
  end)
end

return ceilings
