-- Checks on the settings of layers, losses and optimisers. Each returns what it was given, or what that stands for.
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"

local check = {}

---@param op string
---@param what string
---@param value any
---@return integer
function check.positive(op, what, value)
  if arguments.integer(op, what, value) < 1 then core.raise("%s: %s must be positive, not %d", op, what, value) end
  return value
end

---@param op string
---@param what string
---@param value any
---@return number
function check.fraction(op, what, value)
  if type(value) ~= "number" or not (value >= 0 and value <= 1) then
    core.raise("%s: %s must be between 0 and 1, not %s", op, what, arguments.describe(value))
  end
  return value
end

---The entry of `choices` that `name` stands for.
---@generic T
---@param op string
---@param what string
---@param name any
---@param choices table<string, T>
---@return T
function check.choice(op, what, name, choices)
  if type(choices[name]) == "nil" then
    local known = table.concat(arguments.sorted_keys(choices), ", ")
    core.raise("%s: unknown %s %s (known: %s)", op, what, arguments.describe(name), known)
  end
  return choices[name]
end

---arguments.options for a layer with parameters, which also takes `dtype` and `device`.
---@param op string
---@param given? table
---@param defaults table<string, any>
---@return table<string, any>
function check.layer_options(op, given, defaults)
  defaults.dtype, defaults.device = arguments.OPTIONAL, arguments.OPTIONAL
  return arguments.options(op, given, defaults)
end

---A copy of `base` with `changes` on top.
---@param base table
---@param changes? table
---@return table
function check.merged(base, changes)
  local result = {}
  for _, source in ipairs({ base, changes }) do
    for key, value in pairs(source) do
      result[key] = value
    end
  end
  return result
end

---The options that a layer hands to one of its parts: `dtype`, `device` and those named.
---@param options table<string, any>
---@param ... string
---@return table<string, any>
function check.pass_on(options, ...)
  local part = {}
  for _, key in ipairs({ "dtype", "device", ... }) do
    part[key] = options[key]
  end
  return part
end

---Whether `x` is on a GPU, or is being traced as if it were, for tp.explain.
---@param x taper.Tensor
---@return boolean
function check.on_gpu(x) return core.C.tp_imitated(arguments.device("device", x:device())) ~= core.C.TP_CPU end

---"(2, 3)".
---@param x taper.Tensor
---@return string
function check.shape_text(x) return "(" .. table.concat(x:shape(), ", ") .. ")" end

return check
