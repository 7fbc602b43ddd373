-- Checks for specs. Each raises an error that says what differs, and under busted is also an assertion:
-- `testing.close(a, b)` and `assert.close(a, b)` are the same, and `assert.is_not.close(a, b)` is the opposite.
local arguments = require "taper.internal.arguments"
local compare = require "taper.testing.compare"
local compiled = require "taper.testing.compiled"
local core = require "taper.internal.core"
local formats = require "taper.testing.formats"
local gradients = require "taper.testing.gradients"
local tp = require "taper.tensor"

local testing = {}

local function leak(fn, options)
  local repeats = arguments.options("leaks_nothing", options, { repeats = 3 }).repeats
  arguments.positive("leaks_nothing", "repeats", repeats)
  local function live_after(count)
    for _ = 1, count do
      fn()
    end
    core.collect()
    return tp.memory().live
  end
  local before = live_after(2)
  local growth = live_after(repeats) - before
  return growth > 0 and ("%d calls left %d more bytes of tensors in use"):format(repeats, growth) or nil
end

---Each gives nil, or what is wrong.
local CHECKS = {
  close = compare.close,
  identical = compare.identical,
  gradients_match = gradients,
  compiled_equals_eager = compiled.equals_eager,
  fuses_into = compiled.fuses_into,
  leaks_nothing = leak,
  format_is_sound = formats,
}

local function demand(name, ...)
  local difference = CHECKS[name](...)
  if difference then core.raise("%s: %s", name, difference) end
end

---Checks that the shapes are equal and each element is within atol + rtol * |expected| + ulps steps. With no tolerance
---it takes PyTorch's for the actual dtype; with any, the others are 0. NaN equals NaN. Dtypes and devices may differ.
---@param actual taper.Tensor|number|table
---@param expected taper.Tensor|number|boolean|table
---@param tolerance? taper.Tolerance
function testing.close(actual, expected, tolerance) demand("close", actual, expected, tolerance) end

---Checks that shape, dtype and values are the same, down to the sign of zero. Any NaN equals any other.
---@param actual taper.Tensor
---@param expected taper.Tensor
function testing.identical(actual, expected) demand("identical", actual, expected) end

---Checks backward against finite differences. `fn` gets the `inputs` with each floating tensor as a float64 copy, and
---the same random numbers in every call.
---@param fn function
---@param inputs any[]
---@param options? taper.GradientCheck
function testing.gradients_match(fn, inputs, options) demand("gradients_match", fn, inputs, options) end

---Calls `fn` twice eagerly and twice compiled, on copies of the `inputs` and from the same random state, and checks
---that the results, the inputs and their gradients are close. It compiles with `exact` unless that is false.
---@param fn function
---@param inputs any[]
---@param options? {exact?: boolean, rtol?: number, atol?: number, ulps?: number}
function testing.compiled_equals_eager(fn, inputs, options) demand("compiled_equals_eager", fn, inputs, options) end

---Checks how many generated kernels `fn` launches when compiled. Library calls, such as products, do not count.
---@param kernels integer
---@param fn function|taper.Compiled
---@param inputs any[]
function testing.fuses_into(kernels, fn, inputs) demand("fuses_into", kernels, fn, inputs) end

---Checks that, after two calls to warm up, more calls of `fn` leave no more tensor memory in use.
---@param fn function
---@param options? {repeats?: integer} 3 by default
function testing.leaks_nothing(fn, options) demand("leaks_nothing", fn, options) end

---Checks a number format, with the options of tp.quantize: it gives the same bits eager and compiled, each result is
---one of its values, and its stochastic rounding is unbiased wherever it does not clip.
---@param format taper.Format|string
---@param options? taper.FormatCheck
function testing.format_is_sound(format, options) demand("format_is_sound", format, options) end

---Declares the specs in `block` for one type of device, which is also the default device inside them. If there is no
---such device, they are one skipped spec. They carry the type as a busted tag.
---@param device "cpu"|"cuda"
---@param block fun(device: string)
function testing.on_device(device, block)
  local busted, count, why = getfenv(block), tp.device_count(device)
  if not busted.describe then core.raise("on_device: call it from a spec file that busted runs") end
  if count == 0 then return busted.pending(("on #%s: %s"):format(device, why)) end
  busted.describe("on #" .. device, function()
    local before = tp.get_default_device()
    busted.setup(function() tp.set_default_device(device) end)
    busted.teardown(function() tp.set_default_device(before) end)
    block(device)
  end)
end

---testing.on_device for "cpu" and for "cuda". Call it where `describe` could stand, with the `it`s in the block.
---@param block fun(device: string)
function testing.each_device(block)
  testing.on_device("cpu", block)
  testing.on_device("cuda", block)
end

local luassert = package.loaded.luassert
if luassert then
  for name, check in pairs(CHECKS) do
    luassert:register("assertion", name, function(state, given)
      local difference = check(unpack(given, 1, given.n))
      state.failure_message = name .. ": " .. (difference or "the check passed, but was expected to fail")
      return not difference
    end)
  end
end

return arguments.strict(testing)
