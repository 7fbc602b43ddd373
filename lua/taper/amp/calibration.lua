-- Casting a trained model to HiF8: calibrated scales, and weights of one byte.
local arguments = require "taper.internal.arguments"
local as_matrix = require("taper.precision.blocks").as_matrix
local autocast = require "taper.amp.autocast"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"
local hif8 = require "taper.precision.hif8"
local modes = require "taper.tensor.modes"
local quantize = require("taper.precision.quantize").quantize
local recipes = require "taper.amp.recipe"
local tp = require "taper.tensor"

local raise = core.raise

local calibration = {}

---Scales by layer path. It is plain data, so JSON can hold it.
---@alias taper.Calibration table<string, {input: number, weight: number, stored?: boolean}>

local CANDIDATES = { 1, 2, 4, 8, 16, 32, 2 ^ -1, 2 ^ -2, 2 ^ -3, 2 ^ -4 } -- a tie goes to the earlier one

---Runs the model in evaluation mode and full precision, with `visit(name, x, weight, bias)` in place of each product
---that a recipe would cover.
local function intercept(op, model, run, visit)
  if type(model) ~= "table" or not model.named_modules then
    raise("%s: expected a module, got %s", op, arguments.describe(model))
  end
  if type(run) ~= "function" and not tp.is_tensor(run) then
    raise("%s: expected a function that calls the model, or an input for it, got %s", op, arguments.describe(run))
  end
  local sites, was_training, visited = recipes.new("hif8"), model.training, false
  local interceptor = {
    batched = function() end,
    grouped = function() end,
    group_multiple = function() end,
    linear = function(_, x, weight, bias)
      local site = sites:site(weight)
      if not site.covered then return nil end
      visited = true
      return autocast.without(tp.scope, visit, site.name, x, weight, bias)
    end,
  }
  local call = tp.is_tensor(run) and function() model(run) end or run
  model:eval()
  core.finally(function() model:train(was_training) end, tp.no_grad, modes.with, "recipe", interceptor, tp.scope, call)
  if not visited then raise("%s: no product ran; the model must be called outside amp.autocast and tp.compile", op) end
end

local function rounded(x, scale) return quantize(x, "hif8", { scale = scale }) end

local function sampled(x, most)
  x = as_matrix(x)
  local step = math.ceil(#x / most)
  return step > 1 and x:narrow(1, 1, math.ceil(#x / step), step) or x
end

---The squared error of each pair of scales, as (weight scale, input scale).
local function squared_errors(x, weight, bias, reference)
  local inputs, errors = {}, {}
  for i, scale in ipairs(CANDIDATES) do
    inputs[i] = rounded(x:float(), scale)
  end
  inputs = tp.stack(inputs)
  for i, scale in ipairs(CANDIDATES) do
    errors[i] = tp.scope(function()
      local y = tp.linear(inputs, rounded(weight:float(), scale), bias and bias:float())
      return tp.fuse(function() return (y - reference):square():sum({ 2, 3 }) end)
    end)
  end
  return tp.stack(errors)
end

---Finds each layer's pair of HiF8 scales, for input and weight, among the powers of two from 2^-4 to 2^5. It records
---the layer's output in full precision; then, fed by the rounded layers before it, keeps the pair with the least
---squared error. `run` is called twice and must do the same both times; over several batches the errors add up.
---@param model taper.nn.Module
---@param run function|taper.Tensor calls the model on the calibration data, or is one batch of it
---@param options? {rows?: integer} the most rows of a batch that errors are taken over, 128 by default
---@return taper.Calibration
function calibration.calibrate(model, run, options)
  local most = arguments.integer("calibrate", "rows", arguments.options("calibrate", options, { rows = 128 }).rows)
  if most < 1 then raise("calibrate: rows must be positive, not %d", most) end
  local references, calls, totals, found = {}, 0, {}, {}
  intercept("calibrate", model, run, function(name, x, weight, bias)
    local y = tp.linear(x, weight, bias)
    references[#references + 1] = { name = name, output = sampled(y, most):float():clone():keep() }
    return y
  end)
  intercept("calibrate", model, run, function(name, x, weight, bias)
    calls = calls + 1
    if not references[calls] or references[calls].name ~= name then
      raise("calibrate: the second run differs from the first")
    end
    local errors = squared_errors(sampled(x, most), weight, bias, references[calls].output)
    totals[name] = (totals[name] and totals[name] + errors or errors):keep()
    local best = totals[name]:flatten():argmin():item()
    found[name] =
      { input = CANDIDATES[best % #CANDIDATES + 1], weight = CANDIDATES[math.floor(best / #CANDIDATES) + 1] }
    return tp.linear(rounded(x, found[name].input), rounded(weight, found[name].weight), bias)
  end)
  return found
end

---The HiF8 recipe with these scales.
---@param found taper.Calibration
---@return taper.amp.Recipe
function calibration.calibrated(found)
  if type(found) ~= "table" then raise("calibrated: expected a table of scales, got %s", arguments.describe(found)) end
  local layers = {}
  for i, name in ipairs(arguments.sorted_keys(found)) do
    local pair =
      arguments.options("calibrated: " .. tostring(name), found[name], { input = 1, weight = 1, stored = false })
    layers[i] = {
      "^" .. tostring(name):gsub("%p", "%%%0") .. "$",
      { input = { scale = pair.input }, weight = { scale = pair.weight, stored = pair.stored } },
    }
  end
  return recipes.new({ base = "hif8", name = "hif8-calibrated", layers = layers })
end

---Turns the weight of every product that a recipe covers into one-byte HiF8, in place. With `scales` from
---tp.precision.calibrate each weight is scaled first and its entry is marked `stored`; the model must then run under
---`tp.precision.calibrated(scales)`.
---@param model taper.nn.Module
---@param run function|taper.Tensor calls the model, or is an input for it
---@param scales? taper.Calibration
function calibration.store_weights(model, run, scales)
  local users, scale_of = {}, {}
  intercept("store_weights", model, run, function(name, x, weight, bias)
    local id, pair = weight:storage_id(), scales and scales[name]
    if pair and pair.stored then raise("store_weights: the weight of %s is stored already", name) end
    local scale = pair and pair.weight or 1
    if (scale_of[id] or scale) ~= scale then
      raise("store_weights: layers that share a weight have different scales")
    end
    scale_of[id], users[id] = scale, users[id] or {}
    table.insert(users[id], pair or {})
    return tp.linear(x, weight, bias)
  end)
  for _, p in ipairs(model:parameters()) do
    local id = p:storage_id()
    if scale_of[id] then
      tp.scope(function()
        local codes = hif8.cast(p:detach():float() * scale_of[id], { saturate = true, nan_to_zero = false })
        codes = codes:to_dtype(p:dtype())
        core.check(core.C.tp_rebind, handle.pointer("store_weights", p), handle.pointer("store_weights", codes))
      end)
      for _, pair in ipairs(users[id]) do
        pair.stored = true
      end
    end
  end
end

return calibration
